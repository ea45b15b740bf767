"""`save` and `async_save`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from shoal._lifecycle import signals
from shoal.checkpoint import _background, _collector, _manifest, _snapshot
from shoal.checkpoint._arguments import destination_from
from shoal.checkpoint._commit import Commit
from shoal.checkpoint._failures import CheckpointError
from shoal.checkpoint._flatten import FlatState, Keys, flatten
from shoal.checkpoint._pieces import LocalPiece, cut, write_pieces
from shoal.checkpoint._plan import Holdings, WritePlan, make_plan
from shoal.checkpoint._storage import Folder, Location
from shoal.checkpoint._team import Ranks, Team, private_team, saving_team


def save(
    state_dict: Any,
    *,
    checkpoint_id: Location | None = None,
    storage_writer: Any = None,
    planner: None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    per_rank: Keys = (),
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Saves a state to the folder or URL `checkpoint_id`, which then holds it whole or is as it was.

    Every rank of the group calls this. Values that differ between ranks are refused, unless `per_rank` names
    their key or one above it. `storage_options` go to fsspec.
    """
    folder, publish = destination_from(checkpoint_id, storage_writer, planner, storage_options)
    Save(folder, per_rank, publish).now(state_dict, process_group, no_dist)


def async_save(
    state_dict: Any,
    *,
    checkpoint_id: Location | None = None,
    storage_writer: Any = None,
    planner: None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    per_rank: Keys = (),
    storage_options: Mapping[str, Any] | None = None,
) -> Future[None]:
    """As `save`, but returns once it has a copy of the state. The future is done once it is stored.

    The next save or load, and the exit of the process, wait for this one. If it fails and nobody asks the future
    for its result or exception, the process does not exit with 0.
    """
    folder, publish = destination_from(checkpoint_id, storage_writer, planner, storage_options)
    return Save(folder, per_rank, publish).in_background(state_dict, process_group, no_dist)


class Save:
    """One save, as one rank takes part in it: plan, write, commit. A Manager overrides the leader's hooks."""

    def __init__(self, folder: Folder, per_rank: Keys, publish: Callable[[], None] | None = None) -> None:
        """The leader calls `publish` last, with the folder unlocked. If it raises, all ranks do."""
        self.folder = folder
        self._publish = publish
        self.label: dict[str, Any] = {}  # goes into the manifest
        self._per_rank = per_rank
        self._pieces: list[LocalPiece] = []
        self._lock = contextlib.ExitStack()  # only the leader takes it

    def before(self, labels: list[dict[str, Any]], members: Sequence[int]) -> None:
        """Runs on the leader before anything is written, with the label of each rank."""

    def after(self) -> None:
        """Runs on the leader once the checkpoint is whole. It must not raise."""

    def now(self, state: Any, group: Ranks, alone: bool = False) -> None:
        with signals.deferred():
            _background.wait()
            with saving_team(group, alone) as team:
                self._run(team, lambda: flatten(state, self._per_rank))

    def in_background(self, state: Any, group: Ranks, alone: bool = False) -> Future[None]:
        with signals.deferred():
            _background.wait()
            team = private_team(group, alone)
            with contextlib.suppress(RuntimeError):  # Python 3.12.1 starts no thread once the script has ended
                self.folder.start_threads()
            with _collector.paused():
                flat = _outcome(lambda: flatten(state, self._per_rank))  # calls `state_dict`, so before the lock
                with _background.exclusive():
                    snapshot = _outcome(lambda: _snapshot.take(flat.result()))
                    return _background.start(lambda: self._run_on_snapshot(team, snapshot), str(self.folder))

    def _run_on_snapshot(self, team: contextlib.AbstractContextManager[Team], snapshot: Future[FlatState]) -> None:
        try:
            with team as entered:
                self._run(entered, snapshot.result)
        finally:
            _snapshot.release()

    def _run(self, team: Team, flat_state: Callable[[], FlatState]) -> None:
        with self._lock:
            with _collector.paused():
                save_id, duty = team.round(
                    lambda: self._offer(flat_state(), team), lambda holdings: self._assign(holdings, team)
                )
            shard = _manifest.shard_name(save_id, team.rank)
            try:
                team.round(lambda: self._write(shard, duty), self._finish)
            except CheckpointError:  # all ranks are here. After a lost rank, the next save clears up instead
                with contextlib.suppress(CheckpointError):
                    if team.leader(lambda: self._commit.abort()):
                        team.everyone(lambda: self.folder.remove([shard]))  # the leader may not see all ranks' disks
                    team.leader(self._lock.close)
                raise
        if self._publish:
            team.leader(self._publish)

    def _offer(self, flat: FlatState, team: Team) -> Holdings:
        items, self._pieces = cut(flat, compare=team.size > 1)
        return Holdings(items, flat.container_keys, self.label)

    def _assign(self, holdings: list[Holdings], team: Team) -> list[tuple[str, list[int]]]:
        self._plan: WritePlan = make_plan(holdings, team.members)
        self.before([held.label for held in holdings], team.members)
        self.folder.create()
        self._lock.enter_context(self.folder.lock())
        self._commit = Commit(self.folder)
        return [(self._commit.id, duty) for duty in self._plan.duties]

    def _write(self, shard: str, duty: list[int]) -> Any:
        self.folder.create()
        return write_pieces(self.folder, shard, self._pieces, duty)

    def _finish(self, written: list[Any]) -> list[None]:
        shards, places = zip(*written, strict=True)
        self._commit.finish(list(shards), self._plan.finished(places), **self.label)
        self.after()
        self._lock.close()  # before any rank hears, as it may go on to save here itself
        return [None] * len(written)


def _outcome(step: Callable[[], FlatState]) -> Future[FlatState]:
    """Keeps a failure for the save's thread to share. Raised at once, it would leave the other ranks waiting."""
    outcome: Future[FlatState] = Future()
    try:
        outcome.set_result(step())
    except Exception as error:
        outcome.set_exception(error)
    return outcome
