"""`load`."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist

from shoal.checkpoint import _background, _collector
from shoal.checkpoint._arguments import folder_from, is_hugging_face
from shoal.checkpoint._find import require
from shoal.checkpoint._flatten import Keys, key_list
from shoal.checkpoint._match import Match
from shoal.checkpoint._open import open_source
from shoal.checkpoint._reads import Misfits
from shoal.checkpoint._saved import OnResize, Saved, check_on_resize
from shoal.checkpoint._source import Source
from shoal.checkpoint._stateful import StateDicts
from shoal.checkpoint._storage import Location
from shoal.checkpoint._team import Team, team_of

_log = logging.getLogger("shoal")


class NotLoaded(NamedTuple):
    """The keys that a load passed over, on any rank."""

    missing: list[str]  # in the state, not in the checkpoint
    unexpected: list[str]  # in the checkpoint, not in the state
    mismatched: list[str]  # in both, but they do not fit


def load(
    state_dict: Any,
    *,
    checkpoint_id: Location | None = None,
    storage_reader: Any = None,
    planner: None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
    strict: bool = True,
    only: Keys | None = None,
    on_resize: OnResize = "error",
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> NotLoaded:
    """Fills a state in place from a checkpoint that shoal or DCP wrote, on any number of ranks.

    Every rank of the group calls this. Keys that are missing, left over or of another shape raise one error
    before anything changes; with `strict=False` they are returned instead. `only` limits the load to some
    keys and those below them. `on_resize` says what per-rank values do on another number of ranks: raise an
    "error", "keep" their present value, or "wrap", where rank r takes that of the saved rank r % N.
    """
    folder = folder_from(checkpoint_id, storage_reader, planner, storage_options)
    loader = Load(strict, only, on_resize)
    _background.wait()
    with team_of(process_group, no_dist) as team:
        found = team.leader(lambda: require(folder, weights_only=is_hugging_face(storage_reader)))
        return loader.run(state_dict, lambda: open_source(folder, found, allow_pickle), team)


class _Verdict(NamedTuple):
    """The leader's answer to the ranks' matches."""

    not_loaded: NotLoaded
    # The keys of the objects, in the order in which every rank calls `load_state_dict`. "" stands for the state itself.
    order: list[str]
    unclaimed: frozenset[str] = frozenset()  # if there are any, match again: objects may take these as new keys


@dataclass
class Load:
    """The choices of a load, and its rounds: match, read, assign."""

    strict: bool
    only: Keys | None
    on_resize: OnResize
    check_first: bool = False

    def __post_init__(self) -> None:
        check_on_resize(self.on_resize)
        self._only = None if self.only is None else key_list(self.only, "only")

    def run(self, state: Any, source: Callable[[], Source], team: Team) -> NotLoaded:
        saved: Saved
        state_dicts: StateDicts
        match: Match

        def open_and_compare() -> tuple[Misfits, list[str]]:
            nonlocal saved, state_dicts
            saved = Saved(source(), team.rank, team.size, self.on_resize, self._only)
            state_dicts = StateDicts(state, saved.selects_some)
            return compare(None if team.size == 1 else frozenset())

        def compare(unclaimed: frozenset[str] | None) -> tuple[Misfits, list[str]]:
            nonlocal match
            match = Match(state, state_dicts, saved, self.strict, unclaimed)
            return match.misfits, [""] * bool(match.updates) + [key for key, _ in match.loads]

        def decide(ranks: list[tuple[Misfits, list[str]]]) -> list[_Verdict]:
            misfits = [each for each, _ in ranks]
            unused = frozenset.intersection(*(frozenset(rank.unused_shared) for rank in misfits))
            unclaimed = unused.intersection(key for rank in misfits for key in rank.acceptable)
            if unclaimed and verdict is None:
                return [_Verdict(NotLoaded([], [], []), [], unclaimed)] * team.size
            order = list(dict.fromkeys(key for _, keys in ranks for key in keys))
            return [_Verdict(self._judge(misfits, unused, saved), order)] * team.size

        def assign(order: list[str]) -> None:
            for update in match.updates:
                update()
            position = {key: at for at, key in enumerate(order)}  # `load_state_dict` may make collectives
            for _, load_object in sorted(match.loads, key=lambda load: position[load[0]]):
                load_object()

        verdict: Any = None
        with _collector.paused():
            verdict = team.round(open_and_compare, decide)
            if verdict.unclaimed:
                verdict = team.round(lambda: compare(verdict.unclaimed), decide)
        team.everyone(lambda: match.reads.run(self.check_first))
        if verdict.order:
            team.everyone(lambda: assign(verdict.order))
        return verdict.not_loaded

    def _judge(self, ranks: list[Misfits], unused: frozenset[str], saved: Saved) -> NotLoaded:
        missing = list(dict.fromkeys(key for rank in ranks for key in rank.missing))
        own = [key for rank in ranks for key in rank.unused_per_rank]
        unexpected = list(dict.fromkeys([key for key in ranks[0].unused_shared if key in unused] + own))
        mismatched = {key: reason for rank in ranks for key, reason in rank.mismatched.items()}
        resized = list(dict.fromkeys(key for rank in ranks for key in rank.resized))
        sizes = f"saved per rank by {saved.source.world_size} ranks, and loaded by {len(ranks)}"
        if self.on_resize == "error":
            mismatched |= dict.fromkeys(resized, f'{sizes}. Choose on_resize="keep" or on_resize="wrap"')
        else:
            unexpected = [key for key in unexpected if key not in saved.foreign]
            if resized:
                _log.warning("these keys keep their present values, as they were %s: %s", sizes, ", ".join(resized))
        if self.strict and (missing or unexpected or mismatched):
            lines = [
                f"nothing was loaded, because the state does not fit the checkpoint in {saved.source.folder}",
                *(f"  {key}: missing from the checkpoint" for key in missing),
                *(f"  {key}: left over in the checkpoint" for key in unexpected),
                *(f"  {key}: {reason}" for key, reason in mismatched.items()),
                _advice(missing, unexpected),
            ]
            raise ValueError("\n".join(lines))
        return NotLoaded(missing, unexpected, list(mismatched))


def _advice(missing: list[str], unexpected: list[str]) -> str:
    """A Hugging Face file, or the checkpoint of a bare module, has no key for the model itself."""
    left_over = set(unexpected)
    prefix, dot, _ = missing[0].partition(".") if missing else ("", "", "")
    names = {key.removeprefix(prefix + dot) for key in missing}
    if dot and left_over and left_over <= names:
        return f"The checkpoint's keys lack the prefix {prefix + dot!r}. Pass that part itself, as in load(model, ...)."
    return 'Pass strict=False to load what fits, or name the part that you want, as in only="model".'
