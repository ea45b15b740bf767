"""A Manager's root: a folder for each step. Which of them to try, and which to delete."""

import logging
import math
import re
from collections.abc import Collection, Mapping
from typing import Literal

from shoal._errors import Error
from shoal.checkpoint import _commit, _current, _lock
from shoal.checkpoint._storage import Folder

Mode = Literal["min", "max"]

_log = logging.getLogger("shoal")


def step_name(step: int) -> str:
    return f"step-{step:08}"


def step_folder(root: Folder, step: int) -> Folder:
    return root.child(step_name(step))


def list_steps(root: Folder) -> list[int]:
    """The steps that have a folder or a link, whole or not, newest first."""
    matches = [re.fullmatch(r"step-([0-9]{8}|[1-9][0-9]{8,18})", name) for name in root.folders()]
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def own_steps(root: Folder) -> list[int]:
    """Those that are not links. What a link leads to may be another run's, so nothing there is ever deleted."""
    links = root.links()
    return [step for step in list_steps(root) if step_name(step) not in links]


def best_first(metrics: Mapping[int, float | None], mode: Mode) -> list[int]:
    """The steps that have a metric other than NaN. Of equals, the later comes first."""
    sign = 1 if mode == "min" else -1
    scored = [(sign * m, -step) for step, m in metrics.items() if m is not None and not math.isnan(m)]
    return [-step for _, step in sorted(scored)]


def to_delete(
    metrics: Mapping[int, float | None], damaged: Collection[int], keep_last: int, keep_best: int, mode: Mode
) -> list[int]:
    """A damaged checkpoint does not take the place of a sound one."""
    sound = {step: metric for step, metric in metrics.items() if step not in damaged}
    kept = {*sorted(sound, reverse=True)[:keep_last], *best_first(sound, mode)[:keep_best]}
    return sorted(step for step in metrics if step not in kept)


def clear_crashed_saves(root: Folder) -> None:
    for step in own_steps(root):
        folder = step_folder(root, step)
        try:
            sizes = folder.sizes()
            if _commit.has_crashed_saves(sizes) or _lock.NAME in sizes:
                with folder.lock():
                    _commit.clear(folder, _current.saves_in(sizes))
            folder.remove_if_empty()
        except (Error, OSError) as error:
            _log.warning("could not clear up %s: %s", folder, error)
