"""The two ways to make a group: its members meet through a store, or already share a parent group."""

import itertools
from collections.abc import Sequence
from typing import Any

from shoal._group.group import Group
from shoal._group.runtime import Runtime
from shoal._lifecycle import forks
from shoal._mesh.join.dropout import announcing_shortage
from shoal._mesh.join.fixed_size import join
from shoal._signature import fingerprint

JOIN_NAME = "group"

_joining: dict[int, object] = {}  # by the number of the runtime
forks.in_child(_joining.clear)


def join_group(
    store: Any, rank: int, size: int, timeout_s: float, name: str, ranks: Sequence[int] = (), runtime_number: int = 0
) -> Group:
    """Blocks until all members have come. `ranks` are their global ranks, if they belong to one world."""
    global_rank = ranks[rank] if ranks else rank
    with announcing_shortage(store, JOIN_NAME, global_rank), Runtime.acquire(runtime_number) as runtime:
        return join_on(runtime, store, rank, size, timeout_s, name, ranks)


def join_on(
    runtime: Runtime, store: Any, rank: int, size: int, timeout_s: float, name: str, ranks: Sequence[int]
) -> Group:
    """The same, for a caller that holds the runtime, inside `announcing_shortage`."""
    roster = join(runtime.node, store, JOIN_NAME, rank, size, timeout_s, global_ranks=ranks)
    group = runtime.open_group(roster.token, roster.token, name, roster.peers, ranks or range(size), timeout_s)
    group.after_shutdown.append(roster.close)
    return group


def join_in_any_thread(store: Any, rank: int, size: int, timeout_s: float, name: str) -> Group:
    """Several members may be threads of one process, as gloo allows, and then each needs a node of its own.

    No join ends before all members have come, so theirs overlap. Joins that overlap get different runtimes.
    """
    own = object()
    number = next(number for number in itertools.count() if _joining.setdefault(number, own) is own)
    try:
        return join_group(store, rank, size, timeout_s, name, runtime_number=number)
    finally:
        del _joining[number]


def subgroup(parent: Group, timeout_s: float, name: str, ranks: Sequence[int]) -> Group:
    """Returns at once: the members know each other already, and each derives the same id. `ranks` are the parent's."""
    key = name, tuple(map(int, ranks))
    if not name.isdecimal():  # torch never repeats a number, but it does repeat a hashed name
        parent.subgroups[key] += 1
    log, group_id = parent.log, fingerprint((parent.id, key, parent.subgroups[key]))
    members, global_ranks = [log.members[rank] for rank in ranks], [log.ranks[rank] for rank in ranks]
    with Runtime.acquire(Runtime.number_of(parent.node)) as runtime:
        return runtime.open_group(group_id, log.job, name, members, global_ranks, timeout_s)
