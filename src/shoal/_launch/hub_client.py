"""A launcher's side of the hub: finds it or opens it, and waits there for the other hosts."""

import asyncio
import contextlib
import errno
import socket
import time
from collections.abc import Callable

import msgspec

from shoal._errors import Error
from shoal._launch import network
from shoal._launch.control import ControlConnection
from shoal._launch.hub import Hub
from shoal._launch.hub_state import terms
from shoal._launch.messages import LAUNCHER, Admitted, HostStatus, Join, Rejected, Waiting
from shoal._launch.notice import WaitNotice
from shoal._launch.spec import Assignment, Spec
from shoal._net import addresses, dialing, sockets
from shoal._net.addresses import endpoint, is_loopback

_CONNECT_TIMEOUT_S = 2
_RETRY_S = 0.2
_PORT_WAIT_S = 3  # a launcher that was killed holds its port until its ranks have ended


class HubClient:
    def __init__(self, spec: Spec, say: Callable[[str], None]) -> None:
        self._spec = spec
        self._say = say
        self._hub: Hub | None = None
        self._port_deadline = time.monotonic() + _PORT_WAIT_S
        self._obstacle = ""  # why a hub last sent this host away
        self.others: list[HostStatus] = []  # if the last `join` came to a running job
        self._host_0 = f"host 0 at {endpoint(spec.address, spec.port)}"

    async def join(self, restarts: int) -> tuple[ControlConnection, Assignment]:
        """Returns once the hub starts an attempt that includes this host."""
        with contextlib.closing(WaitNotice(self._say)) as notice:
            notice.update(f"{self._host_0} (no answer yet)")
            try:
                async with asyncio.timeout(self._spec.join_timeout_s):
                    return await self._keep_trying(restarts, notice)
            except TimeoutError:
                raise Error(self._gave_up(notice.text)) from None

    async def leave(self) -> None:
        if self._hub:
            await self._hub.wait_for_launchers()

    async def _keep_trying(self, restarts: int, notice: WaitNotice) -> tuple[ControlConnection, Assignment]:
        while True:
            try:
                with sockets.closed_on_error(await self._connect()) as control:
                    return control, await self._ask_to_join(control, restarts, notice)
            except (OSError, EOFError) as error:
                reason = str(error) if isinstance(error, OSError) else ""
                notice.update(f"{self._host_0} ({reason or 'no `shoal run` answers there, or one of another version'})")
            await asyncio.sleep(_RETRY_S)

    async def _ask_to_join(self, control: ControlConnection, restarts: int, notice: WaitNotice) -> Assignment:
        """Raises OSError if another try may succeed."""
        spec, index = self._spec, 0 if self._hub else self._spec.host_index
        control.send(Join(socket.gethostname(), index, spec.ranks, restarts, terms(spec), spec.role, launcher=LAUNCHER))
        while isinstance(answer := await control.receive(Waiting | Rejected | Assignment | Admitted), Waiting):
            notice.update(answer.text)
        if isinstance(answer, Rejected):
            self._obstacle = answer.text
            raise OSError(answer.text) if answer.retry else Error(answer.text)
        answer, self.others = (answer.place, answer.others) if isinstance(answer, Admitted) else (answer, [])
        if not is_loopback(control.peer_address):  # the ranks use the route that has just worked
            answer = msgspec.structs.replace(answer, address=control.peer_address, own_address=control.own_address)
        return answer

    async def _connect(self) -> ControlConnection:
        spec = self._spec
        if spec.min_ranks and not spec.one_host and not self._hub and await self._may_open_hub():
            with contextlib.suppress(OSError, EOFError):  # it may stand in for a lost host 0, whose hub has moved
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    return await dial(spec.address, spec)
        if not self._hub and await self._may_open_hub():
            self._hub = await self._open_hub()
        return await (self._hub.connect_locally() if self._hub else dial(spec.address, spec))

    async def _may_open_hub(self) -> bool:
        spec = self._spec
        if spec.one_host or spec.host_index is not None:
            return spec.one_host or spec.host_index == 0
        return spec.may_be_host_0 and await names_this_host(spec.address)

    async def _open_hub(self) -> Hub | None:
        spec = self._spec
        name = addresses.plain(spec.address)
        chosen = spec.one_host or spec.host_index == 0
        address = name if is_loopback(name) or await _resolves_at_once(name) else addresses.LOOPBACK_V4
        try:
            listeners = self._listen(address if spec.one_host and is_loopback(address) else None)
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
            if taken and not chosen:
                return None  # another launcher on this host was first
            if taken and time.monotonic() < self._port_deadline:
                raise OSError("its port is in use") from None  # for another try
            reason = "is in use" if taken else f"cannot be used: {error.strerror}"
            cure = "Leave the port out, and shoal finds one" if spec.one_host else "Choose another"
            raise Error(f"port {spec.port} {reason}. {cure}.") from None
        hub = Hub(spec, address, listeners[0].getsockname()[1], self._say)
        for listener in listeners:
            await hub.serve(listener)
        return hub

    def _listen(self, address: str | None) -> list[socket.socket]:
        try:
            return network.listen(address, self._spec.port)
        except OSError:
            if not self._spec.port_may_change:
                raise
            return network.listen(address, 0)

    def _gave_up(self, awaited: str) -> str:
        text = f"waited {self._spec.join_timeout_s:g} s for {awaited}.\n"
        if self._spec.min_ranks and self._obstacle and self._obstacle in awaited:
            return text + "Start this host again once the job has room for it, or raise --join-timeout."
        if awaited.startswith(self._host_0):
            text += (
                "Start host 0 with --node-rank 0 or --rdzv-conf is_host=1, set --master-addr to an address of it "
                "that this host can reach, and check that no firewall closes the port. `shoal doctor` tests the link."
            )
            moved = "\nTo join a job that has lost host 0, give the address that its launchers have printed since."
            return text + moved * bool(self._spec.min_ranks)
        return text + "Start `shoal run` on each host with the same address and port, or raise --join-timeout."


async def _resolves_at_once(name: str) -> bool:
    try:
        return bool(await asyncio.wait_for(dialing.resolve(name), 1))
    except OSError:
        return False


async def dial(address: str, spec: Spec) -> ControlConnection:
    """To the hub there."""
    timeout_s = min(_CONNECT_TIMEOUT_S, spec.join_timeout_s / 2)
    connection = await network.connect(await dialing.resolve(address), spec.port, timeout_s)
    with sockets.closed_on_error(await ControlConnection.over(connection)) as control:
        await control.introduce()
        return control


async def names_this_host(address: str) -> bool:
    name, own = addresses.plain(address), socket.gethostname()
    return name in (own, own.partition(".")[0]) or any(map(addresses.is_own, await dialing.resolve(name)))
