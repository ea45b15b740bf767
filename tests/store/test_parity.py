"""Every public name of torch's TCPStore, used on both classes."""

from datetime import timedelta

import pytest
import torch.distributed as dist

import shoal
from tests.support.programs import ROOT

LONG = timedelta(seconds=30)

# Each is given a store that holds the key "a" and the queue "q". Arguments that torch names are passed by name.
USES = {
    "add": lambda s: (s.add("a", 2), s.add("b", -1)),
    "append": lambda s: (s.append("a", "2"), s.get("a")),
    "barrier": lambda s: (s.barrier(key="b", world_size=1, timeout=LONG), s.barrier("c", 1, None)),
    "check": lambda s: (s.check(["a"]), s.check(("a", "b"))),
    "clone": lambda s: (s.clone().get("a"), s.clone().timeout),
    "compare_set": lambda s: (s.compare_set("a", "0", "2"), s.compare_set("a", "1", "3")),
    "delete_key": lambda s: (s.delete_key("a"), s.delete_key("a")),
    "get": lambda s: s.get("a"),
    "has_extended_api": lambda s: s.has_extended_api(),
    "host": lambda s: (s.host, s.clone().host),
    "libuvBackend": lambda s: (s.libuvBackend, s.clone().libuvBackend),
    "list_keys": lambda s: "a" in s.list_keys(),
    "multi_get": lambda s: s.multi_get(["a", "a"]),
    "multi_set": lambda s: (s.multi_set(["a", "b"], ["2", b"3"]), s.multi_get(["a", "b"])),
    "num_keys": lambda s: (s.delete_key("a"), before := s.num_keys(), s.set("b", ""), s.num_keys() - before)[-1],
    "port": lambda s: type(s)(s.host, s.port, timeout=LONG).get("a"),
    "queue_len": lambda s: (s.queue_len("q"), s.queue_len("b")),
    "queue_pop": lambda s: s.queue_pop(key="q", block=False),
    "queue_push": lambda s: (s.queue_push("q", "2"), s.queue_len("q")),
    "set": lambda s: (s.set("a", b"\xff"), s.get("a")),
    "set_timeout": lambda s: (s.set_timeout(2 * LONG), s.timeout),
    "timeout": lambda s: s.timeout,
    "wait": lambda s: (s.wait(["a"]), s.wait(["a"], LONG)),
}
NOT_FORWARDED = {"list_keys", "queue_len", "queue_pop", "queue_push"}  # by torch's C++, to a store written in Python


def public(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def outcome(cls, name, prefix=""):
    store = cls("127.0.0.1", 0, is_master=True, timeout=LONG)
    store.set(f"{prefix}/a".lstrip("/"), "1")
    store.queue_push(f"{prefix}/q".lstrip("/"), "1")
    try:
        return USES[name](dist.PrefixStore(prefix, store) if prefix else store)
    finally:
        if cls is shoal.TCPStore:
            store.close()


@pytest.mark.parametrize("name", sorted(public(dist.TCPStore)))
def test_each_public_name_does_what_it_does_on_torchs_class(name):
    assert outcome(shoal.TCPStore, name) == outcome(dist.TCPStore, name)


@pytest.mark.parametrize("name", sorted(public(dist.TCPStore) & public(dist.PrefixStore) - NOT_FORWARDED))
def test_and_so_it_does_behind_a_prefix_store(name):
    assert outcome(shoal.TCPStore, name, "p") == outcome(dist.TCPStore, name, "p")


@pytest.mark.parametrize("name", sorted(NOT_FORWARDED))
def test_a_call_that_a_prefix_store_cannot_forward_is_an_error_that_the_manual_lists(name):
    with pytest.raises(NotImplementedError, match="support is not implemented"):
        outcome(shoal.TCPStore, name, "p")
    assert f"`{name}`" in (ROOT / "docs/differences.md").read_text()
