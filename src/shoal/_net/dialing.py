"""Finding a host and connecting to it, with asyncio."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterable

from shoal._net import names, sockets
from shoal._net.handshake import WrongSecret
from shoal._net.sockets import C


async def resolve(host: str) -> list[str]:
    """The host's numeric addresses. Raises OSError if it has none. The caller sets the time limit."""
    loop = asyncio.get_running_loop()
    answers: asyncio.Queue[names.Answer] = asyncio.Queue()

    def deliver(answer: names.Answer) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(answers.put_nowait, answer)

    names.look_up(host, deliver)
    if isinstance(answer := await answers.get(), OSError):
        raise answer
    return answer


async def connect(sock: socket.socket, address: str, port: int, timeout_s: float) -> None:
    """Connects a TCP socket that does not block."""
    try:
        async with asyncio.timeout(timeout_s):
            await asyncio.get_running_loop().sock_connect(sock, (address, port))
    except TimeoutError:
        raise TimeoutError("no answer") from None
    sockets.refuse_self(sock)


async def first_to_connect(tries: Iterable[Awaitable[C]], sum_up: Callable[[list[OSError]], OSError]) -> C:
    """Makes the tries at once, as any address may be a dead end, and closes all but the first that succeeds.

    If all fail, it raises what `sum_up` makes of their errors. A wrong secret is final.
    """
    tasks = [asyncio.ensure_future(one) for one in tries]
    winner, errors = None, []
    try:
        for finished in asyncio.as_completed(tasks):
            try:
                winner = await finished
                return winner
            except WrongSecret:
                raise
            except OSError as error:
                errors.append(error)
        raise sum_up(errors)
    finally:
        for task in tasks:
            connected = not (task.cancel() or task.cancelled() or task.exception())
            if connected and task.result() is not winner:
                task.result().close()
