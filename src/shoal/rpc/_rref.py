"""Remote references."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Self, TypeVar

import torch

from shoal._errors import Error, Timeout
from shoal._torch import rpc_pickler
from shoal.rpc import _agent, _call_context
from shoal.rpc._client import Client
from shoal.rpc._future import Future, Slot
from shoal.rpc._pool import lock_timeout, waiting
from shoal.rpc._refcount import Id
from shoal.rpc._references import Reference
from shoal.rpc._wire import CALL, FETCH, METHOD
from shoal.rpc._workers import Worker, WorkerInfo
from shoal.rpc.constants import UNSET_RPC_TIMEOUT

T = TypeVar("T")


class RRef(Reference, Generic[T]):
    """A reference to a value on one worker, its owner. The value lives while any reference does.

    `RRef(value)` refers to a value of this worker, and `remote` to one that another will compute.
    """

    __module__ = "shoal.rpc"

    _fetched = False
    _type: Future[type] | None = None
    _methods: frozenset[str] = frozenset()  # those that the value is known to have

    def __init__(self, value: T, type_hint: object = None) -> None:
        if (agent := _agent.current) is None:
            raise Error("Current RPC agent is not set! Did you initialize the RPC framework with init_rpc?")
        self._table, self._id, self._owner, self._slot = agent.references, agent.references.new_id(), agent.me, Slot()
        self._slot.fill(value)

    def owner(self) -> WorkerInfo:
        return self._owner.info

    def owner_name(self) -> str:
        return self._owner.name

    def is_owner(self) -> bool:
        return self._slot is not None

    def confirmed_by_owner(self) -> bool:
        """False only for the result of `remote`, until its owner is known to have run the call."""
        creation = self._creation
        return self.is_owner() or creation is None or self._fetched or (creation.ready and not creation.error)

    def local_value(self) -> T:
        """The value itself, on its owner. Waits until it exists."""
        if self._slot is None:
            raise Error(
                f"For UserRRef(rref_id={self._show(self._id)}, fork_id={self._show(self._fork)}), can't call "
                f"localValue() on user {self._table.me.info}. Call it on owner {self._owner.info}, or use "
                "to_here() for a copy."
            )
        return self._await_value(self._slot, 0)

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """A copy of the value, or on its owner the value itself. Waits until it exists."""
        if self._slot is not None:
            return self._await_value(self._slot, timeout)
        value = self._client("to_here()").sync(self._owner, FETCH, "to_here", None, timeout, self)
        self._fetched = True
        return value

    def rpc_sync(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """`rref.rpc_sync().name(...)` runs that method of the value on its owner, and returns the result."""
        return _Proxy(self._sync_method, timeout)

    def rpc_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """As `rpc_sync`, but each method returns a future."""
        return _Proxy(self._async_method, timeout)

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """As `rpc_sync`, but each method returns an RRef. A first use waits to see that it exists."""
        return _Proxy(self._remote_method, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs a backward pass from the value: a distributed one in that context, or else a local one."""
        if dist_autograd_ctx_id != -1:
            if _call_context.backward is None:
                raise Error(f"Could not find autograd context with id: {dist_autograd_ctx_id}")
            _call_context.backward(self, dist_autograd_ctx_id, retain_graph)
        elif not self.is_owner():
            raise Error("User RRefs require 'dist_autograd_ctx_id' to be specified: pass a context's id.")
        else:
            self._root().backward(retain_graph=retain_graph)

    def __repr__(self) -> str:
        if self.is_owner():
            return f"OwnerRRef({self._show(self._id)})"
        return f"UserRRef(RRefId = {self._show(self._id)}, ForkId = {self._show(self._fork)})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return (RRef._deserialize, (self._serialize(),)) if rpc_pickler.is_serializing() else self.__reduce__()

    def __reduce__(self) -> NoReturn:
        raise Error(
            "Can not pickle rref in python pickler: an RRef is counted, so it travels only in RPC's "
            "arguments and results. To save the value, save rref.to_here()."
        )

    def _serialize(self) -> "int | Self":
        """For pickler hooks: a value that pickles here, and from which `_deserialize` gets the reference back."""
        if not self._table.is_current:
            raise Error(f"{self} ended with RPC's shutdown. Cannot call fork an UserRRef after deletion.")
        return rpc_pickler.add_to_table(self) if rpc_pickler.is_serializing() else self

    @staticmethod
    def _deserialize(serialized: "int | RRef[Any]") -> "RRef[Any]":
        return rpc_pickler.from_table(serialized) if isinstance(serialized, int) else serialized

    def _root(self) -> torch.Tensor:
        """The value, for a backward pass to start from."""
        if not isinstance(value := self.local_value(), torch.Tensor):
            raise Error(f"RRef should contain a tensor for .backward(), not a {type(value).__name__}.")
        return value

    def _get_future(self) -> Future[None]:
        """Done when the `remote` call that made this reference has run."""
        future: Future[None] = Future()
        creation, pool = self._creation or Slot(), self._table.callbacks

        def finish() -> None:
            future.fill(None, creation.error)

        if not self._creation or not creation.defer(functools.partial(pool.submit, finish)):
            finish()
        return future

    def _get_type(self, timeout: float = UNSET_RPC_TIMEOUT, blocking: bool = True) -> Any:
        """The type of the value, or a future of it. The owner is asked once."""
        if self._type is None or self._type._error:
            request = (_type_of, (self,), None)
            self._type = self._client("_get_type()").start(self._owner, CALL, "_get_type", request, timeout)
        return self._type.wait() if blocking else self._type

    def _sync_method(self, name: str, timeout: float, /, *args: Any, **kwargs: Any) -> Any:
        return self._client(f"{name}()").sync(self._owner, METHOD, name, (name, args, kwargs), timeout, self)

    def _async_method(self, name: str, timeout: float, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._client(f"{name}()").start(self._owner, METHOD, name, (name, args, kwargs), timeout, self)

    def _remote_method(self, name: str, timeout: float, /, *args: Any, **kwargs: Any) -> "RRef[Any]":
        client = self._client(f"{name}()")
        if name not in self._methods:
            client.sync(self._owner, CALL, name, (_check_attribute, (self, name), None), timeout)
            self._methods |= {name}
        return client.remote(self._owner, METHOD, name, (name, args, kwargs), timeout, self)

    def _destination(self, action: str) -> Worker:
        """The owner, to send a call to. Its name will not do, as another worker may have taken that since."""
        if not self._table.is_current:
            raise Error(f"{self} ended with RPC's shutdown. Cannot call {action} on it after deletion.")
        return self._owner

    def _client(self, action: str) -> Client:
        """The client for a call that needs the value. Raises if the value is known not to have been made."""
        agent, owner = _agent.current, self._destination(action)
        if self._creation and self._creation.error and not self._fetched and not owner.gone:
            error = self._creation.error()
            if isinstance(error, Timeout):
                raise Timeout(f"RRef creation timed out, so {action} has no value to use. {error}", error.ranks)
            raise error
        assert agent
        return agent.client

    def _await_value(self, slot: Slot, timeout: float) -> Any:
        if not slot.ready:
            filled = threading.Event()
            with waiting:
                if slot.defer(filled.set) and not filled.wait(lock_timeout(timeout) if timeout > 0 else None):
                    message = f"RPC ran for more than {timeout:g} s: {self} still has no value."
                    raise Timeout(message, [self._owner.info.id])
        return slot.get()

    def _show(self, name: Id | None) -> str:
        assert name
        maker = self._table.workers.get(name[0])
        return f"GloballyUniqueId(created_on={maker.info.id if maker else '?'}, local_id={name[1]})"


class _Proxy:
    def __init__(self, send: Callable[..., Any], timeout: float) -> None:
        self.__send, self.__timeout = send, timeout

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_Proxy__"):  # asked of a copy that is still being made
            raise AttributeError(name)
        return functools.partial(self.__send, name, self.__timeout)


def _type_of(rref: RRef[Any]) -> type:
    return type(rref.local_value())


def _check_attribute(rref: RRef[Any], name: str) -> None:
    getattr(rref.local_value(), name)
