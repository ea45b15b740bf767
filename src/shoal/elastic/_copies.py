"""The copies of the state that one rank keeps in memory: of its own part, and of the rank that it holds for.

A *generation* is the copies of one step in one world. A rank keeps two. The older is overwritten only after a
collective has shown that the newer is complete on all ranks, so one of them can always be restored.

A state that all ranks have in full is sent nowhere, and copying its bulk is put off until a fault comes. That works
if the step has not updated the bulk by then. In case it has, a generation is finished at intervals.
"""

import contextlib
import mmap
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from shoal._backend.process_group import ShoalGroup
from shoal._core import snapshot
from shoal.checkpoint._plan import Holdings, make_plan
from shoal.checkpoint._team import Team
from shoal.checkpoint._tensors import bytes_of, is_dense_in_memory
from shoal.elastic import _layout
from shoal.elastic._layout import Layout, Need
from shoal.elastic._tracker import Section, Tracker

FINISH_EVERY = 20  # steps
_LEAST_PUT_OFF_BYTES = 1 << 20
_VALUES_TAG, _TENSORS_TAG = 1, 2
_MADV_WIPEONFORK = 18


class Stamp(NamedTuple):
    """Names a generation."""

    step: int
    world: int


class Copy(NamedTuple):
    rank: int  # whose part it is, in the generation's world
    layout: Layout
    changing: Holdings | torch.Tensor  # pickled, in a held copy
    memory: torch.Tensor

    def holdings(self) -> Holdings:
        steady, is_held = self.layout.steady, isinstance(self.changing, torch.Tensor)
        changing = pickle.loads(bytes_of(self.changing)) if isinstance(self.changing, torch.Tensor) else self.changing
        items = [item for item in steady.items + changing.items if not is_held or item[0] in self.layout.sent_keys]
        return Holdings(items, steady.container_keys | changing.container_keys, {})


@dataclass
class Generation:
    stamp: Stamp
    size: int  # of its world
    needs: list[Need]
    own: Copy
    held: Copy | None = None
    sends: list[dist.Work] = field(default_factory=list)
    receives: list[dist.Work] = field(default_factory=list)
    finish: Callable[[], bool] | None = None  # copies the bulk that was put off, unless that has changed since
    is_confirmed: bool = False  # as complete on all ranks


class _Piece(NamedTuple):
    offset: int
    address: int  # 0 unless its bytes can be copied as they lie
    size: int
    tensor: torch.Tensor


class Copies:
    """What outlives a world."""

    def __init__(self) -> None:
        self.older: Generation | None = None
        self.newer: Generation | None = None
        self.is_update_exposed = False  # a step has made a collective after its update, so a fault may come there

    def __iter__(self) -> Iterator[Generation]:
        return (generation for generation in (self.older, self.newer) if generation)

    def find(self, stamp: Stamp | None) -> Generation | None:
        return next((generation for generation in self if generation.stamp == stamp), None)

    def settle(self) -> None:
        """Keeps only what is whole. Call it once the world's group has ended, before `train` can change the state."""
        if newer := self.newer:
            if not all(work.is_success() for work in newer.receives):
                newer.held = None
            if newer.finish and not newer.finish():
                self.newer = None
            newer.finish, newer.sends, newer.receives = None, [], []

    def keep(self, older: Stamp | None, newer: Stamp | None) -> None:
        self.older, self.newer = self.find(older), self.find(newer) if newer != older else None


class Copier:
    """Takes the copies of one world. All ranks call `prepare`, then make a collective together, and then `take`."""

    def __init__(self, copies: Copies, tracker: Tracker, group: ShoalGroup, team: Team, hosts: Sequence[str]) -> None:
        self._copies, self._tracker = copies, tracker
        self._group, self._team, self._hosts = group, team, hosts
        holders = _layout.holders(hosts)
        self._holder, self._held_rank = holders[team.rank], holders.index(team.rank)
        self._needs: list[Need] = []
        self._needs_survey = True
        self._is_sending = False  # on any rank
        self._pieces_of: Section | None = None
        self._last: Generation | None = None
        self._finished_step = 0

    def prepare(self) -> tuple[bool, int]:
        """Returns whether a survey is needed, and the length of the message with its plain values."""
        self._needs_survey |= self._tracker.look()
        self._wait()
        return self._needs_survey, self._pickle_values() if self._is_sending else 0

    def survey(self, check: bool) -> int:
        """Agrees on the layouts, and returns the longest message. With `check`, replicas that differ are refused."""
        tracker, team = self._tracker, self._team

        def answer(ranks: list[tuple[tuple[Holdings, Holdings], int, Holdings]]) -> list[object]:
            if check:
                make_plan([summed for _, _, summed in ranks], team.members)
            layouts, needs = _layout.plan([sections for sections, _, _ in ranks], self._hosts)
            holders, longest = _layout.holders(self._hosts), max(length for _, length, _ in ranks)
            return [(layouts[rank], layouts[holders.index(rank)], needs, longest) for rank in range(team.size)]

        sections = tracker.steady.holdings, tracker.changing.holdings
        self._layout, self._held_layout, self._needs, longest = team.round(
            lambda: (sections, self._pickle_values(), check and tracker.with_checksums()), answer
        )
        self._is_sending, self._pieces_of = any(need.is_sent for need in self._needs), None
        self._needs_survey = False
        return longest

    @property
    def needs_no_peer(self) -> bool:
        """Whether a step that this rank has finished may be kept without a word from the others.

        On a GPU it may not: a collective that a fault has cut leaves garbage there, and raises nothing.
        """
        return self._last is not None and not self._is_sending and self._is_on_cpu

    def take(self, step: int, longest: int, *, may_put_off: bool) -> None:
        copies, tracker, layout = self._copies, self._tracker, self._layout
        if self._pieces_of is not tracker.steady:
            self._list_pieces()
        if self._last is copies.newer and self._last and not self._last.finish:
            self._last.is_confirmed = True
            copies.older, copies.newer = copies.newer, copies.older
        spare, copies.newer, self._last = copies.newer, None, None
        rooms = [copy.memory if copy else None for copy in ((spare.own, spare.held) if spare else (None, None))]
        del spare
        memory = _room(rooms.pop(0), layout.size)
        own = Copy(self._team.rank, layout, tracker.changing.holdings, memory)
        generation = Generation(Stamp(step, self._group.impl.id), self._team.size, self._needs, own)
        _copy(self._located(tracker.changing.tensors, len(tracker.steady.tensors)) + self._rest, memory)
        copies.is_update_exposed |= tracker.communicates_late
        may_put_off &= self._is_worth_putting_off and not (self._is_sending or copies.is_update_exposed)
        if may_put_off and step - self._finished_step < FINISH_EVERY:
            generation.finish = self._finisher(memory)
        else:
            _copy(self._bulk, memory)
            self._finished_step = step
        copies.newer = self._last = generation
        if self._held_layout.sent_keys:
            self._receive(generation, _room(rooms.pop(), self._held_layout.sent_size), longest)
        if layout.sent_keys:
            values = torch.frombuffer(bytearray(self._values.ljust(longest, b"\0")), dtype=torch.uint8)
            for tag, tensor in ((_VALUES_TAG, values), (_TENSORS_TAG, memory[: layout.sent_size])):
                generation.sends.append(self._group.send([tensor], self._holder, tag))

    def confirm(self) -> None:
        """Returns once the last generation, which must not have been put off, is complete on all ranks."""
        self._wait()
        self._team.everyone(lambda: None)
        assert self._last and not self._last.finish
        self._last.is_confirmed = True

    def _wait(self) -> None:
        for work in self._last.receives + self._last.sends if self._last else ():
            work.wait()

    def _pickle_values(self) -> int:
        self._values = pickle.dumps(self._tracker.changing.holdings)
        return len(self._values)

    def _receive(self, generation: Generation, memory: torch.Tensor, longest: int) -> None:
        values = torch.empty(longest, dtype=torch.uint8, device="cpu")
        for tag, tensor in ((_VALUES_TAG, values), (_TENSORS_TAG, memory)):
            generation.receives.append(self._group.recv([tensor], self._held_rank, tag))
        generation.held = Copy(self._held_rank, self._held_layout, values, memory)

    def _finisher(self, memory: torch.Tensor) -> Callable[[], bool]:
        tracker, bulk, version = self._tracker, self._bulk, self._tracker.bulk_version()

        def finish() -> bool:
            has_moved = any(piece.address not in (0, piece.tensor.data_ptr()) for piece in bulk)
            if is_intact := not has_moved and tracker.bulk_version() == version:
                _copy(bulk, memory)
            return is_intact

        return finish

    def _list_pieces(self) -> None:
        tracker = self._tracker
        self._pieces_of, pieces = tracker.steady, self._located(tracker.steady.tensors, 0)
        self._bulk = [piece for number, piece in enumerate(pieces) if number in tracker.bulk]
        self._rest = [piece for number, piece in enumerate(pieces) if number not in tracker.bulk]
        self._is_on_cpu = not torch.cuda.is_initialized()
        self._is_worth_putting_off = self._is_on_cpu and sum(p.size for p in self._bulk) >= _LEAST_PUT_OFF_BYTES

    def _located(self, tensors: list[torch.Tensor], first_number: int) -> list[_Piece]:
        return [
            _Piece(self._layout.offsets[number], t.data_ptr() if is_dense_in_memory(t) else 0, t.nbytes, t)
            for number, t in enumerate(tensors, first_number)
        ]


def _copy(pieces: list[_Piece], memory: torch.Tensor) -> None:
    base = memory.data_ptr()
    for offset, address, size, tensor in pieces:
        if address:
            snapshot.copy(base + offset, address, size)
        else:
            memory[offset : offset + size].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def _room(spare: torch.Tensor | None, size: int) -> torch.Tensor:
    """Fresh memory costs several times more in page faults than the copy itself, so the spare is used if it fits."""
    if spare is not None and len(spare) == size:
        return spare
    memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):  # or a loader's workers would keep the old pages
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8)[:size]
