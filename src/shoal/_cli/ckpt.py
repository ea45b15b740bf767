"""`shoal ckpt`: inspect, verify and convert checkpoints."""

import argparse
import posixpath
import sys
from collections.abc import Iterable, Sequence

from tqdm import tqdm

from shoal._errors import CorruptCheckpoint, Error
from shoal._wording import printable
from shoal.checkpoint import _inspect
from shoal.checkpoint._find import Found, find, open_source, require
from shoal.checkpoint._manifest import Entry
from shoal.checkpoint._storage import Folder, open_folder

_ACTIONS = {
    "ls": ("list the checkpoints in a folder", ["folder"]),
    "show": ("list the keys of a checkpoint", ["checkpoint"]),
    "verify": ("check every byte of a checkpoint, or of each one in a folder", ["checkpoint"]),
    "diff": ("list the keys that differ between two checkpoints; exits with 1 if any do", ["first", "second"]),
    "export": ("write the tensors, whole, to one safetensors file", ["checkpoint", "file"]),
    "import": ("convert a checkpoint of torch.distributed.checkpoint (DCP)", ["source", "destination"]),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, (summary, places) in _ACTIONS.items():
        action = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for place in places:
            action.add_argument(place, help="a path or an fsspec URL")
        action.add_argument("--allow-pickle", action="store_true", help="trust DCP's pickles, which can run code")
        if name == "export":
            action.add_argument("--only", metavar="KEY", help="export what is below this key, such as model")
        if name in ("export", "import"):
            action.add_argument("--force", action="store_true", help=f"replace the {places[1]} if it exists")


def main(args: argparse.Namespace) -> int:
    actions = {"ls": _ls, "show": _show, "verify": _verify, "diff": _diff, "export": _export, "import": _import}
    try:
        return actions[args.action](args)
    except Error as error:
        raise Error(str(error).replace("allow_pickle=True", "--allow-pickle")) from error


def _ls(args: argparse.Namespace) -> int:
    rows = []
    for folder, found in _checkpoints(args.folder):
        try:
            rows.append([str(folder), *_facts(folder, found, args.allow_pickle)])
        except Error as error:
            rows.append([str(folder), "damaged" if isinstance(error, CorruptCheckpoint) else "unreadable"])
    _table([["CHECKPOINT", "STATE", "SAVED", "RANKS", "KEYS", "SIZE", "METRIC"], *rows])
    return 0


def _facts(folder: Folder, found: Found | Error | None, allow_pickle: bool) -> list[str]:
    if isinstance(found, Error):
        raise found
    if found is None:
        return ["unfinished"]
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
    rows = [
        [entry.label, entry.summary(), _size(entry.size), str(len(entry.pieces))]
        if entry.dtype
        else [entry.label, entry.summary() if found.by_dcp else f"= {_inspect.value_text(entry)}"]
        for entry in entries
    ]
    _table([["KEY", "CONTENT", "SIZE", "PIECES"], *rows])
    print(f"{len(entries)} keys, {_size(_total(entries))} in tensors")
    return 0


def _verify(args: argparse.Namespace) -> int:
    failed, checked = False, False
    for folder, found in _checkpoints(args.checkpoint):
        if found is None:
            print(f"{folder}: unfinished, so not a checkpoint")
            continue
        try:
            if isinstance(found, Error):
                raise found
            with _progress("verify", _inspect.entries_of(folder, found, args.allow_pickle)) as bar:
                problems = _inspect.damage(folder, found, bar.update, args.allow_pickle)
        except Error as error:
            problems = [str(error)]
        print("\n".join([f"{folder}: {'FAILED' if problems else 'ok'}", *(f"  {line}" for line in problems)]))
        failed, checked = failed or bool(problems), True
    return int(failed or not checked)


def _diff(args: argparse.Namespace) -> int:
    folders = [open_folder(place) for place in (args.first, args.second)]
    founds = [require(folder) for folder in folders]
    from shoal.checkpoint import _convert

    first, second = (open_source(*pair, args.allow_pickle) for pair in zip(folders, founds, strict=True))
    with _progress("diff", first.entries) as bar:
        lines = list(_convert.differences(first, second, bar.update))
    print("\n".join(map(printable, lines)) or "the checkpoints hold the same state")
    return int(bool(lines))


def _export(args: argparse.Namespace) -> int:
    folder = open_folder(args.checkpoint)
    found = require(folder)
    parent, name = posixpath.split(args.file)
    if not name or parent.endswith(":"):
        raise ValueError(f"{args.file} names a folder. Name the file to write, such as model.safetensors.")
    target = open_folder(parent or ".")
    if not args.force and target.size(name) is not None:
        raise FileExistsError(f"{args.file} exists. Pass --force to replace it.")
    from shoal.checkpoint import _convert

    source = open_source(folder, found, args.allow_pickle)
    entries = _convert.select(source, args.only)
    with _progress("export", entries.values()) as bar:
        _convert.export(source, entries, target, name, bar.update)
    print(f"wrote {args.file}: {len(entries)} keys, {_size(_total(entries.values()))}")
    return 0


def _import(args: argparse.Namespace) -> int:
    folder, target = open_folder(args.source), open_folder(args.destination)
    found = require(folder)
    if not found.by_dcp:
        raise ValueError(f"{folder} is in shoal's format already")
    if not args.force and find(target):
        raise FileExistsError(f"{target} holds a checkpoint. Pass --force to save over it.")
    from shoal.checkpoint import _convert, _dcp_source

    source = _dcp_source.DcpSource(folder, found.content, args.allow_pickle)
    with _progress("import", source.entries) as bar:
        _convert.import_dcp(source, target, bar.update)
    print(f"wrote {target}: {len(source.entries)} keys, {_size(_total(source.entries))}")
    return 0


def _checkpoints(place: str) -> list[tuple[Folder, Found | Error | None]]:
    root = open_folder(place)
    found = list(_inspect.checkpoints(root))
    if not found:
        raise FileNotFoundError(f"there is no checkpoint in {root}, nor in the folders in it")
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


def _table(rows: Sequence[Sequence[str]]) -> None:
    """Unlike in `_wording.table`, the end of a short row, such as a long value, runs on and widens no column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(len(row[at]) for row in cells if at == 0 or len(row) > max(at, 2)) for at in range(len(cells[0]))]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
