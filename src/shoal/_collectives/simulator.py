"""Runs the plans of all ranks as the engine would, on symbols, and proves them or finds their flaw.

The steps of a stage, and the passes of different lanes, are shown to be independent. So the one order that is
run stands for all orders. `python -m shoal._collectives.simulator` prints what collectives cost on a large
host and in large jobs.
"""

import functools
import gc
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shoal import _wording
from shoal._collectives import costs, host_costs, meaning, symbolic
from shoal._collectives.plan import BUFFER, PEER, Place, Plan, Stage, Step
from shoal._collectives.planner import make_plan
from shoal._collectives.symbolic import Flaw, Memory, Run
from shoal._collectives.topology import SMALL_BYTES, Topology
from shoal._signature import Signature

_OPENING = -1  # in place of a pass
_CHUNK, _READY = "chunk", "request"

_Address = tuple[str, int, int, int, int]  # kind, sender, receiver, label, offset


class _Frame(NamedTuple):
    total: int
    nbytes: int
    runs: list[Run]
    heard: int
    rounds: int


@dataclass(slots=True)
class _Pass:
    rank: int
    number: int
    # When its current stage began: the ranks it had heard from (a bit for each), and the longest chain of messages.
    heard: int
    rounds: int
    next_heard: int = 0
    next_rounds: int = 0
    stage: int = -1
    open_steps: int = 0
    scratch: Memory | None = None


def prove(
    topology: Topology,
    calls: Sequence[Signature],
    plans: Sequence[Plan] | None = None,
    *,
    slow: int = 0,
    in_place: bool = False,
) -> list[costs.Cost]:
    """What the collective cost each rank. Raises Flaw for a wrong result, or a broken rule of plan.py.

    The `slow` rank takes a step only when no other can. With `in_place`, a rank's own block is its buffer 0.
    """
    plans = plans or [make_plan(topology, rank, call) for rank, call in enumerate(calls)]
    return _Simulation(topology, calls, plans, slow, in_place).run()


class _Simulation:
    def __init__(
        self, topology: Topology, calls: Sequence[Signature], plans: Sequence[Plan], slow: int, in_place: bool
    ) -> None:
        size = topology.size
        self._topology, self._plans, self._slow, self._call = topology, plans, slow, calls[0]
        self._buffers = [meaning.buffers(call, rank, size) for rank, call in enumerate(calls)]
        self._memories = [[Memory(b.nbytes, b.before) for b in buffers] for buffers in self._buffers]
        for rank in range(size) if in_place and self._call.kind in meaning.SHARING_A_BLOCK else ():
            self._share_block(rank)
        self._passes = [_count_passes(plan) for plan in plans]
        self._passes_left = list(self._passes)
        self._in_flight: dict[_Address, _Frame] = {}
        self._blocked: dict[_Address, Callable[[], None]] = {}
        self._tasks: tuple[deque[Callable[[], None]], ...] = deque(), deque()  # the slow rank's come second
        self._heard, self._rounds, self._unrequested = [0] * size, [0] * size, [0] * size
        self._sent: list[dict[int, int]] = [{} for _ in range(size)]
        self._peers: list[set[int]] = [set() for _ in range(size)]

    def run(self) -> list[costs.Cost]:
        for rank, plan in enumerate(self._plans):
            _check_steps(plan, self._memories[rank], self._call.itemsize or 1, self._passes[rank])
            self._later(rank, functools.partial(self._next_stage, _Pass(rank, _OPENING, 1 << rank, 0)))
        while tasks := self._tasks[0] or self._tasks[1]:
            tasks.popleft()()

        if stuck := [rank for rank, left in enumerate(self._passes_left) if left]:
            raise Flaw(f"{_wording.ranks(stuck)} would wait for ever")
        for kind, sender, receiver, *_ in self._in_flight:
            raise Flaw(f"rank {receiver} never takes a {kind} from rank {sender}")
        for rank, heard in enumerate(self._heard):
            if heard.bit_count() < len(self._plans):
                raise Flaw(f"rank {rank} may finish before it has heard from all")
            self._check_result(rank)
        return [
            costs.Cost.of(self._topology, rank, self._rounds[rank], self._sent[rank], self._peers[rank])
            for rank in range(len(self._plans))
        ]

    def _share_block(self, rank: int) -> None:
        buffers, memories = self._buffers[rank], self._memories[rank]
        if len(buffers) > 1:
            given, got = sorted((buffers[0], buffers[1 + rank]), key=lambda buffer: buffer.before is None)
            buffers[0] = buffers[1 + rank] = got
            memories[0] = memories[1 + rank] = Memory(given.nbytes, given.before)

    def _later(self, rank: int, task: Callable[[], None]) -> None:
        self._tasks[rank == self._slow].append(task)

    def _offset(self, pass_: _Pass) -> int:
        return max(pass_.number, 0) * self._plans[pass_.rank].stride

    def _next_stage(self, pass_: _Pass) -> None:
        plan, offset = self._plans[pass_.rank], self._offset(pass_)
        stages = plan.opening if pass_.number == _OPENING else plan.body
        pass_.heard |= pass_.next_heard
        pass_.rounds = max(pass_.rounds, pass_.next_rounds)
        while (stage := pass_.stage + 1) < len(stages):
            pass_.stage = stage
            if steps := [step for step in stages[stage] if _takes_part(step, offset)]:
                pass_.open_steps = len(steps)
                for step in steps:
                    self._later(pass_.rank, functools.partial(self._try_step, pass_, step))
                return
        self._end_pass(pass_)

    def _end_pass(self, pass_: _Pass) -> None:
        rank, lanes = pass_.rank, self._plans[pass_.rank].lanes
        self._heard[rank] |= pass_.heard
        if pass_.number == 0:
            self._rounds[rank] = pass_.rounds
        self._passes_left[rank] -= pass_.number != _OPENING
        for number in range(lanes) if pass_.number == _OPENING else [pass_.number + lanes]:
            if number < self._passes[rank]:
                self._later(rank, functools.partial(self._begin_pass, _Pass(rank, number, pass_.heard, pass_.rounds)))

    def _begin_pass(self, pass_: _Pass) -> None:
        plan, offset = self._plans[pass_.rank], self._offset(pass_)
        for step in (step for stage in plan.body for step in stage) if plan.paced else ():
            for source in step.sources:
                if source.where == PEER and step.width and _takes_part(step, offset):
                    request = _Frame(step.nbytes, 0, [], pass_.heard, pass_.rounds + 1)
                    self._post((_READY, pass_.rank, source.number, source.position, offset), request)
        self._next_stage(pass_)

    def _try_step(self, pass_: _Pass, step: Step) -> None:
        rank, offset, target = pass_.rank, self._offset(pass_), step.target
        nbytes = min(step.width, step.nbytes - offset)
        needed = [(_CHUNK, s.number, rank, s.position, offset) for s in step.sources if s.where == PEER]
        if target.where == PEER and step.width and self._plans[rank].paced:
            needed = [(_READY, target.number, rank, target.position, offset)]
        for address in needed:
            frame = self._in_flight.get(address)
            # The engine stops an op at a frame of another size. To the other ranks that looks like waiting.
            if not frame or frame.total != step.nbytes or (address[0] == _CHUNK and frame.nbytes != nbytes):
                self._blocked[address] = functools.partial(self._try_step, pass_, step)
                return

        frames = [self._take(address) for address in needed]
        heard, rounds = pass_.heard, pass_.rounds
        for frame in frames:
            heard |= frame.heard
            rounds = max(rounds, frame.rounds)
        runs = self._compute(pass_, step, frames, nbytes) if nbytes else []
        if target.where == PEER:
            chunk = _Frame(step.nbytes, nbytes, runs, heard, rounds + 1)
            self._post((_CHUNK, rank, target.number, target.position, offset), chunk)
        elif nbytes:
            memory, start = self._locate(pass_, target)
            memory.write(start, runs)
        pass_.next_heard |= heard
        pass_.next_rounds = max(pass_.next_rounds, rounds)
        pass_.open_steps -= 1
        if not pass_.open_steps:
            self._next_stage(pass_)

    def _compute(self, pass_: _Pass, step: Step, frames: list[_Frame], nbytes: int) -> list[Run]:
        arrived, sources = iter(frames), []
        for source in step.sources:
            if source.where == PEER:
                sources.append(next(arrived).runs)
            else:
                memory, start = self._locate(pass_, source)
                sources.append(memory.read(start, nbytes))
        return symbolic.reduce(sources, step.divisor) if len(sources) > 1 else sources[0]  # a copy does not divide

    def _locate(self, pass_: _Pass, place: Place) -> tuple[Memory, int]:
        if place.where == BUFFER:
            return self._memories[pass_.rank][place.number], place.position + self._offset(pass_)
        pass_.scratch = pass_.scratch or Memory(1 << 62)
        return pass_.scratch, place.position

    def _post(self, address: _Address, frame: _Frame) -> None:
        kind, sender, receiver, *_ = address
        if address in self._in_flight:
            raise Flaw(f"rank {sender} sends rank {receiver} the same {kind} twice")
        self._in_flight[address] = frame
        self._sent[sender][receiver] = self._sent[sender].get(receiver, 0) + frame.nbytes
        self._peers[sender].add(receiver)
        self._peers[receiver].add(sender)
        if not (plan := self._plans[receiver]).paced:
            self._unrequested[receiver] += frame.nbytes
            # A peer may be a pass ahead on each lane, and each level of teams may send something small.
            if self._unrequested[receiver] > 2 * plan.lanes * plan.held_bytes + 4 * SMALL_BYTES:
                raise Flaw(f"rank {receiver} is sent {self._unrequested[receiver]} bytes that it has not asked for")
        if task := self._blocked.pop(address, None):
            self._later(receiver, task)

    def _take(self, address: _Address) -> _Frame:
        frame = self._in_flight.pop(address)
        self._unrequested[address[2]] -= frame.nbytes
        return frame

    def _check_result(self, rank: int) -> None:
        for number, (buffer, memory) in enumerate(zip(self._buffers[rank], self._memories[rank], strict=True)):
            start = 0
            for nbytes, term, origin in memory.merge():
                if not term or term[:3] != buffer.after[:3] or origin != start:
                    raise Flaw(f"buffer {number} of rank {rank} is wrong from byte {start}")
                if term.roundings > 1 and len(self._topology.hosts) == 1 and meaning.rounds_once(self._call):
                    raise Flaw(f"within one host, rank {rank} gets a sum that was rounded more than once")
                start += nbytes
        if self._call.kind == "all_reduce" and self._memories[rank][0].merge() != self._memories[0][0].merge():
            raise Flaw(f"ranks 0 and {rank} may get different bits")


def _takes_part(step: Step, offset: int) -> bool:
    return offset == 0 or offset < step.nbytes


def _count_passes(plan: Plan) -> int:
    return max([1, *(-(-step.nbytes // plan.stride) for stage in plan.body for step in stage)])


def _check_steps(plan: Plan, memories: list[Memory], itemsize: int, passes: int) -> None:
    if any(step.width for stage in plan.opening for step in stage):
        raise Flaw("an opening carries data")
    for stage in plan.body:
        for step in stage:
            places = (step.target, *step.sources)
            if step.target.where == PEER and (len(step.sources) > 1 or step.sources[0].where == PEER):
                raise Flaw("a send takes one local source")
            if step.width > plan.stride or (
                passes > 1 and any(p.where == BUFFER and p.position + step.width > plan.stride for p in places)
            ):
                raise Flaw("a step reaches into the next pass")
            if len(step.sources) > 1 and min(step.width, step.nbytes) % itemsize:
                raise Flaw("a step reduces a part of an element")
        _check_independence(stage, memories)


def _check_independence(stage: Stage, memories: list[Memory]) -> None:
    """Checks pass 0, which covers the others: no chunk of a later pass is larger."""
    uses: list[tuple[int, int, int, bool, int]] = []  # memory, start, end, whether written, step
    for index, step in enumerate(stage):
        if nbytes := min(step.width, step.nbytes):
            target, *sources = [
                None if p.where == PEER else (id(memories[p.number]) if p.where == BUFFER else 0, p.position)
                for p in (step.target, *step.sources)
            ]
            if target and sources != [target]:  # a copy onto itself is skipped
                uses.append((*target, target[1] + nbytes, True, index))
                sources = [source for source in sources if source != target]
            uses += [(*source, source[1] + nbytes, False, index) for source in sources if source]
    current, used_until, written_until = -1, 0, 0
    for memory, start, end, written, index in sorted(uses):
        if memory != current:
            current, used_until, written_until = memory, 0, 0
        if start < (used_until if written else written_until):
            raise Flaw(f"the steps of one stage depend on each other: {stage[index]}")
        used_until = max(used_until, end)
        written_until = max(written_until, end if written else 0)


if __name__ == "__main__":
    gc.disable()  # it would walk the millions of steps again and again
    print(host_costs.report(), costs.report(), sep="\n\n")
