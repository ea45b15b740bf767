"""Reads the checkpoints that torch.distributed.checkpoint (DCP) wrote."""

import contextlib
import io
import pathlib
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from shoal._errors import CorruptCheckpoint, Error
from shoal._torch.checkpoint import DCP_METADATA_NAMES, WRAPPER_REBUILDER, is_wrapper
from shoal.checkpoint import _values, _wrappers
from shoal.checkpoint._boxes import tile
from shoal.checkpoint._find import DCP_METADATA
from shoal.checkpoint._manifest import DTYPES, Entry, Path, Piece, key_of
from shoal.checkpoint._source import PieceReader, Source
from shoal.checkpoint._storage import Folder
from shoal.checkpoint._tensors import dtype_name, dtype_of

_ZIP_ERRORS = (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError)


def path_from_dcp(key: str, metadata: Metadata) -> Path:
    """DCP keeps a list's index as an int and turns every dict key into text."""
    steps = metadata.planner_data.get(key, ()) if isinstance(metadata.planner_data, Mapping) else ()
    path: list[Any] = [("list", step) if type(step) is int else str(step) for step in steps]
    for at in range(1, len(path)):  # an optimizer would not know its state under "0" for 0
        step = path[at]
        if path[at - 1] == "state" and isinstance(step, str) and step.isdecimal():
            groups = key_of((*path[: at - 1], "param_groups"))  # one value before torch 2.4
            is_optimizer = any(name in metadata.state_dict_metadata for name in (groups, f"{groups}.0.params"))
            path[at] = int(step) if is_optimizer else step
    return tuple(path) if path and key_of(tuple(path)) == key else (key,)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name.endswith("Path"):
            return pathlib.PurePosixPath
        if name in DCP_METADATA_NAMES.get(module, ()):
            return super().find_class(module, name)
        if module == "torch" and name in DTYPES:
            return dtype_of(name)
        raise Error(
            f"DCP's metadata refers to {module}.{name}, which is not one of DCP's own classes, and "
            "unpickling can run any code. If you trust the checkpoint, pass allow_pickle=True."
        )


class DcpSource(Source):
    """DCP stores each chunk and value as the zip archive that `torch.save` makes. A piece is one archive."""

    world_size = None

    def __init__(self, folder: Folder, content: bytes, allow_pickle: bool) -> None:
        self.folder = folder
        self.allow_pickle = allow_pickle
        self._files: dict[str, int] = {}
        self._lengths: dict[tuple[int, int], int] = {}
        try:
            metadata = (pickle.Unpickler if allow_pickle else _MetadataUnpickler)(io.BytesIO(content)).load()
            places = {(index.fqn, tuple(index.offset or ())): at for index, at in metadata.storage_data.items()}
            self.entries = [self._entry(key, metadata, places) for key in metadata.state_dict_metadata]
        except Error:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise CorruptCheckpoint(f"{folder.child(DCP_METADATA)} is damaged: {error!r}") from None
        self._names = list(self._files)

    def _entry(self, key: str, metadata: Metadata, places: dict[Any, Any]) -> Entry:
        stored, path = metadata.state_dict_metadata[key], path_from_dcp(key, metadata)
        if not isinstance(stored, TensorStorageMetadata):
            return Entry(key, path, value=self._piece(((), ()), places[key, ()]), by_dcp=True)
        boxes = [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in stored.chunks if 0 not in chunk.sizes]
        if not tile(tuple(boxes), tuple(stored.size)):
            raise ValueError(f"the chunks of key {key!r} do not make up its shape")
        pieces = [self._piece(box, places[key, box[0]]) for box in boxes]
        return Entry(key, path, None, dtype_name(stored.properties.dtype), tuple(stored.size), pieces, by_dcp=True)

    def _piece(self, box: Any, place: Any) -> Piece:
        name = place.relative_path
        if "/" in name or "\0" in name or name in ("", ".", ".."):
            raise ValueError(f"it names the file {name!r}, which is not in its own folder")
        if getattr(place, "transform_descriptors", None):
            raise Error(f"{self.folder} was written with DCP's stream extensions. Load it with DCP itself.")
        if min(place.offset, place.length) < 0:
            raise ValueError(f"it names a place outside {name}")
        file = self._files.setdefault(name, len(self._files))
        self._lengths[file, place.offset] = place.length
        return Piece(box, file, place.offset, "")

    def value(self, entry: Entry) -> Any:
        with self._opened(entry.key, entry.value) as file:
            archive = self._archive(file, entry.key, entry.value)
            try:
                return torch.load(archive, map_location="cpu", weights_only=not self.allow_pickle)
            except pickle.UnpicklingError:
                if self.allow_pickle:
                    raise
                raise _values.pickle_refusal(entry.key) from None

    @contextlib.contextmanager
    def piece_reader(self) -> Iterator[PieceReader]:
        with contextlib.ExitStack() as stack:
            files: dict[int, BinaryIO] = {}

            def read(entry: Entry, piece: Piece, target: torch.Tensor | None) -> torch.Tensor:
                if piece.shard not in files:
                    stack.close()
                    files.clear()
                    files[piece.shard] = stack.enter_context(self._opened(entry.key, piece))
                return _wrappers.dense(self._tensor(files[piece.shard], entry, piece))

            yield read

    def chunk(self, entry: Entry, piece: Piece) -> torch.Tensor:
        """A piece as it was saved, which may be as a wrapper subclass."""
        with self._opened(entry.key, piece) as file:
            return self._tensor(file, entry, piece)

    def holds_wrapper(self, entry: Entry) -> bool:
        """Whether a tensor was saved as a wrapper subclass. DCP's metadata does not say, but each chunk's pickle does.

        An uneven sharding leaves chunks of at most two sizes, so the first and the last stand for all.
        """
        for piece in {*entry.pieces[:1], *entry.pieces[-1:]}:
            with self._opened(entry.key, piece) as file, contextlib.suppress(*_ZIP_ERRORS):  # reading it will tell
                archive = zipfile.ZipFile(_Window(file, piece.offset, self._lengths[piece.shard, piece.offset]))
                pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
                if any(WRAPPER_REBUILDER in content for content in pickles):
                    return True
        return False

    def _tensor(self, file: BinaryIO, entry: Entry, piece: Piece) -> torch.Tensor:
        archive = self._archive(file, entry.key, piece)
        try:
            tensor = torch.load(archive, map_location="cpu", weights_only=not self.allow_pickle)
        except (pickle.UnpicklingError, RuntimeError) as error:
            if not self.allow_pickle and self.holds_wrapper(entry):
                raise Error(
                    f"key {entry.key!r} is of a tensor subclass that `torch.load` does not know to be safe. Import the "
                    "library that defines it, pass it to torch.serialization.add_safe_globals, or use allow_pickle."
                ) from error
            raise self._damage(entry.key, piece, "does not hold a tensor") from error
        if not isinstance(tensor, torch.Tensor) or tensor.shape != piece.box[1]:
            raise self._damage(entry.key, piece, "does not hold the tensor that the metadata describes")
        return tensor if is_wrapper(tensor) else tensor.detach()

    def check(self, key: str, piece: Piece) -> None:
        with self._opened(key, piece) as file:
            self._archive(file, key, piece)

    def _opened(self, key: str, piece: Piece) -> BinaryIO:
        try:
            return self.folder.open(self._names[piece.shard])
        except FileNotFoundError:
            raise self._damage(key, piece, "is missing") from None

    def _archive(self, file: BinaryIO, key: str, piece: Piece) -> BinaryIO:
        """A piece's archive, checked against the CRCs in it, which `torch.load` ignores."""
        window = _Window(file, piece.offset, self._lengths[piece.shard, piece.offset])
        if file.seek(0, io.SEEK_END) < piece.offset + window.length:
            raise self._damage(key, piece, "is cut short")
        try:
            with zipfile.ZipFile(window) as archive:
                has_crcs = any(member.CRC for member in archive.infolist())  # torch can be told to omit them
                if has_crcs and archive.testzip() is not None:
                    raise self._damage(key, piece, f"fails its checksum in the piece at byte {piece.offset}")
        except _ZIP_ERRORS as error:
            raise self._damage(key, piece, f"is damaged, or not in DCP's default format ({error})") from None
        window.seek(0)
        return window  # type: ignore[return-value]

    def _damage(self, key: str, piece: Piece, what: str) -> CorruptCheckpoint:
        file = self.folder.child(self._names[piece.shard])
        return CorruptCheckpoint(f"{file} {what}, so key {key!r} cannot be read")


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, length: int) -> None:
        self.length = length
        self._file = file
        self._start = start
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self.length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + min(self._at, self.length))
        count = self._file.readinto(memoryview(buffer)[: max(0, self.length - self._at)])  # type: ignore[attr-defined]
        self._at += count
        return count
