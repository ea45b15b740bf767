"""Adds shoal:// and etcd:// to torch's init methods. It runs within `import torch`, so it imports little."""

import contextlib
from collections.abc import Iterator
from typing import Any


def register() -> None:
    """A scheme that somebody else has registered stays theirs."""
    import torch.distributed as dist

    for scheme in ("shoal", "etcd"):
        with contextlib.suppress(RuntimeError):
            dist.register_rendezvous_handler(scheme, _handler)


def _handler(url: str, **options: Any) -> Iterator[tuple[Any, int, int]]:
    from shoal._store.rendezvous import rendezvous

    yield rendezvous(url, options.get("timeout"))
    raise RuntimeError("An init method meets once. Call it again for a new store.")
