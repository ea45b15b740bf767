"""The form of requests and replies.

A message's head is a pickled tuple of plain values:
(kind, sender's serial, call number, reply port, order, body, manifest, rider).
The *body* is the pickled value, or None if it is large and comes as the last part. The *manifest* describes
the attachments, whose bytes are the other parts. The *rider* is the call context's `Arrival`, or None.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shoal._core.engine import MAX_MESSAGE_BYTES
from shoal._errors import Error
from shoal.rpc import _payload, _tensors
from shoal.rpc._context import CallContext
from shoal.rpc._kinds import REPLY
from shoal.rpc._pickling import PROTOCOL
from shoal.rpc._references import Order
from shoal.rpc._rref import RRef
from shoal.rpc._workers import Worker

if TYPE_CHECKING:
    from shoal.rpc._agent import Agent

_MAX_INLINE_BYTES = 32 << 10
_DESCRIPTION_BYTES = 512  # allowed for the head and for each attachment, when checking the size limit
_TENSOR, _RREF, _BUFFER = range(3)
_NO_PARTS = _tensors.Packer()

Manifest = Sequence[tuple[int, Any]]
Rider = tuple[bytes, tuple[Any, ...]]  # the function is pickled apart, so that each side does that only once
Packed = tuple[bytes | None, Manifest, Rider | None, _tensors.Packer]


class Wire:
    def __init__(self, agent: "Agent") -> None:
        self._agent = agent
        self._serial = agent.me.serial
        self._send = agent.engine.send_message

    def pack(self, to: Worker, kind: int, value: object, context: CallContext | None, subject: Any = None) -> Packed:
        """All that can fail. It counts the RRefs as sent, so `send` must follow, unless `to` is gone."""
        body, attachments, hidden = _payload.split(value)
        if subject is not None:
            attachments.append(subject)
        if not attachments and context is None and len(body) <= _MAX_INLINE_BYTES:
            return body, (), None, _NO_PARTS
        rider = None if context is None else _consult(context, to, attachments, hidden, kind >= REPLY)
        devices = to.reply_devices if kind >= REPLY else to.request_devices
        packer = _tensors.Packer()
        manifest: list[tuple[int, Any]] = []
        rrefs = []
        for attachment in attachments:
            if type(attachment) is pickle.PickleBuffer:
                packer.add_buffer(attachment.raw())
                manifest.append((_BUFFER, None))
            elif isinstance(attachment, RRef):
                if attachment._agent is not self._agent:
                    raise Error(f"{attachment} ended with RPC's shutdown, so it cannot be sent.")
                rrefs.append(len(manifest))
                manifest.append((_RREF, attachment))
            else:
                manifest.append((_TENSOR, packer.add_tensor(attachment, devices, to)))
        size = packer.size + len(body)
        if size + _DESCRIPTION_BYTES * (len(manifest) + 1) > MAX_MESSAGE_BYTES:
            raise Error(
                f"A {'reply' if kind >= REPLY else 'call'} of {size:,} bytes to {to} is past RPC's limit of "
                f"{MAX_MESSAGE_BYTES:,} bytes for one message. Send it in pieces."
            )
        for place in rrefs:
            manifest[place] = _RREF, self._agent.references.share(manifest[place][1], to)
        if len(body) <= _MAX_INLINE_BYTES:
            return body, manifest, rider, packer
        packer.add_buffer(body)
        return None, manifest, rider, packer

    def pack_plain(self, value: object) -> Packed:
        """For any worker. The value holds no tensor, RRef or code without a name."""
        return pickle.dumps(value, PROTOCOL), (), None, _NO_PARTS

    def send(
        self,
        to: Worker,
        port: int,
        kind: int,
        call: int,
        reply_port: int,
        order: Order | None,
        packed: Packed,
    ) -> int:
        """Returns the bytes that are still queued for that worker."""
        body, manifest, rider, packer = packed
        head = pickle.dumps((kind, self._serial, call, reply_port, order, body, manifest, rider), PROTOCOL)
        return self._send(to.index, port, head, packer.parts)

    def open(
        self, sender: Worker, manifest: Manifest, rider: Rider | None, parts: list[Any]
    ) -> tuple[list[Any], CallContext | None]:
        """A message's attachments, with its subject last, and its context."""
        # References come first: once they are objects, no failure can leak them.
        attachments = self._adopt(sender, manifest)
        blocks, tensors = iter(parts), []
        for place, (tag, spec) in enumerate(manifest):
            if tag == _TENSOR:
                attachments[place] = tensor = _tensors.unpack(spec, blocks)
                tensors.append(tensor)
            elif tag == _BUFFER:
                attachments[place] = next(blocks)
        if rider is None:
            return attachments, None
        function, values = rider
        return attachments, _unpickled(function)(sender, tensors, *values)

    def discard(self, sender: Worker, manifest: Manifest) -> None:
        """Even a message that nobody wants must have its references taken, to give them up."""
        with contextlib.suppress(Error):
            self._adopt(sender, manifest)

    def load(self, sender: Worker, body: bytes | None, parts: list[Any], attachments: Sequence[Any]) -> Any:
        try:
            return pickle.loads(body or parts[-1], buffers=attachments)
        except (AttributeError, ImportError) as error:
            raise Error(
                f"{self._agent.me} could not unpickle what {sender} sent: {error}. The RPC pickler does not "
                "serialize the code of a function or class that has a name in a module, so define it on both."
            ) from error

    def _adopt(self, sender: Worker, manifest: Manifest) -> list[Any]:
        adopt = self._agent.references.adopt
        return [adopt(sender, token) if tag == _RREF else None for tag, token in manifest]


def _consult(
    context: CallContext, to: Worker, attachments: list[Any], hidden: list[Tensor], is_reply: bool
) -> Rider | None:
    places = [place for place, item in enumerate(attachments) if isinstance(item, Tensor)]
    tensors = [attachments[place] for place in places]
    arrival = context.sending(to, tensors, hidden, is_reply)
    for place, tensor in zip(places, tensors, strict=True):
        attachments[place] = tensor
    if arrival is None:
        return None
    function, values = arrival
    return _pickled(function), values


_pickled: Callable[[Callable[..., Any]], bytes] = functools.cache(pickle.dumps)
_unpickled: Callable[[bytes], Callable[..., Any]] = functools.cache(pickle.loads)
