"""`Job`: what `train` is given in one world."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shoal import _regroup
from shoal._backend.cpu_group import resolve
from shoal._backend.process_group import ShoalGroup
from shoal._errors import Error, Mismatch
from shoal.checkpoint._flatten import Keys, key_list
from shoal.checkpoint._manager import Manager, adapted
from shoal.checkpoint._optimizers import is_standard
from shoal.checkpoint._saved import OnResize, children_of
from shoal.checkpoint._stateful import check_state
from shoal.checkpoint._team import Team
from shoal.elastic._batches import Batches, Order
from shoal.elastic._copies import Copier, Copies
from shoal.elastic._disk import Disk, Sigterm, Terminated
from shoal.elastic._recall import recall
from shoal.elastic._roll_call import Decision
from shoal.elastic._tracker import Tracker

T = TypeVar("T")

_CHECKED_COPIES = 2  # replicas are compared at the start, and once a step has had the chance to part them
_END = object()

_log = logging.getLogger("shoal")


@dataclass(frozen=True)
class Setting:
    """What is the same in every world of a run."""

    copies: Copies
    copy_every: int
    manager: Manager | None
    save_every: int
    sigterm: Sigterm
    saving_group: list[ShoalGroup] = field(default_factory=list)  # of the last save or load, if there was one


class NewcomerWaits(BaseException):
    """Unwinds `train` on all ranks at one step, so that a replacement can join."""


class _Votes(NamedTuple):
    """Between two steps, the largest of each over the ranks."""

    newcomer: int
    sigterm: int
    is_midway: int  # no optimizer has stepped, so the state is not all there is to the training
    changed: int
    longest: int
    digest: int
    negated_digest: int


class Job:
    """`shoal.elastic.run` makes one for each call of `train`."""

    def __init__(self, setting: Setting, decision: Decision, world: _regroup.World, group: ShoalGroup) -> None:
        self._setting, self._decision, self._history = setting, decision, decision.history
        self._world, self._group, self._team = world, group, Team(group, range(group.size()))
        self._step: int | None = None
        self._tracker: Tracker | None = None
        self._disk: Disk | None = None
        self._batches: list[Batches] = []  # those that are being iterated
        self._has_steps = self._is_stepping = self._was_midway = False
        self._knows_of_weight = False
        self._checks_left = 0 if decision.stamp else _CHECKED_COPIES
        self._copied_step = 0
        self._compares_digests = True
        self._random_state: torch.Tensor | None = None  # of torch's generator, before the run's first step
        self._began, self._setup_s = time.monotonic(), 0.0  # until the end of the first step
        self._ballot = torch.zeros(len(_Votes._fields), dtype=torch.int64, device="cpu")
        self._ballot_array = self._ballot.numpy()
        self._largest = dist.AllreduceOptions()
        self._largest.reduceOp, self._largest.asyncOp = dist.ReduceOp.MAX, False  # type: ignore[assignment]

    @property
    def step(self) -> int:
        """How many steps are done, which is the number of the one that is running."""
        if self._step is None:
            raise Error("the step is not known yet. Call job.restore(state) first, with all that a step changes.")
        return self._step

    @property
    def weight(self) -> float:
        """The factor for this rank's mean loss in this step, by which the ranks' gradients average to the batch's."""
        self._knows_of_weight = True
        return self._batches[0].weight(self.step) if self._batches else 1.0

    def restore(self, state: Any, *, per_rank: Keys = (), on_resize: OnResize = "wrap") -> int:
        """Fills the state in place with that of the last step that was kept, and returns the number of steps done.

        From now on this state is the one that is kept. `per_rank` names the keys that differ between ranks, and
        `on_resize` says what they do on another number of ranks: "wrap" or "keep", as in `shoal.checkpoint.load`.
        """
        if self._tracker:
            raise Error("job.restore was called twice. Call it once in train, with the whole state in one dict.")
        if on_resize not in ("wrap", "keep"):
            raise ValueError(f'on_resize must be "wrap" or "keep", not {on_resize!r}')
        setting, decision, keys = self._setting, self._decision, key_list(per_rank, "per_rank")
        check_state(state)
        _refuse_snapshots(state)
        if setting.manager:
            manager, keys = adapted(setting.manager, self._new_saving_group, keys, on_resize)
            self._disk = Disk(manager, setting.save_every, state, self._history)
        self._tracker = Tracker(state, keys)
        self._copier = Copier(setting.copies, self._tracker, self._group, self._team, self._world.hosts)
        self._team.everyone(lambda: None)  # a replacement gets no further until it has joined
        step, origin = None, "memory"
        if decision.stamp:
            recall(state, setting.copies.find(decision.stamp), decision.survivors, self._group, self._team, on_resize)
            step = decision.stamp.step
        elif self._disk:
            step, origin = (
                self._disk.restore(),
                f"a checkpoint, as {decision.loss}" if decision.loss else "a checkpoint",
            )
        if step is None and decision.loss:
            raise Error(f"the job cannot go on: {decision.loss}, and the Manager has no checkpoint.")
        if step is not None:
            _drop_gradients(state)
        if step is not None and self._team.rank == 0:
            _log.warning("shoal: training goes on at step %d on %d ranks, from %s", step, self._team.size, origin)
        self._step = self._history.step = step or 0
        return self._step

    def batches(
        self,
        samples: int,
        batch_size: int,
        *,
        epochs: int = 1,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> Batches:
        """A batch sampler over `range(samples)` that gives this rank its share of each step that is left.

        `batch_size` is the global batch. It is shared among the ranks of `group`, by default all.
        """
        sharers = resolve(group) or self._group
        order = Order(samples, batch_size, epochs, seed, bool(shuffle), bool(drop_last))
        return Batches(order, sharers.rank(), sharers.size(), self._begin_batches)

    def steps(self, batches: Iterable[T]) -> Iterator[T]:
        """Yields an item for each step that is left. A step is done, and is kept, when the next item is asked for.

        `batches` draws from `job.batches`, as a DataLoader does, or is the `range` of the steps' numbers.
        """
        first = self.step
        if self._has_steps:
            raise Error("job.steps was called twice. Make one loop of the whole run: job.batches takes epochs=.")
        if not getattr(batches, "in_order", True):
            raise ValueError("the loader has in_order=False, so a step's batch would depend on chance. Leave that out.")
        self._has_steps = True
        if not isinstance(batches, range):
            return self._steps(batches)
        if batches.step != 1 or not 0 <= batches.start <= first:
            raise ValueError(f"steps count from 0, so give job.steps range(steps) and not {batches}")
        return self._steps(range(first, batches.stop))  # type: ignore[arg-type]

    def _close(self) -> None:
        if self._tracker:
            self._tracker.close()

    def _new_saving_group(self) -> ShoalGroup:
        self._setting.saving_group[:] = [self._world.new_cpu_group("checkpoint")]
        return self._setting.saving_group[0]

    def _begin_batches(self, batches: Batches) -> int:
        if self._is_stepping:
            raise Error("job.batches is for the one loop of job.steps, and was iterated again. Use another sampler.")
        self._batches.append(batches)
        return self.step

    def _steps(self, batches: Iterable[T]) -> Iterator[T]:
        assert self._tracker
        self._between_steps(is_first=True)
        earlier, self._batches = self._batches, []  # an evaluation may have drawn from others
        with _seeded_apart(batches, self.step):
            items = iter(batches)
        item: Any = next(items, _END)
        self._batches = self._batches or earlier[-1:]  # the program began the iteration, as `enumerate` does
        self._check_order(batches)
        self._is_stepping = True
        self._random_state = torch.get_rng_state() if self._team.rank == self.step == 0 else None
        while item is not _END:
            self._tracker.begin_step()
            yield item
            self._setup_s = self._setup_s or time.monotonic() - self._began
            self._warn_of_weight()
            self._step = self._history.step = self.step + 1
            self._between_steps()
            item = next(items, _END)
        self._between_steps(is_last=True)

    def _check_order(self, batches: Iterable[Any]) -> None:
        if not (self._batches or isinstance(batches, range)):
            raise Error(
                f"job.steps was given a {type(batches).__name__} that does not draw from job.batches, so after a fault "
                "it would start from its first batch. Use DataLoader(data, batch_sampler=job.batches(...)), or "
                "job.steps(range(steps)) and choose each batch by the step's number."
            )

        def compare(ranks: list[set[Order]]) -> list[None]:
            if odd := [rank for rank, orders in enumerate(ranks) if orders != ranks[0]]:
                found = f"rank {odd[0]} has {list(ranks[odd[0]])}, and rank 0 has {list(ranks[0])}"
                raise Mismatch(f"job.batches needs the same arguments on all ranks, but {found}", odd)
            return [None] * len(ranks)

        self._team.round(lambda: {each.order for each in self._batches}, compare)

    def _warn_of_weight(self) -> None:
        if not self._knows_of_weight and self._batches and self._batches[0].weight(self.step) != 1:
            self._knows_of_weight = True
            if self._team.rank == 0:
                uneven = f"the batch of step {self.step} does not divide evenly among the ranks"
                _log.warning("shoal: %s. Multiply the loss by job.weight, or some samples count more.", uneven)

    def _warn_of_random_numbers(self) -> None:
        assert self._tracker
        before, self._random_state = self._random_state, None
        if before is not None and not (before.equal(now := torch.get_rng_state()) or self._tracker.holds(now)):
            _log.warning(
                "shoal: a step draws from torch's global generator, which is not in the state, so after a fault it "
                'would draw the first steps\' numbers again. Add "rng": torch.default_generator, and per_rank="rng".'
            )

    def _between_steps(self, *, is_first: bool = False, is_last: bool = False) -> None:
        setting, step, is_edge = self._setting, self.step, is_first or is_last
        is_due = is_edge or step - self._copied_step >= setting.copy_every
        votes = self._vote(is_due, is_edge)
        if votes.is_midway:
            self._was_midway = True
            return
        was_midway, self._was_midway = self._was_midway, False
        is_leaving = bool(votes.sigterm or (votes.newcomer and not is_last))
        if (is_due or is_leaving) and not (is_last and was_midway):  # `train` may yet use the gradients
            self._copy(votes if is_due else self._vote(True, True), confirm=is_edge or is_leaving)
        if self._disk:
            self._disk.offer(step, now=is_last or bool(votes.sigterm))
        if votes.sigterm and setting.sigterm.has_come:
            raise Terminated
        if votes.newcomer and not (is_last or votes.sigterm):
            raise NewcomerWaits

    def _vote(self, is_due: bool, is_edge: bool) -> _Votes:
        """That this collective succeeds shows that all ranks have finished the step, and have the last copies."""
        assert self._tracker
        changed, length = self._copier.prepare() if is_due else (False, 0)
        is_midway = not (is_edge or self._tracker.end_step())
        if is_due:
            self._world.await_gpu()
        digest = self._tracker.digest() if is_due and self._compares_digests else 0
        news = _regroup.newcomer_waits(), self._setting.sigterm.has_come
        self._ballot_array[:] = *news, is_midway, changed, length, digest, -digest
        try:
            self._group.allreduce([self._ballot], self._largest).wait()
        except Error:
            if is_due and not (is_midway or changed) and self._copier.needs_no_peer:
                self._copier.take(self.step, 0, may_put_off=False)
            raise
        return _Votes(*self._ballot_array.tolist())

    def _copy(self, votes: _Votes, *, confirm: bool) -> None:
        self._warn_of_random_numbers()
        digests_differ = votes.digest != -votes.negated_digest
        longest, check = votes.longest, self._checks_left > 0 or digests_differ
        if needs_survey := votes.changed or check:  # a fault in a survey finds the update made, so put nothing off
            longest = self._copier.survey(check)
            self._checks_left -= check
            self._compares_digests &= not digests_differ  # the ranks hold different keys, as pipeline stages do
        self._copier.take(
            self.step, longest, may_put_off=self._setting.copy_every == 1 and not (confirm or needs_survey)
        )
        self._copied_step = self.step
        if confirm:
            self._copier.confirm()
            self._history.is_untouched = False


def _refuse_snapshots(node: Any) -> None:
    if is_standard(node) and not node["state"]:
        raise ValueError("the state has an optimizer's state_dict(), which no step updates. Put in the optimizer.")
    for child in children_of(node).values():
        _refuse_snapshots(child)


def _drop_gradients(node: Any) -> None:
    """A model that was built outside `train` still has those of the step that was cut."""
    if isinstance(node, torch.nn.Module | torch.optim.Optimizer):
        node.zero_grad()
    for child in children_of(node).values():
        _drop_gradients(child)


@contextlib.contextmanager
def _seeded_apart(loader: object, step: int) -> Iterator[None]:
    """A loader draws its workers' seed as it starts. That must not move a generator on, or repeat after a fault."""
    generator = getattr(loader, "generator", None)
    generator = generator if isinstance(generator, torch.Generator) else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(int(torch.randint(1 << 62, (), generator=generator, device=generator.device)) + step)
    try:
        yield
    finally:
        generator.set_state(state)
