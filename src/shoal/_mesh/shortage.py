"""Recognises the errors that mean that this process has run out of descriptors, memory or threads."""

import errno
import os
import resource

CURE = "Raise that limit, or have the process use less. shoal needs about 20 descriptors, and 2 for each linked peer."


class Shortage(RuntimeError):
    """Carries a result of `describe`."""


def describe(error: BaseException) -> str | None:
    """What to say after the process's name, or None for any other error."""
    number = error.errno if isinstance(error, OSError) else None
    from_torch = isinstance(error, RuntimeError) and str(error) == os.strerror(errno.EMFILE)  # its FileStore
    if number in (errno.EMFILE, errno.ETOOMANYREFS) or from_torch:
        return f"ran out of file descriptors (`ulimit -n` is {resource.getrlimit(resource.RLIMIT_NOFILE)[0]})"
    if number == errno.ENFILE:
        return "ran out of file descriptors (its host has reached fs.file-max)"
    if number in (errno.ENOMEM, errno.ENOBUFS) or isinstance(error, MemoryError):
        return "ran out of memory"
    if type(error) is RuntimeError and str(error) == "can't start new thread":
        return "ran out of memory or threads (see `ulimit -v` and `ulimit -u`)"
    return str(error) if isinstance(error, Shortage) else None


def allow_descriptors(peers: int) -> None:
    """Raises the soft limit on open files to what so many peers need, as far as the hard limit lets it."""
    count = 4 * peers + 512
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
