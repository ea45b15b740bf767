"""A call's site: the user's own line, with the library call made there, such as `train.py:88 (accelerate.gather)`.

The user's files are those outside the standard library and the installed packages. torch and shoal are not named as
the library, since the op itself says what was called.
"""

import functools
import glob
import os
import re
import sys
import threading
import zlib
from collections.abc import Iterable
from types import FrameType

Frame = tuple[str, int, str]  # a file, a line and a function

UNKNOWN = "an unknown line"
_STANDARD = "the standard library"
_SHOAL_FOLDER = os.path.dirname(__file__) + os.sep
_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep
_COMMANDS_FOLDER = os.path.dirname(sys.executable or "")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/.]+)")
_NOT_AN_ENTRY_POINT = re.compile(r"^[_<]|wrap|inner|decorat")


def of_frames(frames: Iterable[Frame]) -> str:
    """The frames come innermost first, and are read only as far as the user's."""
    inside: list[Frame] = []
    for frame in frames:
        if is_users(frame[0]):
            return _describe(frame, inside)
        if _package(frame[0]) not in (_STANDARD, "shoal"):
            inside.append(frame)
    if not inside:
        return UNKNOWN
    # The program is itself installed, and is the outermost package. In a thread of torch's, it is the thread's task.
    packages = [_package(frame[0]) for frame in inside]
    program = next((package for package in reversed(packages) if package != "torch"), None)
    at = packages.index(program) if program else len(inside) - 1
    return _describe(inside[at], inside[:at])


def of_stack(frame: FrameType | None) -> str:
    def walk(frame: FrameType | None) -> Iterable[Frame]:
        while frame:
            yield frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
            frame = frame.f_back

    return of_frames(walk(frame))


def of_caller() -> tuple[str, str, int]:
    """For the engine, which keeps the answer for each stack: the site, the thread's name, and a hash of `line_of`."""
    site, own = of_stack(sys._getframe()), threading.get_ident()
    name = next((thread.name for thread in threading.enumerate() if thread.ident == own), "")
    site, name, line = (text.encode(errors="replace").decode() for text in (site, name, line_of(site)))
    return site, name, zlib.crc32(line.encode()) >> 1


def line_of(site: str) -> str:
    """The part of a site on which ranks can agree, although hosts keep the program in different folders.

    It is empty for a line of torch's, which shows only on which thread a callback happened to run.
    """
    file, _, rest = site.rpartition(":")
    return f"{os.path.basename(file)}:{rest.partition(' ')[0]}" if file and _package(file) != "torch" else ""


def is_users(file: str) -> bool:
    return _package(file) is None


def is_plumbing(file: str) -> bool:
    return _package(file) in (_STANDARD, "shoal")


def is_shoals(file: str) -> bool:
    return _package(file) == "shoal"


def is_torchs(file: str) -> bool:
    return _package(file) == "torch"


@functools.lru_cache(4096)
def _package(file: str) -> str | None:
    if file.startswith(_SHOAL_FOLDER):
        return "shoal"
    if installed := _INSTALLED.match(file):
        return installed[1]
    if file.startswith((_STANDARD_FOLDER, "<frozen ")) or _is_installed_command(file):
        return _STANDARD
    for folder in map(str, sys.path):  # `pip install --target` may fill any folder, the program's own too
        top = file.removeprefix(os.path.join(folder, "")).partition(os.sep)[0]
        if os.path.isabs(file) and top.isidentifier() and glob.glob(f"{top}-*.dist-info", root_dir=folder):
            return top
    # torch may be built from source, and generates files when it compiles.
    folders = [*getattr(sys.modules.get("torch"), "__path__", ()), os.environ.get("TORCHINDUCTOR_CACHE_DIR")]
    return "torch" if file.startswith(("<eval_with_key>", *(os.path.join(f, "") for f in folders if f))) else None


def _is_installed_command(file: str) -> bool:
    """The script that pip writes for an entry point."""
    return os.path.dirname(file) == _COMMANDS_FOLDER and not file.endswith(".py") and os.sep in file


def _describe(frame: Frame, inside: list[Frame]) -> str:
    calls = [(_package(file), name) for file, _, name in reversed(inside) if _package(file) != "torch"]
    calls = [call for call in calls if call[0] != "typing_extensions"]  # torch's deprecated functions pass through it
    named = next((call for call in calls if not _NOT_AN_ENTRY_POINT.search(call[1])), calls and calls[0])
    return f"{frame[0]}:{frame[1]}" + (f" ({named[0]}.{named[1]})" if named else "")
