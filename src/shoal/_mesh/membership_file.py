"""The files from which `shoal run --min-ranks` learns who is in the job.

The launcher gives each process a path, in a private folder that it deletes at the end. The process writes its
`WorldView` there after each init and each regroup. The launcher adds the newest that any host has reported. A
replacement reads these files to find the job.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from shoal import _settings
from shoal._mesh.peer import PeerInfo
from shoal._net import records

_VARIABLE = "SHOAL_RUN_SEAT"
_REPLACEMENT = "replacement"


class WorldView(msgspec.Struct, frozen=True):
    """The default group, as one member knows it."""

    own: str  # the writer's id in the mesh; empty if that is the launcher
    job: int
    generation: int  # counts the program's own calls of init_process_group
    epoch: int  # counts the regroups since the last of them
    members: list[PeerInfo]  # by rank
    expelled: list[str]  # former members that may still be running
    secret: str

    @property
    def version(self) -> tuple[int, int]:
        return self.generation, self.epoch


@dataclass(frozen=True)
class MembershipFile:
    path: Path

    @classmethod
    def new(cls, folder: Path, number: int, *, replacement: bool) -> "MembershipFile":
        return cls(folder / f"{number}.{_REPLACEMENT if replacement else 'rank'}")

    @classmethod
    def of_launcher(cls, folder: Path) -> "MembershipFile":
        return cls(folder / "0.launcher")

    @classmethod
    def take(cls) -> "MembershipFile | None":
        """This process's file. The variable is removed, so that child processes do not write to it."""
        path = _settings.membership_file()
        os.environ.pop(_VARIABLE, None)
        return cls(Path(path)) if path else None

    @property
    def variables(self) -> dict[str, str]:
        """The environment that assigns this file to a process."""
        return {_VARIABLE: str(self.path)}

    @property
    def is_replacement(self) -> bool:
        return self.path.suffix == f".{_REPLACEMENT}"

    def write(self, view: WorldView) -> None:
        draft = self.path.with_name(f".{self.path.name}")
        draft.write_bytes(records.encode(view))
        draft.replace(self.path)

    def read(self) -> WorldView | None:
        return records.decode(self.path.read_bytes(), WorldView) if self.path.exists() else None

    def newest_view(self) -> WorldView:
        """The launcher starts a replacement only once there is one."""
        return max(self._views(), key=lambda view: view.version)

    def neighbour(self) -> PeerInfo | None:
        """A rank of this launcher's that has been in the job."""
        return next((member for view in self._views() for member in view.members if member.id == view.own), None)

    def _views(self) -> Iterator[WorldView]:
        return filter(None, (MembershipFile(path).read() for path in self.path.parent.glob("[0-9]*")))


def place_of_replacement() -> tuple[int, int] | None:
    """This process's rank and world size, if it is a replacement that has not called init_process_group yet."""
    if (path := _settings.membership_file()) and MembershipFile(Path(path)).is_replacement:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return None
