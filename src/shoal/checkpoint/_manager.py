"""`Manager`: a run's series of checkpoints."""

import copy
import errno
import functools
import logging
import operator
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, SupportsFloat, SupportsIndex

import torch
import torch.distributed as dist

from shoal._errors import CorruptCheckpoint, Error, Mismatch
from shoal.checkpoint import _background, _commit, _current, _steps
from shoal.checkpoint._failures import CorruptCheckpointError
from shoal.checkpoint._find import Found, find, holds_checkpoint
from shoal.checkpoint._flatten import Keys, key_list
from shoal.checkpoint._load import Load
from shoal.checkpoint._open import open_source
from shoal.checkpoint._save import Save
from shoal.checkpoint._saved import OnResize, check_on_resize
from shoal.checkpoint._steps import Mode, step_folder
from shoal.checkpoint._storage import Folder, Location, open_folder
from shoal.checkpoint._team import Ranks, team_of

_log = logging.getLogger("shoal")


class Manager:
    """Saves a checkpoint for each step under `root`, restores the latest, and deletes the old.

    It keeps the `keep_last` latest and the `keep_best` with the best metric, which is the lowest or the
    highest by `mode`. With neither, it keeps all. The other arguments are those of `save` and `load`.
    """

    def __init__(
        self,
        root: Location,
        keep_last: int | None = None,
        keep_best: int | None = None,
        *,
        mode: Mode = "min",
        per_rank: Keys = (),
        on_resize: OnResize = "error",
        allow_pickle: bool = False,
        process_group: dist.ProcessGroup | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        for name, count, least in (("keep_last", keep_last, 1), ("keep_best", keep_best, 0)):
            if count is not None and (type(count) is not int or count < least):
                raise ValueError(f"{name} must be None or a whole number, {least} or more, not {count!r}")
        if mode not in ("min", "max"):
            raise ValueError(f'mode must be "min" or "max", not {mode!r}')
        check_on_resize(on_resize)
        self._root = open_folder(root, storage_options)
        self._keep = None if keep_last is None and not keep_best else (keep_last or 1, keep_best or 0)
        self._mode = mode
        self._per_rank = key_list(per_rank, "per_rank")
        self._on_resize = on_resize
        self._allow_pickle = allow_pickle
        self._group: Ranks = None if process_group is dist.group.WORLD else process_group  # it may be replaced
        self._damaged: set[int] = set()
        self._cleared = False  # whether the root is known to hold nothing from a crashed save

    def save(self, step: SupportsIndex, state: Any, metric: SupportsFloat | None = None) -> None:
        """Saves the state as that of `step`, and then deletes the checkpoints that are no longer kept."""
        _ManagedSave(self, step, metric).now(state, self._group)

    def async_save(self, step: SupportsIndex, state: Any, metric: SupportsFloat | None = None) -> Future[None]:
        """As `save`, but returns once it has a copy of the state."""
        return _ManagedSave(self, step, metric).in_background(state, self._group)

    def restore(self, state: Any, *, best: bool = False, strict: bool = True, only: Keys | None = None) -> int | None:
        """Loads the latest checkpoint, or the best, and returns its step. Returns None if there is none.

        It passes over a damaged checkpoint with a warning, and raises CorruptCheckpoint if all are damaged.
        """
        # A strict load overwrites all that a failed one touched. Any other must not let damage in at all.
        loader = Load(strict, only, self._on_resize, check_first=not strict)
        _background.wait()
        damage: list[str] = []
        tried: set[int] = set()
        with team_of(self._group) as team:
            while (step := team.leader(lambda: self._next_to_try(best, tried))) is not None:
                tried.add(step)
                folder = step_folder(self._root, step)
                try:
                    if (found := team.leader(functools.partial(_find_step, folder))) is None:
                        continue
                    skipped = loader.run(state, functools.partial(open_source, folder, found, self._allow_pickle), team)
                except CorruptCheckpoint as error:
                    self._damaged.add(step)
                    damage.append(str(error))
                    if team.rank == 0:
                        _log.warning("passing over the damaged checkpoint of step %d: %s", step, error)
                    continue
                if any(skipped) and team.rank == 0:
                    _log.warning("restored step %d without some keys: %s", step, skipped)
                return step
        if damage:
            raise CorruptCheckpointError("\n".join([f"no checkpoint in {self._root} can be restored", *damage]))
        return None

    def _next_to_try(self, best: bool, tried: set[int]) -> int | None:
        """A running job may commit one step and delete another meanwhile, so it takes two listings to find none."""
        self._root.check_path()
        seen = None
        while True:
            steps = self._best_first() if best else _steps.list_steps(self._root)
            for step in steps:
                folder = step_folder(self._root, step)
                if step not in tried and (_link_problem(folder) or holds_checkpoint(folder)):
                    return step
            if steps == seen:
                return None
            seen = steps

    def _best_first(self) -> list[int]:
        metrics, unreadable = {}, []
        for step in _steps.list_steps(self._root):
            folder = step_folder(self._root, step)
            try:
                if _link_problem(folder):
                    unreadable.append(step)
                elif manifest := _current.manifest(folder):
                    metrics[step] = manifest.metric
            except CorruptCheckpoint:
                unreadable.append(step)  # tried first, so that it is reported: it may have been the best
        ranked = _steps.best_first(metrics, self._mode)
        if metrics and not ranked:
            raise ValueError(f"no checkpoint in {self._root} has a metric. Pass metric= to save, or drop best=True.")
        return unreadable + ranked

    def _prepare(self, step: int) -> None:
        folder = step_folder(self._root, step)
        self._root.check_path()
        if _steps.step_name(step) in self._root.links() and holds_checkpoint(folder):
            raise FileExistsError(f"{folder} is a link to a checkpoint, which may be another run's. Remove the link.")
        try:
            found = find(folder)
            foreign = found is not None and (found.by_dcp or found.manifest(folder).step is None)
        except CorruptCheckpoint:
            foreign = False
        if foreign:
            raise FileExistsError(f"{folder} holds a checkpoint that no Manager wrote. Move it away first.")
        if not self._cleared:
            _steps.clear_crashed_saves(self._root)
            later = [s for s in _steps.list_steps(self._root) if s > step and s not in self._damaged]
            if later:
                _log.warning("saving step %d, but %s has step %d, which restore prefers", step, self._root, later[0])
        self._cleared = False

    def _prune(self, saved_step: int) -> None:
        self._cleared = True
        self._damaged.discard(saved_step)
        if self._keep is None:
            return
        metrics = {}
        # Later steps are from a run that went further. They neither count nor go until this run passes them.
        for step in [step for step in _steps.own_steps(self._root) if step <= saved_step]:
            folder = step_folder(self._root, step)
            try:
                manifest = _current.manifest(folder)
            except Error:
                continue  # who wrote it is unknown
            if manifest and manifest.step == step:
                metrics[step] = manifest.metric
                if step != saved_step and not manifest.has_its_shards(folder.sizes()):
                    self._damaged.add(step)
        for step in _steps.to_delete(metrics, self._damaged, *self._keep, self._mode):
            _commit.delete(step_folder(self._root, step))


def follows_default_group(manager: Manager) -> bool:
    return manager._group is None


def adapted(manager: Manager, ranks: Ranks, keys: list[str], on_resize: OnResize) -> tuple[Manager, list[str]]:
    """A Manager of the same series that keeps these keys per rank besides its own, and all those keys."""
    other = copy.copy(manager)
    other._group, other._per_rank, other._on_resize = ranks, manager._per_rank + keys, on_resize
    return other, other._per_rank


def _link_problem(folder: Folder) -> str | None:
    """Why a step's link leads to no folder, if it does not."""
    try:
        folder.check_path()
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return str(error)
    return None


def _find_step(folder: Folder) -> Found | None:
    if problem := _link_problem(folder):
        raise CorruptCheckpoint(problem)
    return find(folder)


class _ManagedSave(Save):
    def __init__(self, manager: Manager, step: SupportsIndex, metric: SupportsFloat | None) -> None:
        self._manager = manager
        self._step = operator.index(step)
        if not 0 <= self._step < 1 << 63:
            raise ValueError(f"a step must be 0 or more, and below 2**63, not {step}")
        super().__init__(step_folder(manager._root, self._step), manager._per_rank)
        if isinstance(metric, torch.Tensor):
            metric = metric.detach()
        self.label = {"step": self._step, "metric": None if metric is None else float(metric)}

    def before(self, labels: list[dict[str, Any]], members: Sequence[int]) -> None:
        for name, cure in (("step", "Save on all ranks at once"), ("metric", "Average it over the ranks first")):
            given = {rank: label[name] for rank, label in zip(members, labels, strict=True) if label[name] is not None}
            first = self.label[name] = next(iter(given.values()), None)
            others = [rank for rank, value in given.items() if repr(value) != repr(first)]  # NaN equals NaN here
            if others:
                found = f"rank {others[0]} has the {name} {given[others[0]]}, and another has {first}"
                raise Mismatch(f"nothing was saved, because {found}. {cure}.", others)
        self._manager._prepare(self._step)

    def after(self) -> None:
        try:
            self._manager._prune(self._step)
        except Exception as error:
            self._manager._cleared = False
            _log.warning("saved step %d, but could not delete the old checkpoints: %s", self._step, error)
