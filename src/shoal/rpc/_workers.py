"""The workers of the job, and how names and ranks lead to them."""

import dataclasses
import numbers
import re
from typing import Any

import torch

from shoal._errors import Error, PeerLost
from shoal._torch import rpc as torch_rpc
from shoal.rpc._config import WorkerConfig
from shoal.rpc._window import Window


@dataclasses.dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name, and its id, which is its rank."""

    __module__ = "shoal.rpc"

    name: str
    id: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"A worker's name must be a string, not {self.name!r}.")
        if not 0 < len(self.name) < 128:
            raise Error(f"A worker's name must be non-empty and shorter than 128 characters: {self.name!r}")
        if not re.fullmatch(r"[A-Za-z0-9_:-]+", self.name):
            raise Error(f"Worker name must match [A-Za-z0-9_:-]+, and {self.name!r} does not.")

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


class Worker:
    """One worker, as this one knows it. Names and ranks are reused after a departure; its *serial* never is."""

    def __init__(self, serial: int, config: WorkerConfig, peer: Any, me: WorkerConfig, gone: str | None = None) -> None:
        self.serial = serial
        self.config = config
        self.info = WorkerInfo(config.name, config.rank)
        self.name = config.name
        self.peer = peer
        self.index: int = peer.index
        self.request_port = config.port
        self.reply_port = config.port + 1
        self.control_port = config.port + 2
        self.window = Window()
        self.gone = gone  # how it died or left
        self.leaving = False
        there, back = me.device_maps.get(config.name, {}), config.device_maps.get(me.name, {})
        self.request_devices = {torch.device(ours): theirs for ours, theirs in there.items()}
        self.reply_devices = {torch.device(ours): theirs for theirs, ours in back.items()}

    def __str__(self) -> str:
        return f'worker "{self.name}" (rank {self.info.id})'

    def lost(self, consequence: str) -> PeerLost:
        return PeerLost(f"{self} {self.gone or 'is leaving the job'}, so {consequence}.", [self.info.id])


class Directory:
    """Finds workers. One that is gone stays, so that a call to it can say what happened."""

    def __init__(self, me: Worker) -> None:
        self.by_serial = {me.serial: me}
        self._by_address: dict[str | int, Worker] = {me.name: me, me.info.id: me}

    def list_publicly(self, worker: Worker) -> None:
        """From now on the worker's name and rank lead to it."""
        self._by_address[worker.name] = self._by_address[worker.info.id] = worker

    def present(self) -> list[Worker]:
        """All that are not gone, even those that are still joining."""
        return [worker for worker in list(self.by_serial.values()) if not worker.gone]

    def listed(self) -> list[Worker]:
        """All that names lead to, by rank, even those that are gone."""
        named = [worker for key, worker in self._by_address.copy().items() if isinstance(key, str)]
        return sorted(named, key=lambda worker: worker.info.id)

    def find(self, to: Any) -> Worker:
        if type(to) is not str and type(to) is not int:
            if type(to) is Worker:
                return to
            if isinstance(to, (WorkerInfo, torch_rpc.WORKER_INFO)):
                to = to.name
            elif not isinstance(to, str | numbers.Integral):
                raise ValueError(f"A worker is given by its name, its rank or its WorkerInfo, not by {to!r}.")
        try:
            return self._by_address[to]
        except KeyError:
            names = ", ".join(worker.name for worker in self.listed() if not worker.gone)
            raise Error(f"RPC could not find destination {to!r}. The workers are: {names}.") from None
