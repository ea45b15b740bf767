"""The form of requests and replies: a `Header` in msgpack, then the bytes of the attachments as separate parts."""

import contextlib
import functools
import pickle
from collections.abc import Callable
from typing import Any

from msgspec import Struct, msgpack
from torch import Tensor

from shoal._core.engine import MAX_MESSAGE_BYTES, Engine
from shoal._errors import Error
from shoal.rpc import _custom_pickler, _payload
from shoal.rpc._call_context import CallContext
from shoal.rpc._pickling import PROTOCOL
from shoal.rpc._references import NewRRef, Reference, References, RRefSpec
from shoal.rpc._tensors import Packer, TensorSpec, unpack
from shoal.rpc._workers import Worker

# The kinds of message, and what the body of each holds. A request's *subject* is an RRef, attached last.
CALL = 0  # (function, args, kwargs)
METHOD = 1  # (name, args, kwargs), to call on the subject's value
FETCH = 2  # None: it asks for the subject's value
REPLY = 3  # the result
FAILURE = 4  # a `Failure`

_MAX_INLINE_BYTES = 32 << 10
_DESCRIPTION_BYTES = 512  # allowed for the header and for each attachment, when checking the size limit
_NO_PARTS = Packer()


class Header(Struct, array_like=True, gc=False):
    """Users' strings stay in the pickled body, because msgpack refuses lone surrogates."""

    kind: int
    sender: int  # its serial
    body: bytes | None  # None if it is large, and comes as the last part
    attachments: list[TensorSpec | RRefSpec | None] = []  # None is a plain buffer
    context_function: bytes | None = None  # the call context's `Arrival`, with its function pickled
    context_state: bytes = b""
    number: int = 0  # the caller's number for the call; 0 if it wants no reply
    reply_port: int = 0  # 0 if a batched `RemoteDone` will do
    new_rref: NewRRef | None = None  # for `remote`


Packed = tuple[Header, Packer]
read_header = msgpack.Decoder(Header).decode
_pickled: Callable[[Callable[..., Any]], bytes] = functools.cache(pickle.dumps)
_unpickled: Callable[[bytes], Callable[..., Any]] = functools.cache(pickle.loads)


class Wire:
    def __init__(self, engine: Engine, me: Worker, references: References) -> None:
        self._send, self._me, self._references = engine.send_message, me, references

    def pack(self, to: Worker, kind: int, value: object, context: CallContext | None, subject: Any = None) -> Packed:
        """Does all that can fail. It counts the RRefs as sent, so `send` must follow, unless `to` is gone."""
        if kind != FETCH and kind != FAILURE:
            value = _custom_pickler.apply(value, kind != REPLY)
        body, attachments, pickled_tensors = _payload.split(value)
        header = Header(kind, self._me.serial, body)
        if subject is not None:
            attachments.append(subject)
        if not attachments and context is None and len(body) <= _MAX_INLINE_BYTES:
            return header, _NO_PARTS
        if context is not None:
            places = [place for place, item in enumerate(attachments) if isinstance(item, Tensor)]
            tensors = [attachments[place] for place in places]
            if arrival := context.sending(to, tensors, pickled_tensors, kind >= REPLY):
                header.context_function, header.context_state = _pickled(arrival[0]), arrival[1]
            for place, tensor in zip(places, tensors, strict=True):
                attachments[place] = tensor
        devices = to.reply_devices if kind >= REPLY else to.request_devices
        packer, specs, rrefs = Packer(), header.attachments, []
        for attachment in attachments:
            if type(attachment) is pickle.PickleBuffer:
                packer.add_buffer(attachment.raw())
                specs.append(None)
            elif isinstance(attachment, Reference):
                if attachment._table is not self._references:
                    raise Error(f"{attachment} ended with RPC's shutdown, so it cannot be sent.")
                rrefs.append(len(specs))
                specs.append(None)  # filled in below, once nothing can fail
            else:
                specs.append(packer.add_tensor(attachment, devices, to))
        size = packer.size + len(body)
        if size + _DESCRIPTION_BYTES * (len(specs) + 1) > MAX_MESSAGE_BYTES:
            raise Error(
                f"A {'reply' if kind >= REPLY else 'call'} of {size:,} bytes to {to} is past RPC's limit of "
                f"{MAX_MESSAGE_BYTES:,} bytes for one message. Send it in pieces."
            )
        for place in rrefs:
            specs[place] = self._references.share(attachments[place], to)
        if len(body) > _MAX_INLINE_BYTES:
            packer.add_buffer(body)
            header.body = None
        return header, packer

    def pack_plain(self, function: Callable[..., object], args: tuple[Any, ...]) -> Packed:
        """A request that suits any worker. It holds no tensor, RRef or code without a name."""
        return Header(CALL, self._me.serial, pickle.dumps((function, args, None), PROTOCOL)), _NO_PARTS

    def send(self, to: Worker, port: int, packed: Packed, number: int = 0, reply_port: int = 0) -> int:
        """Returns the bytes that are still queued for that worker."""
        header, packer = packed
        header.number, header.reply_port = number, reply_port
        return self._send(to.index, port, msgpack.encode(header), packer.parts)

    def unpack(self, sender: Worker, header: Header, parts: list[Any]) -> tuple[Any, list[Any], CallContext | None]:
        """A message's value, attachments and call context."""
        attachments, tensors, context = [], [], None
        if header.attachments:
            # RRefs come first: once they are objects, no failure can leak them.
            attachments, blocks = self._adopt(sender, header), iter(parts)
            for place, spec in enumerate(header.attachments):
                if type(spec) is TensorSpec:
                    attachments[place] = tensor = unpack(spec, blocks)
                    tensors.append(tensor)
                elif spec is None:
                    attachments[place] = next(blocks)
        if header.context_function:
            context = _unpickled(header.context_function)(sender, tensors, header.context_state)
        try:
            return pickle.loads(header.body or parts[-1], buffers=attachments), attachments, context
        except (AttributeError, ImportError) as error:
            raise Error(
                f"{self._me} could not unpickle what {sender} sent: {error}. The RPC pickler does not "
                "serialize the code of a function or class that has a name in a module, so define it on both."
            ) from error

    def discard(self, sender: Worker, header: Header) -> None:
        """Takes the RRefs in an unwanted reply and drops them, or their values would leak."""
        with contextlib.suppress(Error):
            self._adopt(sender, header)

    def _adopt(self, sender: Worker, header: Header) -> list[Any]:
        adopt = self._references.adopt
        return [adopt(sender, spec) if type(spec) is RRefSpec else None for spec in header.attachments]
