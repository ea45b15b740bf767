"""How the parts of one backward pass talk.

A pass has a port of its own, the same on every worker, and each part's thread reads it directly. So a
gradient goes from one engine to the next with no pool thread in between.
"""

import pickle
from typing import Any

from torch import Tensor

from shoal.rpc._agent import Agent
from shoal.rpc._tensors import Packer, unpack
from shoal.rpc._workers import Worker

EXPLORE = 0  # to a follower: stamps that the roots depend on
NEEDS = 1  # its answer: the links that those depend on
START = 2  # to a follower: the last such stamps, which need no answer
GRADIENTS = 3  # to anyone, by stamp
FINISHED = 4  # from a follower: its serial
FAILED = 5  # from a follower: what makes its error


class Mailbox:
    def __init__(self, agent: Agent, port: int) -> None:
        self._engine = agent.engine
        self._port = port

    def send(self, to: Worker, kind: int, content: object = None) -> None:
        self._engine.send_message(to.index, self._port, pickle.dumps((kind, content)))

    def send_gradients(self, to: Worker, gradients: dict[int, Tensor | None]) -> None:
        packer = Packer()
        # By way of the CPU, so that they need no device map. The link knows the device that they are for.
        specs = {
            stamp: None if gradient is None else packer.add_tensor(gradient.cpu(), {}, to)
            for stamp, gradient in gradients.items()
        }
        self._engine.send_message(to.index, self._port, pickle.dumps((GRADIENTS, specs)), packer.parts)

    def receive(self, timeout_s: float) -> tuple[int, Any] | None:
        """None after the timeout, or once it is closed."""
        message = self._engine.receive_message(self._port, timeout_s)
        if message is None:
            return None
        kind, content = pickle.loads(message[1])
        if kind == GRADIENTS:
            blocks = iter(message[2])
            content = {stamp: spec and unpack(spec, blocks) for stamp, spec in content.items()}
        return kind, content

    def close(self) -> None:
        """Only a pass that fails leaves messages behind, and needs this. It also wakes the reader."""
        self._engine.close_port(self._port)
