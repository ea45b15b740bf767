"""Reads of any size at one revision, in as many requests as etcd's limits need."""

from shoal._store.etcd import messages
from shoal._store.etcd.cluster import Cluster, Json, ReplyTooLarge
from shoal._store.etcd.messages import Entry

BATCH = 120  # etcd's default allows a transaction 128 operations, and a change's marker needs some
_PAGE = 10_000


def each(cluster: Cluster, reads: list[Json], timeout_s: float) -> tuple[list[Json], int]:
    """The reply to each read, and their revision."""
    replies: list[Json] = []
    revision, size = 0, BATCH
    while batch := reads[len(replies) : len(replies) + size]:
        for read in batch:
            read["request_range"]["revision"] = str(revision)
        try:
            reply = cluster.request("kv/txn", {"success": batch}, timeout_s)
        except ReplyTooLarge:
            if not (size := len(batch) // 2):
                raise
            continue
        revision = revision or messages.revision(reply)
        replies += [response["response_range"] for response in reply["responses"]]
    return replies, revision


def scan(
    cluster: Cluster, start: bytes, end: bytes, keys_only: bool, timeout_s: float, revision: int = 0
) -> tuple[list[Entry], int]:
    """All entries of a range, and their revision, which is the newest unless one is given."""
    entries: list[Entry] = []
    size = _PAGE
    while True:
        page = messages.span(start, end, keys_only=keys_only, limit=str(size), revision=str(revision))
        try:
            reply = cluster.request("kv/range", page, timeout_s)
        except ReplyTooLarge:
            if size == 1:
                raise
            size = max(size // 8, 1)
            continue
        revision = revision or messages.revision(reply)
        entries += messages.entries(reply)
        if not reply.get("more"):
            return entries, revision
        start = entries[-1].key + b"\0"
