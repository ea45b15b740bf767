"""Writes a checkpoint's tensors whole: as one safetensors file, or as a Hugging Face folder."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shoal._torch.checkpoint import without_compile_marks
from shoal.checkpoint import _commit, _manifest
from shoal.checkpoint._casts import Casts
from shoal.checkpoint._convert import encoded_value
from shoal.checkpoint._find import holds_checkpoint, require
from shoal.checkpoint._hugging_face import INDEX, MODEL, PATH_PREFIX, SHARD, VALUE_PREFIX
from shoal.checkpoint._inspect import Progress
from shoal.checkpoint._manifest import Entry, Path, is_within, key_of, size_of
from shoal.checkpoint._open import open_source
from shoal.checkpoint._safetensors import CODES, MAX_HEADER_BYTES, METADATA, SUFFIX, make_header
from shoal.checkpoint._shards import alignment_order
from shoal.checkpoint._source import Source
from shoal.checkpoint._storage import Bytes, Folder
from shoal.checkpoint._stream import blocks, read_blocks
from shoal.checkpoint._tensors import bytes_of, dtype_of

_log = logging.getLogger("shoal")

_SHARD_BYTES = 5 * 10**9
_CAST_ELEMENTS = 1 << 18
_CAST_DTYPES = ("float16", "bfloat16", "float32", "float64")  # narrower floats are quantized, and go with scales
_DRAFT = re.compile(r"\.model.*\.[0-9a-f]{16}\.tmp")


class _File(NamedTuple):
    header: bytes
    size: int
    tensors: list[Entry]  # in the order of the file


def select(source: Source, only: str | None) -> dict[str, Entry]:
    """The entries by the name to export them under: with `only`, those below that key, without it."""
    chosen: dict[str, Entry] = {}
    for entry in source.entries:
        if only is None or is_within(entry.key, only):
            name = entry.label if only is None else entry.label.removeprefix(f"{only}.")
            if chosen.setdefault(name, entry) is not entry:
                raise ValueError(f"two values would be exported as {name!r}. Choose a part of the state with --only.")
            if name == METADATA or re.search("[\ud800-\udfff]", name):
                raise ValueError(f"a safetensors file cannot hold the name {name!r}. Leave it out with --only.")
    if only is not None and not chosen:
        tops = ", ".join(dict.fromkeys(entry.key.partition(".")[0] for entry in source.entries))
        raise ValueError(f"{source.folder} has no key {only!r}. Its keys begin with: {tops}")
    return chosen


def as_one_model(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The entries as `from_pretrained` expects them: no prefix of `torch.compile`, and each weight once.

    Tied tensors point at the same stored bytes. The first name is kept, which is the embedding's and not the head's.
    """
    chosen: dict[str, Entry] = {}
    for label, entry in sorted(entries.items(), key=lambda item: item[1].rank or 0):
        name = without_compile_marks(label if entry.rank is None else label.rpartition("@")[0])
        if chosen.setdefault(name, entry).key != entry.key:
            raise ValueError(f"two values would be exported as {name!r}. Choose a part of the state with --only.")
    if len(chosen) < len(entries):
        per_rank = [name for name, entry in chosen.items() if entry.rank is not None]
        _log.warning("each rank saved its own copy of these keys, and the first rank's is exported: %s", per_rank)
    first: dict[object, str] = {}
    return {
        name: entry
        for name, entry in chosen.items()
        if not entry.pieces or first.setdefault((entry.dtype, *sorted(entry.pieces)), name) == name
    }


class Export:
    """Streams entries out of a source. With a `dtype`, floats of 16 bits or more are converted to it."""

    def __init__(
        self, source: Source, entries: Mapping[str, Entry], dtype: str | None = None, progress: Progress = int
    ) -> None:
        self._source = source
        self._tensors = {name: entry for name, entry in entries.items() if entry.dtype}
        self._values = {name: entry for name, entry in entries.items() if not entry.dtype}
        self._dtype = dtype
        self._progress = progress
        if unnamed := [name for name, entry in self._tensors.items() if entry.dtype not in CODES]:
            _log.warning("safetensors has no dtype for these keys, so they are exported as bytes: %s", unnamed)

    @property
    def tensor_bytes(self) -> int:
        return sum(map(self._size, self._tensors.values()))

    def to_file(self, folder: Folder, name: str) -> None:
        """Writes one file, whole or not at all."""
        file = self._plan(self._tensors, self._values)
        folder.create()
        folder.replace(name, self._content(file), file.size, _draft_name(name))

    def to_folder(self, folder: Folder, max_shard_bytes: int | None = None) -> None:
        """Writes shards and an index, in the place of any that the folder holds.

        The old model stays until all new shards are durable. Then its index goes first, and the new index comes
        last. So whenever this stops, a reader finds the old model, the new one, or none.
        """
        folder.check_path()
        if holds_checkpoint(folder):  # a load would take that, and pass over the new weights
            raise FileExistsError(f"{folder} holds a checkpoint of shoal's or DCP's. Give the model its own folder.")
        for name, entry in self._values.items():
            if isinstance(entry.value, dict) and "subclass" in entry.value:
                raise ValueError(
                    f"key {name!r} is a tensor subclass, such as a quantized weight, which from_pretrained could not "
                    "rebuild. Leave it out with --only, or load the model and call its `save_pretrained`."
                )
        groups = self._shards(max_shard_bytes or _SHARD_BYTES)
        count = len(groups)
        names = [MODEL] if count == 1 else [f"model-{n:05}-of-{count:05}{SUFFIX}" for n in range(1, count + 1)]
        files = [self._plan(group, {} if number else self._values) for number, group in enumerate(groups)]
        weight_map = {key: name for name, group in zip(names, groups, strict=True) for key in group}
        index = json.dumps({"metadata": {"total_size": self.tensor_bytes}, "weight_map": weight_map}, indent=2).encode()
        folder.create()
        with folder.lock():
            folder.remove(filter(_DRAFT.fullmatch, folder.sizes()))
            drafts = self._write_drafts(folder, dict(zip(names, files, strict=True)))
            folder.remove([INDEX, *sorted(filter(SHARD.fullmatch, folder.sizes())), MODEL])
            for draft, name in zip(drafts, names, strict=True):
                folder.rename(draft, name)
            folder.replace(INDEX, [index], len(index), _draft_name(INDEX))

    def _write_drafts(self, folder: Folder, files: Mapping[str, _File]) -> list[str]:
        drafts = [_draft_name(name) for name in files]
        try:
            for draft, file in zip(drafts, files.values(), strict=True):
                folder.write(draft, self._content(file), file.size)
        except BaseException:
            folder.remove(drafts)
            raise
        return drafts

    def _shards(self, max_bytes: int) -> list[dict[str, Entry]]:
        """Fills shards in the order of the state. A tensor is never cut, so one above the limit has its own."""
        if not self._tensors:
            raise ValueError("there is no tensor to export, and a Hugging Face folder holds a model's weights")
        groups: list[dict[str, Entry]] = []
        room = -1
        for name, entry in self._tensors.items():
            if self._size(entry) > room:
                groups.append({})
                room = max_bytes
            groups[-1][name] = entry
            room -= self._size(entry)
        return groups

    def _plan(self, tensors: Mapping[str, Entry], values: Mapping[str, Entry]) -> _File:
        metadata = {"format": "pt"}
        metadata |= {VALUE_PREFIX + name: json.dumps(encoded_value(self._source, e)) for name, e in values.items()}
        paths = {name: _path_below(name, entry) for name, entry in {**tensors, **values}.items()}
        metadata |= {PATH_PREFIX + n: json.dumps(path) for n, path in paths.items() if path != (n,) or n in values}
        names = sorted(tensors, key=lambda name: alignment_order(self._dtype_for(tensors[name])))
        layouts = [(name, self._dtype_for(tensors[name]), tensors[name].shape) for name in names]
        header, offsets = make_header(layouts, metadata, CODES)
        if len(header) - 8 > MAX_HEADER_BYTES:
            largest = max(values, key=lambda name: len(metadata[VALUE_PREFIX + name]), default=None)
            raise ValueError(
                f"the header would have {len(header) - 8} bytes, and safetensors allows {MAX_HEADER_BYTES}. "
                + ("" if largest is None else f"It holds the plain values, of which {largest!r} is the largest. ")
                + "Export less with --only, or spread the tensors with --format hf and a lower --max-shard-size."
            )
        return _File(header, offsets[-1], [tensors[name] for name in names])

    def _content(self, file: _File) -> Iterator[Bytes]:
        yield file.header
        wanted = ((entry, box) for entry in file.tensors for box in blocks(entry))
        casts = Casts()
        for entry, _, block in read_blocks(self._source, wanted):
            if (dtype := dtype_of(self._dtype_for(entry))) is block.dtype:
                yield bytes_of(block)
            else:
                for part in block.view(-1).split(_CAST_ELEMENTS):
                    casts.check(entry.label, part, dtype)
                    yield bytes_of(part.to(dtype))
            self._progress(block.nbytes)
        casts.warn()

    def _dtype_for(self, entry: Entry) -> str:
        return self._dtype if self._dtype and entry.dtype in _CAST_DTYPES else entry.dtype

    def _size(self, entry: Entry) -> int:
        return size_of(self._dtype_for(entry), entry.shape)


def publish(staging: Folder, folder: Folder) -> None:
    """Turns the checkpoint that a save has just committed to `staging` into a Hugging Face folder, and deletes it."""
    source = open_source(staging, require(staging), allow_pickle=False)
    Export(source, as_one_model(select(source, None))).to_folder(folder)
    _commit.delete(staging)


def _path_below(name: str, entry: Entry) -> Path:
    """The end of an entry's path that spells its exported name, so that a load can rebuild the nesting."""
    tails = (entry.path[at:] for at in range(len(entry.path)))
    return next((tail for tail in tails if key_of(tail) == name), (name,))


def _draft_name(name: str) -> str:
    return f".{name[:50]}.{_manifest.new_id()}.tmp"
