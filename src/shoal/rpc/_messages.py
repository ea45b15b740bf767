"""What workers send to each other's control threads. The header of a call or a reply is in `_wire`."""

from msgspec import Struct

from shoal.rpc._config import WorkerConfig
from shoal.rpc._refcount import Update


class Message(Struct, tag=True, array_like=True): ...


class Goodbye(Message):  # the sender has stopped its RPC, or counts the receiver as gone
    cause: str
    job_ended: bool = False


class RemoteDone(Message):  # the sender has run these `remote` calls of the receiver's
    numbers: list[int]


class RefUpdates(Message):
    updates: list[Update]


class ShutdownRound(Message):
    number: int
    last_call: int  # the number of the sender's latest call


class Leaving(Message): ...  # the sender is leaving a dynamic group, and takes no new calls


class LeavingAck(Message): ...  # the sender has no more calls to the receiver


class Hello(Message):  # step 1 of joining a dynamic group
    config: WorkerConfig


class Ready(Message): ...  # step 2: every member knows the sender, so it may be called


class JoinAck(Message):  # answers either step
    present: list[int]  # after `Hello`, the serials of the workers that the sender counts as alive


class Envelope(Struct, array_like=True):
    sender: int  # its serial
    message: Goodbye | RemoteDone | RefUpdates | ShutdownRound | Leaving | LeavingAck | Hello | Ready | JoinAck
