"""The launcher's side of spare_main.py."""

import json
import select
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

_SPARE_MAIN = str(Path(__file__).with_name("spare_main.py"))
_ANSWER_S = 10.0


class Spare:
    """A process that has imported torch, so that a replacement need not."""

    def __init__(self, python: str, command: list[str], variables: dict[str, str]) -> None:
        self._variables = variables
        self._is_ready = False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_S)
        with theirs:
            process = subprocess.Popen(
                [python, "-u", _SPARE_MAIN, str(theirs.fileno()), *command],
                env=variables,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # whatever is wrong here, the ranks say too
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        process.returncode = 0  # the launcher reaps its children itself, and Popen must not

    def fork(self, variables: dict[str, str], fds: Sequence[int]) -> int | None:
        """The new rank's pid, or None if the spare is not ready or has gone."""
        own = {name: value for name, value in variables.items() if self._variables.get(name) != value}
        try:
            if not self._is_ready:
                poll = select.poll()
                poll.register(self._socket, select.POLLIN)
                if not poll.poll(0) or not self._socket.recv(16):
                    return None
                self._is_ready = True
            socket.send_fds(self._socket, [json.dumps(own).encode()], fds)
            return int(self._socket.recv(16))
        except (OSError, ValueError):
            self.close()
            return None

    def close(self) -> None:
        """The spare ends when it sees this, or with what the ranks left running."""
        self._socket.close()
        self._is_ready = True  # so that the next request fails
