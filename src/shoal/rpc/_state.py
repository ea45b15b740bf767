"""This process's agent, between `init_rpc` and `shutdown`."""

from typing import TYPE_CHECKING

from shoal._errors import Error
from shoal._lifecycle import forks

if TYPE_CHECKING:
    from shoal.rpc._agent import Agent

agent: "Agent | None" = None


def require_agent() -> "Agent":
    found = agent
    if found is None:
        raise Error("RPC has not been initialized. Call init_rpc first, and shutdown last.")
    return found


@forks.in_child
def _forget_in_child() -> None:
    global agent
    agent = None
