"""The Python side of csrc/store/wire.h, which says what these mean."""

import struct

MAGIC = b"shoalkv\x02"
GREETING = struct.Struct("<8s16s32sB32s")
HELLO_FIELDS = struct.Struct("<16s16s?")  # between the nonce and the proof
REQUEST = struct.Struct("<IIQqq")

ADMITS_SECRET, ADMITS_OWN_USER, ADMITS_ANYONE = range(3)

SET, GET, ADD, COMPARE_SET, APPEND, DELETE, CHECK, WAIT, WAIT_COUNT, WAIT_ITEM = range(10)
COUNT, LIST, PUSH, POP, LENGTH, WATCH, EVENTS, HOLD, LEAVE = range(10, 19)
WRITES = frozenset({SET, ADD, COMPARE_SET, APPEND, DELETE, PUSH, POP})

OK, MISSING, NOT_A_NUMBER, TOO_LARGE, WATCH_LOST = range(5)


def unix_address(instance: bytes) -> str:
    """Abstract, so it leaves no file behind and is reached from one network namespace only."""
    return f"\0shoal-store-{instance.hex()}"
