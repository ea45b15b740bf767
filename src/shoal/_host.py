"""Facts about this host."""

import math
import os
from pathlib import Path


def identity() -> str:
    """Equal in two processes that can use each other's unix sockets.

    It is also equal in cloned VMs, and for different users with one number in their own user namespaces. A join
    tells those apart.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/thread-self/ns/net').st_ino}/{os.geteuid()}"


def cpus() -> set[int]:
    """The CPUs that this process may run on."""
    return os.sched_getaffinity(0)


def cores() -> int:
    """The cores that this process really has: its affinity, capped by its cgroup's quota."""
    return max(1, math.ceil(min(len(cpus()), cpu_quota())))


def real_cores() -> int:
    """As `cores`, but the hardware threads of one core count once."""
    siblings = {_read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or cpu for cpu in cpus()}
    return min(len(siblings), cores())


def numa_node(root: Path = Path("/sys/devices/system/node")) -> int | None:
    """The NUMA node that has all the CPUs that this process may run on, if there is one."""
    allowed = sum(1 << cpu for cpu in cpus())
    for node in root.glob("node[0-9]*"):
        if not allowed & ~int(_read(node / "cpumap").replace(",", "") or "0", 16):
            return int(node.name.removeprefix("node"))
    return None


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest quota, in cores, on this process's cgroup and those above it; infinity if there is none."""
    quota = math.inf
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / controllers / level
            version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            match (_read(folder / "cpu.max") or version_1).split():
                case [limit, period] if limit.isdigit():
                    quota = min(quota, int(limit) / int(period))
    return quota


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
