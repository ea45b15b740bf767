"""Measures the memory of this process."""

import ctypes
import re
import sys
from pathlib import Path

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


def heap_bytes():
    """What malloc has handed out, and at least 32 bytes for each block of Python's own allocator."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    info = mallinfo()
    return info.uordblks + info.hblkhd + 32 * sys.getallocatedblocks()


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def start_peak():
    """Returns a function that tells how far resident memory, shared memory included, has risen since."""
    Path("/proc/self/clear_refs").write_text("5")
    start, files = status_bytes("VmRSS"), status_bytes("RssFile")
    return lambda: status_bytes("VmHWM") - start - (status_bytes("RssFile") - files)
