"""How the workers of one backward pass talk.

A pass has a port of its own, the same on every worker, which the thread that runs the pass reads directly. So a
gradient goes from one autograd engine to the next with no pool thread in between.
"""

import math
import pickle

from msgspec import Struct, msgpack
from torch import Tensor

from shoal.rpc._agent import require_agent
from shoal.rpc._tensors import Packer, TensorSpec, unpack
from shoal.rpc._workers import Worker

Dependencies = dict[int, list[int]]  # the stamps of transfers, by the serial of their sender


class Explore(Struct, tag=True, array_like=True):  # to a follower: transfers of its that the roots depend on
    stamps: list[int]
    is_last: bool  # the last needs no answer, and starts the follower's backward


class Explored(Struct, tag=True, array_like=True):  # the answer: what those transfers depend on
    dependencies: Dependencies


class Finished(Struct, tag=True, array_like=True):  # from a follower
    serial: int
    failure: bytes | None = None  # a pickled `Failure`


class _Gradients(Struct, tag=True, array_like=True):
    by_stamp: dict[int, TensorSpec | None]


_decode = msgpack.Decoder(Explore | Explored | Finished | _Gradients).decode


class Stalled(Exception):
    """A wait has outlasted the leader's timeout, or the leader has aborted the pass."""


class Mailbox:
    """One worker's end of a pass. Only `fail` may be called from other threads."""

    def __init__(self, port: int, leader: Worker) -> None:
        agent = require_agent()
        self._engine, self._me, self._workers = agent.engine, agent.me, agent.directory.by_serial
        self.port, self.leader = port, leader
        self.timeout_s = math.inf
        self.is_waiting = False
        self.unfinished: set[Worker] = set()  # on the leader: the followers that have not finished
        self.failure: BaseException | None = None
        self._gradients: dict[int, Tensor | None] = {}

    def send(self, to: Worker, message: Explore | Explored | Finished) -> None:
        self._engine.send_message(to.index, self.port, msgpack.encode(message))

    def send_gradients(self, to: Worker, gradients: dict[int, Tensor | None]) -> None:
        if self.failure:
            raise self.failure
        if to is self._me:
            self._gradients.update(gradients)
            return
        packer = Packer()
        # Sent from the CPU, so that they need no device map. The `Send` node knows the device that they are for.
        specs = {stamp: None if g is None else packer.add_tensor(g.cpu(), {}, to) for stamp, g in gradients.items()}
        self._engine.send_message(to.index, self.port, msgpack.encode(_Gradients(specs)), packer.parts)

    def await_gradient(self, stamp: int) -> Tensor | None:
        while stamp not in self._gradients:
            self.receive()
        return self._gradients.pop(stamp)

    def receive(self) -> object:
        """Waits for one message, and returns it. It keeps gradients, and raises a follower's failure."""
        self.is_waiting = True
        received = self._engine.receive_message(self.port, self.timeout_s)
        self.is_waiting = False
        if self.failure or received is None:
            raise self.failure or Stalled
        message, blocks = _decode(received[1]), iter(received[2])
        if isinstance(message, _Gradients):
            for stamp, spec in message.by_stamp.items():
                self._gradients[stamp] = None if spec is None else unpack(spec, blocks)
        elif isinstance(message, Finished):
            if message.failure:
                self.failure = pickle.loads(message.failure)()
                raise self.failure
            self.unfinished.remove(self._workers[message.serial])
        return message

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self.close()

    def close(self) -> None:
        """Only a pass that fails leaves messages behind, and needs this. It also wakes the reader."""
        self._engine.close_port(self.port)
