"""`run`: calls `train` in each world, and regroups in between."""

import contextlib
import gc
import itertools
import logging
import random
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from shoal import _regroup, _wording
from shoal._backend.process_group import ShoalGroup
from shoal._errors import Error, PeerLost, chain
from shoal._group.world import default_group
from shoal._lifecycle import exits
from shoal._torch.preload import preload
from shoal.checkpoint import _background
from shoal.checkpoint._failures import CheckpointError
from shoal.checkpoint._manager import Manager, follows_default_group
from shoal.checkpoint._team import Team
from shoal.elastic import _roll_call
from shoal.elastic._copies import Copies
from shoal.elastic._disk import Sigterm
from shoal.elastic._job import Job, NewcomerWaits, Setting
from shoal.elastic._roll_call import Decision, History, Holding, Report

T = TypeVar("T")

_MOST_PATIENCE_S = 5.0
_LOOK_EVERY_S = 0.005

_runs = itertools.count()
_log = logging.getLogger("shoal")


def run(train: Callable[[Job], T], *, manager: Manager | None = None, save_every: int = 100, copy_every: int = 1) -> T:
    """Calls `train(job)`, and again whenever a rank is lost or joins. Returns its value once it returns on all ranks.

    Every rank calls this, after `init_process_group`. The state is copied in memory every `copy_every` steps. With a
    `manager` it is also saved every `save_every` steps, at the start and the end, and on SIGTERM.
    """
    if not callable(train):
        raise TypeError(f"run takes the function that trains, not a {type(train).__name__}")
    for name, steps in (("save_every", save_every), ("copy_every", copy_every)):
        if type(steps) is not int or steps < 1:
            raise ValueError(f"{name} must be a whole number of steps, 1 or more, not {steps!r}")
    if manager is not None and not isinstance(manager, Manager):
        raise TypeError(f"manager must be a shoal.checkpoint.Manager, not a {type(manager).__name__}")
    if manager and not follows_default_group(manager):
        raise ValueError("the Manager has a process group, which a regroup would destroy. Leave process_group out.")
    sigterm = Sigterm()
    with sigterm.held_back() if manager else contextlib.nullcontext(), _heap_frozen():
        return _Run(train, Setting(Copies(), copy_every, manager, save_every, sigterm)).to_the_end()


class _Run(Generic[T]):
    def __init__(self, train: Callable[[Job], T], setting: Setting) -> None:
        self._train, self._setting = train, setting
        self._world = _regroup.prepare()
        self._report = Report(History(is_untouched=self._world.has_joined or None))
        self._number = next(_runs)
        self._setup_s = 0.0  # from a call of `train` to the end of its first step
        self._awaited = 0, 0.0  # the size that the world had, and until when to wait for replacements
        self._own_error: Exception | None = None
        self._reset_random_state = _random_state_now()

    def to_the_end(self) -> T:
        is_first_world = True
        while True:
            group = self._world.new_cpu_group("elastic")
            try:
                decision = Decision(self._report.history) if is_first_world else self._call_the_roll(group)
                if not (ending := self._ending(decision)):
                    if decision.newcomer_waits:
                        raise NewcomerWaits
                    return self._call_train(decision, group)
            except NewcomerWaits:
                _background.wait()
                group.shutdown()
                self._regroup()
            except Exception as error:
                self._after(error, group)
            else:
                raise ending
            finally:
                group.shutdown()
            is_first_world = False

    def _call_train(self, decision: Decision, group: ShoalGroup) -> T:
        job = Job(self._setting, decision, self._world, group)
        self._reset_random_state()
        try:
            result = self._train(job)
        finally:
            job._close()
            self._setup_s = job._setup_s or self._setup_s
        _background.wait()
        Team(group, range(group.size())).everyone(lambda: None)  # a rank that is still in `train` may need all others
        return result

    def _after(self, error: Exception, group: ShoalGroup) -> None:
        """A rank with an error of its own regroups too, to tell the others. Were it to exit, it would be replaced."""
        report = self._report
        report.was_interrupted |= self._world.has_joined
        if not _regroup.peer_fault(error):
            if not self._world.has_joined:
                raise error
            self._own_error, report.error = error, exits.quote(error)
            _log.warning("shoal: rank %d raised %s, and waits to tell the others", dist.get_rank(), report.error)
            _background.wait()
        for each in (group, *self._setting.saving_group):  # a save would wait for a rank that never began it
            each.abort()
        try:
            self._regroup()
        except Error:
            if self._own_error:
                raise self._own_error from self._own_error.__cause__
            raise
        for each_error in chain(error):  # a DataLoader that is freed as part of a cycle waits 5 s for each worker
            traceback.clear_frames(each_error.__traceback__)

    def _regroup(self) -> None:
        self._setting.copies.settle()
        regrouped = _regroup.regroup()
        if regrouped and regrouped.lost:
            self._report.is_excused = True
            if default_group.membership_file:
                self._awaited = len(self._world.ids), time.monotonic() + min(self._setup_s, _MOST_PATIENCE_S)
        self._world = _regroup.prepare()

    def _await_a_replacement(self) -> bool:
        """Its joining would make all ranks set up once more, so it is worth a wait as long as a setup."""
        size, deadline = self._awaited
        while len(self._world.ids) < size and time.monotonic() < deadline and not _regroup.newcomer_waits():
            time.sleep(_LOOK_EVERY_S)
        return _regroup.newcomer_waits()

    def _call_the_roll(self, group: ShoalGroup) -> Decision:
        _background.wait()
        _background.forget_failures(keep=CheckpointError)  # a save of the old world fails
        report, copies, team = self._report, self._setting.copies, Team(group, range(group.size()))
        report.holdings = [
            Holding(each.stamp, each.needs, each.own.rank, each.held and each.held.rank, each.is_confirmed)
            for each in copies
        ]
        report.is_excused |= self._setting.sigterm.has_come
        report.newcomer_waits, report.run = self._await_a_replacement(), self._number
        decision = team.round(lambda: report, lambda reports: [_roll_call.decide(reports)] * team.size)
        self._report = Report(decision.history)
        copies.keep(decision.reserve, decision.stamp)
        if not decision.errors:
            self._own_error = None
            gc.collect()  # the old model has cycles. It holds memory, and DDP's hooks on parameters that live on
        return decision

    def _ending(self, decision: Decision) -> Exception | None:
        if errors := decision.errors:
            text = f"the job ends, as {_wording.ranks([min(errors)])} raised {errors[min(errors)]}"
            return self._own_error or PeerLost(text, errors)
        if decision.is_of_several_runs:
            return Error(
                "the job ends, as a replacement has come from an earlier call of shoal.elastic.run than the one "
                "that the others are in. It starts the script from the top, so call run only once."
            )
        if decision.is_hopeless:
            return Error(
                f"the job ends, as {_roll_call.MOST_FAULTS_AT_A_STEP} faults have struck at step "
                f"{decision.history.step}. Something there kills ranks, such as a crash or a lack of memory."
            )
        if decision.loss and not self._setting.manager:
            return Error(
                f"the job cannot go on: {decision.loss}. To fall back to a checkpoint in this case, pass "
                "manager=shoal.checkpoint.Manager(folder) to shoal.elastic.run."
            )
        return None


@contextlib.contextmanager
def _heap_frozen() -> Iterator[None]:
    """Each recovery collects garbage. Going through all that torch has imported would be a third of its time."""
    preload()
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def _random_state_now() -> Callable[[], None]:
    """A function that sets the global generators back, so that `train` builds in a survivor what it does anew."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def reset() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda)

    return reset
