"""The launcher's side of fork_server_main.py."""

import json
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from shoal._launch import guard
from shoal._net import sockets

_MAIN = str(Path(__file__).with_name("fork_server_main.py"))
_ANSWER_S = 10.0


class ForkServer:
    """A process that has imported torch, so that a replacement need not."""

    def __init__(self, python: str, command: list[str], variables: dict[str, str]) -> None:
        self._variables = variables
        self._is_ready = False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_S)
        with theirs:  # its output is dropped, as any import error also shows in the ranks
            words = [python, "-u", _MAIN, str(theirs.fileno()), *command]
            guard.spawn(words, variables, subprocess.DEVNULL, subprocess.DEVNULL, [theirs.fileno()])

    def fork(self, variables: dict[str, str], fds: Sequence[int], cpus: list[int] | None) -> int | None:
        """The new rank's pid, or None if the server is not ready or has gone."""
        own = {name: value for name, value in variables.items() if self._variables.get(name) != value}
        try:
            if not self._is_ready:
                if not sockets.is_readable(self._socket, 0) or not self._socket.recv(16):
                    return None
                self._is_ready = True
            socket.send_fds(self._socket, [json.dumps([own, cpus]).encode()], fds)
            return int(self._socket.recv(16))
        except (OSError, ValueError):  # also what a closed socket raises
            self.close()
            return None

    def close(self) -> None:
        """The server exits when it sees this, or is killed with the ranks' leftover processes."""
        self._socket.close()
