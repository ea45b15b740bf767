"""Checks that concurrent calls could have happened one at a time, each between its start and its end.

The search is Wing and Gong's, with a memory of the states that it has tried. It takes one key at a time,
which is enough: a history is linearizable exactly when that of each object is.
"""

import random
import time
from collections import defaultdict
from typing import NamedTuple

import torch.distributed as dist


class Call(NamedTuple):
    start: float
    end: float
    method: str
    key: str
    argument: object
    result: object


def step(state, call):
    """(result, next state) on one key, whose state is its value or None, and its queue."""
    value, queue = state
    match call.method:
        case "set":
            return None, (call.argument, queue)
        case "add":
            total = int(value or 0) + call.argument
            return total, (b"%d" % total, queue)
        case "append":
            return None, ((value or b"") + call.argument, queue)
        case "compare_set":
            expected, desired = call.argument
            if (value or b"") == expected:
                return desired, (desired, queue)
            return expected if value is None else value, state
        case "get":
            return value, state
        case "delete_key":
            return value is not None, (None, queue)
        case "check":
            return value is not None or bool(queue), state
        case "queue_push":
            return None, (value, (*queue, call.argument))
        case "queue_pop":
            return queue[0] if queue else None, (value, queue[1:])
        case "queue_len":
            return len(queue), state


def is_linearizable(histories):
    """`histories` has a list of calls, in order, for each thread."""
    by_key = defaultdict(lambda: [[] for _ in histories])
    for thread, history in enumerate(histories):
        for call in history:
            by_key[call.key][thread].append(call)
    return all(map(_has_order, by_key.values()))


def _has_order(threads):
    first = (tuple(0 for _ in threads), (None, ()))
    stack, seen = [first], {first}
    while stack:
        done, state = stack.pop()
        heads = {index: calls[done[index]] for index, calls in enumerate(threads) if done[index] < len(calls)}
        if not heads:
            return True
        first_end = min(call.end for call in heads.values())
        for index, call in heads.items():
            if call.start <= first_end:
                result, after = step(state, call)
                node = ((*done[:index], done[index] + 1, *done[index + 1 :]), after)
                if result == call.result and node not in seen:
                    seen.add(node)
                    stack.append(node)
    return False


def record(store, seed, count):
    """Makes `count` random calls on a counter, a register, a text and a queue, and returns them."""
    rng = random.Random(seed)
    history = []

    def call(method, key, argument=None):
        arguments = argument if isinstance(argument, tuple) else () if argument is None else (argument,)
        start = time.monotonic()
        try:
            result = getattr(store, method)([key] if method == "check" else key, *arguments)
        except dist.QueueEmptyError:
            result = None
        history.append(Call(start, time.monotonic(), method, key, argument, result))

    call("add", "counter", 0)  # so that no get blocks
    call("append", "text", b"")
    for index in range(count):
        unique = f"{seed}.{index} ".encode()
        digits = [b"", b"1", b"2", b"3"]
        choices = [
            [("add", "counter", rng.randint(1, 9))],
            [("add", "counter", 1), ("get", "counter")],
            [("append", "text", unique), ("get", "text")],
            [("set", "register", rng.choice(digits))],
            [("compare_set", "register", (rng.choice(digits), rng.choice(digits)))],
            [("delete_key", "register")],
            [("check", "register")],
            [("queue_push", "queue", unique), ("queue_pop", "queue", False)],
            [("queue_pop", "queue", False), ("queue_len", "queue")],
        ]
        for choice in rng.choice(choices):
            call(*choice)
    return history
