"""Under --min-ranks a job outlives its hub. The launchers then find each other again, so that new hosts can join.

All try the same places in the same order: the job's address, where a new host 0 may appear, and then the hosts by
their numbers. One that finds no hub ahead of itself opens its own, and gives that up once one ahead answers. So those
that can reach each other end at one hub.
"""

import asyncio
import socket
from collections.abc import Callable

from shoal._errors import Error
from shoal._launch import network
from shoal._launch.control import ControlConnection
from shoal._launch.hub import Hub
from shoal._launch.hub_client import dial, names_this_host
from shoal._launch.hub_state import terms
from shoal._launch.job_status import JobStatus
from shoal._launch.messages import LAUNCHER, Admitted, Join, Rejected
from shoal._launch.spec import Spec
from shoal._net import addresses, sockets

_TRY_S = 5.0
_RETRY_S = 0.25
_TRIES_BEFORE_OPENING = 4  # if a host ahead may be opening one

Found = tuple[ControlConnection, Admitted]


class HubSearch:
    def __init__(self, spec: Spec, job: JobStatus, say: Callable[[str], None]) -> None:
        self._spec = spec
        self._job = job
        self._say = say
        self._said: set[str] = set()
        self._hub: Hub | None = None
        self._moving: asyncio.Task[Found] | None = None

    async def find(self) -> Found:
        """Returns once a hub has taken this launcher back."""
        if moving := self._moving:
            self._moving = None
            return await moving
        tries, own_address = 0, self._job.own.place.own_address
        while not (found := await self._try_ahead()):
            tries += 1
            is_due = tries > _TRIES_BEFORE_OPENING or not self._job.addresses_ahead
            # If the port is taken, that may be by another launcher on this host.
            if is_due and (found := await self._open(own_address) or await self._try(own_address)):
                break
            await asyncio.sleep(_RETRY_S)
        return found

    def stop_looking(self) -> None:
        if self._moving:
            self._moving.cancel()

    async def close(self) -> None:
        if self._hub:
            await self._hub.wait_for_launchers()
            self._hub.close()

    async def _open(self, address: str) -> Found | None:
        try:
            listeners = network.listen(None, self._spec.port)
        except OSError:
            return None
        self._hub = Hub(self._spec, address, self._spec.port, self._say)
        found = await self._ask(await self._hub.connect_locally())
        for listener in listeners:
            await self._hub.serve(listener)
        self._moving = asyncio.create_task(self._move())
        self._say(f"a new host can join the job at {addresses.endpoint(address, self._spec.port)}")
        return found

    async def _move(self) -> Found:
        while not (found := await self._try_ahead()):
            await asyncio.sleep(_RETRY_S)
        assert self._hub is not None
        self._hub.close()
        self._hub = None
        return found

    async def _try_ahead(self) -> Found | None:
        for address in dict.fromkeys([self._spec.address, *self._job.addresses_ahead]):
            if found := await self._try(address):
                return found
        return None

    async def _try(self, address: str) -> Found | None:
        try:
            async with asyncio.timeout(_TRY_S):
                if self._hub and await names_this_host(address):
                    return None
                with sockets.closed_on_error(await dial(address, self._spec)) as control:
                    return await self._ask(control)
        except Error as error:
            if str(error) not in self._said:
                self._said.add(str(error))
                self._say(f"the launcher at {address} cannot join this job: {error}")
        except (OSError, EOFError):
            pass
        return None

    async def _ask(self, control: ControlConnection) -> Found:
        spec, own, name = self._spec, self._job.own, socket.gethostname()
        control.send(Join(name, own.place.host_index, spec.ranks, 0, terms(spec), spec.role, own, LAUNCHER))
        if isinstance(answer := await control.receive(Rejected | Admitted), Rejected):
            raise OSError(answer.text) if answer.retry else Error(answer.text)
        return control, answer
