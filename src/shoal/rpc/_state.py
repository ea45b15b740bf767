"""This process's agent, between `init_rpc` and `shutdown`."""

import os
from typing import TYPE_CHECKING

from shoal._errors import Error

if TYPE_CHECKING:
    from shoal.rpc._agent import Agent

agent: "Agent | None" = None


def require_agent() -> "Agent":
    found = agent
    if found is None:
        raise Error("RPC has not been initialized. Call init_rpc first, and shutdown last.")
    return found


def _forget_in_child() -> None:
    global agent
    agent = None


os.register_at_fork(after_in_child=_forget_in_child)
