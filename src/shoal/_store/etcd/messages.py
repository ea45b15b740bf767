"""The parts of etcd's messages. In its JSON, bytes are base64, and what is zero or empty is left out."""

from base64 import b64decode, b64encode
from typing import NamedTuple

from shoal._store.etcd.cluster import Json


class Entry(NamedTuple):
    key: bytes
    value: bytes
    revision: int
    lease: int


def encode(data: bytes) -> str:
    return b64encode(data).decode()


def entry(message: Json) -> Entry:
    key, value = b64decode(message["key"]), b64decode(message.get("value", ""))
    return Entry(key, value, int(message.get("mod_revision", 0)), int(message.get("lease", 0)))


def entries(reply: Json) -> list[Entry]:
    return [entry(message) for message in reply.get("kvs", ())]


def revision(reply: Json) -> int:
    return int(reply["header"]["revision"])


def span(start: bytes, end: bytes | None = None, **options: object) -> Json:
    return {"key": encode(start), **({"range_end": encode(end)} if end else {}), **options}


def read(start: bytes, end: bytes | None = None, **options: object) -> Json:
    return {"request_range": span(start, end, **options)}


def put(key: bytes, value: bytes, lease: int = 0) -> Json:
    return {"request_put": {"key": encode(key), "value": encode(value), "lease": str(lease)}}


def delete(key: bytes) -> Json:
    return {"request_delete_range": span(key)}


def unchanged(key: bytes, seen: Entry | None) -> Json:
    return {
        "key": encode(key),
        "target": "MOD",
        "result": "EQUAL",
        "mod_revision": str(seen.revision if seen else 0),
    }


def is_less(key: bytes, value: bytes) -> Json:
    return {"key": encode(key), "target": "VALUE", "result": "LESS", "value": encode(value)}
