"""`shoal ckpt`: inspect, verify and convert checkpoints."""

import argparse
import re
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal

from tqdm import tqdm

from shoal._errors import CorruptCheckpoint, Error
from shoal._wording import printable
from shoal.checkpoint import _inspect
from shoal.checkpoint._find import Checkpoint, find, hint, require
from shoal.checkpoint._hugging_face import INDEX, MODEL, SHARD, Weights
from shoal.checkpoint._manifest import Entry
from shoal.checkpoint._storage import Folder, open_folder

_ACTIONS = {
    "ls": ("list the checkpoints in a folder", ["folder"]),
    "show": ("list the keys of a checkpoint", ["checkpoint"]),
    "verify": ("check every byte of a checkpoint, or of each one in a folder", ["checkpoint"]),
    "diff": ("list the keys that differ between two checkpoints; exits with 1 if any do", ["first", "second"]),
    "export": ("write the tensors, whole, to a safetensors file or a Hugging Face folder", ["checkpoint", "target"]),
    "import": ("convert from torch.distributed.checkpoint (DCP) or safetensors", ["source", "destination"]),
}
_DTYPES = ("bfloat16", "float16", "float32", "float64")
_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp64": "float64"}
_CONFIGS = ("config.json", "generation_config.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, (summary, places) in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for place in places:
            action.add_argument(place, help="a path or an fsspec URL")
        action.add_argument("--allow-pickle", action="store_true", help="trust DCP's pickles, which can run code")
        if name == "export":
            action.add_argument("--only", metavar="KEY", help="export what is below this key, such as model")
            action.add_argument(
                "--format",
                type=str.lower,
                choices=("safetensors", "hf"),
                default="safetensors",
                help="one file (the default), or a folder of shards and an index for from_pretrained",
            )
            action.add_argument(
                "--max-shard-size", type=_byte_count, metavar="SIZE", help="with --format hf (default: 5GB)"
            )
            action.add_argument("--dtype", type=_dtype, choices=_DTYPES, help="convert the floating-point tensors")
        if name in ("export", "import"):
            action.add_argument("--force", action="store_true", help=f"replace the {places[1]} if it exists")


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?", text.strip().lower())
    count = match and int(Decimal(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not count:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size above zero, such as 5GB, 500MB or 2GiB")
    return count


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def main(args: argparse.Namespace) -> int:
    actions = {"ls": _ls, "show": _show, "verify": _verify, "diff": _diff, "export": _export, "import": _import}
    try:
        return actions[args.action](args)
    except BrokenPipeError:
        raise
    except (Error, OSError, ValueError) as error:
        raise Error(printable(str(error).replace("allow_pickle=True", "--allow-pickle"))) from error


def _ls(args: argparse.Namespace) -> int:
    rows = []
    for folder, found in _checkpoints(args.folder):
        try:
            rows.append([str(folder), *_facts(folder, found, args.allow_pickle)])
        except Error as error:
            rows.append([str(folder), "damaged" if isinstance(error, CorruptCheckpoint) else "unreadable"])
    _table([["CHECKPOINT", "STATE", "SAVED", "RANKS", "KEYS", "SIZE", "METRIC"], *rows])
    return 0


def _facts(folder: Folder, found: Checkpoint | Error | None, allow_pickle: bool) -> list[str]:
    if isinstance(found, Error):
        raise found
    if found is None:
        return ["unfinished"]
    if isinstance(found, Weights):
        return ["safetensors", "", "", str(len(found.entries)), _size(_total(found.entries))]
    if found.by_dcp:
        entries = _inspect.entries_of(folder, found, allow_pickle)
        return ["dcp", "", "", str(len(entries)), _size(_total(entries))]
    manifest = found.manifest(folder)
    return [
        "whole" if manifest.has_its_shards(folder.sizes()) else "damaged",
        manifest.created,
        str(manifest.world_size),
        str(len(manifest.entries)),
        _size(sum(shard.size for shard in manifest.shards)),
        "" if manifest.metric is None else f"{manifest.metric:.6g}",
    ]


def _show(args: argparse.Namespace) -> int:
    folder = open_folder(args.checkpoint)
    found = require(folder)
    entries = _inspect.entries_of(folder, found, args.allow_pickle)
    pickled = not isinstance(found, Weights) and found.by_dcp  # DCP's values are not read just to show them
    rows = [
        [entry.label, entry.summary(), _size(entry.size), str(len(entry.pieces))]
        if entry.dtype
        else [entry.label, entry.summary() if pickled else f"= {_inspect.value_text(entry)}"]
        for entry in entries
    ]
    _table([["KEY", "CONTENT", "SIZE", "PIECES"], *rows])
    print(f"{len(entries)} keys, {_size(_total(entries))} in tensors")
    return 0


def _verify(args: argparse.Namespace) -> int:
    failed, checked = False, False
    for folder, found in _checkpoints(args.checkpoint):
        if found is None:
            _print(f"{folder}: unfinished, so not a checkpoint")
            continue
        try:
            if isinstance(found, Error):
                raise found
            with _progress("verify", _inspect.entries_of(folder, found, args.allow_pickle)) as bar:
                problems = _inspect.damage(folder, found, bar.update, args.allow_pickle)
        except Error as error:
            problems = [str(error)]
        _print(f"{folder}: {'FAILED' if problems else 'ok'}", *(f"  {line}" for line in problems))
        if isinstance(found, Weights) and not problems:
            _print("  safetensors files have no checksums, so a changed value would not show")
        failed, checked = failed or bool(problems), True
    return int(failed or not checked)


def _diff(args: argparse.Namespace) -> int:
    folders = [open_folder(place) for place in (args.first, args.second)]
    founds = [require(folder) for folder in folders]
    from shoal.checkpoint import _convert, _open

    first, second = (_open.open_source(*pair, args.allow_pickle) for pair in zip(folders, founds, strict=True))
    with _progress("diff", first.entries) as bar:
        lines = list(_convert.differences(first, second, bar.update))
    _print(*lines or ["the checkpoints hold the same state"])
    return int(bool(lines))


def _export(args: argparse.Namespace) -> int:
    place, target = open_folder(args.checkpoint), open_folder(args.target)
    found = require(place)
    to_folder = args.format == "hf"
    (_check_model_folder if to_folder else _check_file)(args, target)
    from shoal.checkpoint import _export, _open

    source = _open.open_source(place, found, args.allow_pickle)
    entries = _export.select(source, args.only)
    entries = _export.as_one_model(entries) if to_folder else entries
    with _progress("export", entries.values()) as bar:
        export = _export.Export(source, entries, args.dtype, bar.update)
        if to_folder:
            export.to_folder(target, args.max_shard_size)
        else:
            export.to_file(*target.split())
    _print(f"wrote {target}: {len(entries)} keys, {_size(export.tensor_bytes)}")
    if to_folder:
        _copy_configs(found.folder(place) if isinstance(found, Weights) else place, target)
        if args.only is None and (nested := [e for e in entries.values() if e.dtype and len(e.path) > 1]):
            _print(f"The names keep their prefix, as in {nested[0].key}. To drop it, pass --only {nested[0].path[0]}.")
    return 0


def _check_file(args: argparse.Namespace, target: Folder) -> None:
    if args.max_shard_size:
        raise ValueError("--max-shard-size needs --format hf. Without that, export writes one file.")
    parent, name = target.split()
    if re.search(r"/$|://[^/]*$", args.target) or (not target.is_file() and parent.size(name) is not None):
        raise ValueError(f"{target} names a folder. Name a file, such as model.safetensors, or pass --format hf.")
    if target.is_file() and not args.force:
        raise FileExistsError(f"{target} exists. Pass --force to replace it.")


def _check_model_folder(args: argparse.Namespace, target: Folder) -> None:
    if not args.force and any(name in (MODEL, INDEX) or SHARD.fullmatch(name) for name in target.sizes()):
        raise FileExistsError(f"{target} holds a model's weights. Pass --force to replace them.")


def _copy_configs(origin: Folder, target: Folder) -> None:
    """`from_pretrained` needs the model's configuration, which is no part of its state."""
    for name in _CONFIGS:
        if target.size(name) is None and (content := origin.read(name)) is not None:
            target.write(name, [content], len(content))
    if target.size(_CONFIGS[0]) is None:
        _print(f"from_pretrained also needs {_CONFIGS[0]} there, which model.config.save_pretrained writes.")


def _import(args: argparse.Namespace) -> int:
    folder, target = open_folder(args.source), open_folder(args.destination)
    found = require(folder)
    if not (isinstance(found, Weights) or found.by_dcp):
        raise ValueError(f"{folder} is in shoal's format already")
    if not args.force and find(target):
        raise FileExistsError(f"{target} holds a checkpoint. Pass --force to save over it.")
    from shoal.checkpoint import _convert, _open

    source = _open.open_source(folder, found, args.allow_pickle)
    with _progress("import", source.entries) as bar:
        _convert.import_checkpoint(source, target, bar.update)
    _print(f"wrote {target}: {len(source.entries)} keys, {_size(_total(source.entries))}")
    return 0


def _checkpoints(place: str) -> list[tuple[Folder, Checkpoint | Error | None]]:
    root = open_folder(place)
    found = list(_inspect.checkpoints(root))
    if not found:
        raise FileNotFoundError(f"there is no checkpoint in {root}, nor in the folders in it.{hint(root)}")
    return found


def _progress(action: str, entries: Iterable[Entry]) -> tqdm:
    """A bar that appears once the work has taken a second. In a log file it is redrawn rarely."""
    return tqdm(
        desc=action,
        total=_total(entries),
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        delay=1,
        mininterval=0.1 if sys.stderr.isatty() else 5,
        leave=False,
    )


def _total(entries: Iterable[Entry]) -> int:
    return sum(entry.size for entry in entries)


def _size(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count} B"


def _shown(text: str) -> str:
    """Text that cannot steer a terminal, with escapes for the characters that the output's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def _print(*lines: str) -> None:
    print("\n".join(map(_shown, lines)))


def _table(rows: Sequence[Sequence[str]]) -> None:
    """Unlike in `_wording.table`, the end of a short row, such as a long value, runs on and widens no column."""
    cells = [[_shown(cell) for cell in row] for row in rows]
    widths = [max(len(row[at]) for row in cells if at == 0 or len(row) > max(at, 2)) for at in range(len(cells[0]))]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
