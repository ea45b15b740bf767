"""The files through which a launcher with --min-ranks and its ranks know who is in the job.

Each process that the launcher starts has a *seat*: a path, in a folder that only this user can read and that
goes with the launcher. The process writes a report there each time that it is in a new world.
"""

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal import _settings

_VARIABLE = "SHOAL_RUN_SEAT"
_REPLACEMENT = "replacement"


@dataclass(frozen=True)
class Report:
    own: str  # the writer's id in the mesh
    job: int
    generation: int  # counts the program's own calls of init_process_group
    epoch: int  # counts the regroups since the last of them
    cards: list[dict[str, Any]]  # the members, by rank
    expelled: list[str]  # former members that may still be running
    secret: str

    @property
    def age(self) -> tuple[int, int]:
        return self.generation, self.epoch


@dataclass(frozen=True)
class Seat:
    path: Path

    @classmethod
    def new(cls, folder: Path, number: int, *, replacement: bool) -> "Seat":
        return cls(folder / f"{number}.{_REPLACEMENT if replacement else 'rank'}")

    @classmethod
    def take(cls) -> "Seat | None":
        """This process's seat, once: the processes that it starts must not take it for theirs."""
        path = _settings.seat()
        os.environ.pop(_VARIABLE, None)
        return cls(Path(path)) if path else None

    @property
    def variables(self) -> dict[str, str]:
        """What a process must start with to have this seat."""
        return {_VARIABLE: str(self.path)}

    @property
    def is_replacement(self) -> bool:
        return self.path.suffix == f".{_REPLACEMENT}"

    def write(self, report: Report) -> None:
        draft = self.path.with_name(f".{self.path.name}")
        draft.write_text(json.dumps(dataclasses.asdict(report)))
        draft.replace(self.path)

    def read(self) -> Report | None:
        with contextlib.suppress(FileNotFoundError):
            return Report(**json.loads(self.path.read_text()))
        return None

    def newest_report(self) -> Report:
        """Of any process of this launcher. A replacement is started only once there is one."""
        reports = (Seat(path).read() for path in self.path.parent.glob("[0-9]*"))
        return max(filter(None, reports), key=lambda report: report.age)


def place_of_replacement() -> tuple[int, int] | None:
    """This process's rank and world size, if it is a replacement that has yet to take its seat."""
    if (path := _settings.seat()) and Seat(Path(path)).is_replacement:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None
