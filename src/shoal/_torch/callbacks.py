"""Whether torch itself has something under way that may yet run the user's code."""

import json

import torch
from torch._C import _distributed_c10d as native


def describe_pending(watched: bool) -> list[str]:
    """For the words "... could yet make the missing call". The ops of watched groups speak for themselves."""
    found = []
    rpc = getattr(torch._C, "_distributed_rpc", None)
    if rpc and rpc._is_current_rpc_agent_set():
        found.append("an RPC agent")
    if watched:
        return found
    entries = json.loads(native._dump_fr_trace_json()).get("entries", [])  # type: ignore[attr-defined]
    found += [f"a callback of {entry['profiling_name']}" for entry in entries if not entry["retired"]]
    return found
