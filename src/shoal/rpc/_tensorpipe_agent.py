"""The agent as libraries see it, through `_get_current_rpc_agent()`."""

import torch
import torch.distributed as dist

from shoal._mesh.node import Node
from shoal.rpc._agent import Agent
from shoal.rpc._rref import RRef
from shoal.rpc._workers import Worker, WorkerInfo
from shoal.rpc.options import TensorPipeRpcBackendOptions


class TensorPipeAgent(Agent):
    """Answers the other questions that torch's agent does."""

    def __init__(
        self, node: Node, me: Worker, options: TensorPipeRpcBackendOptions, store: dist.Store, *, static: bool
    ) -> None:
        super().__init__(node, me, options.num_worker_threads, options.rpc_timeout, RRef, static=static)
        self.store, self._options = store, options

    def get_metrics(self) -> dict[str, str]:
        return self.get_debug_info()

    def _get_backend_options(self) -> TensorPipeRpcBackendOptions:
        return self._options

    def _get_device_map(self, worker: WorkerInfo) -> dict[torch.device, torch.device]:
        devices = self.directory.find(worker).request_devices
        return {ours: torch.device(theirs) for ours, theirs in devices.items()}
