"""Whether torch itself has something under way that may yet run the user's code."""

import json

from torch._C import _distributed_c10d as native

from shoal._torch.drop_in import rpc_is_in_use


def describe_pending(watched: bool) -> list[str]:
    """For the words "... could yet make the missing call". The ops of watched groups speak for themselves."""
    found = ["an RPC agent"] if rpc_is_in_use() else []
    if watched:
        return found
    entries = json.loads(native._dump_fr_trace_json()).get("entries", [])  # type: ignore[attr-defined]
    found += [f"a callback of {entry['profiling_name']}" for entry in entries if not entry["retired"]]
    return found
