"""Collectives through torch.distributed, beside gloo and Open MPI."""

from collections.abc import Iterator
from typing import NamedTuple

from shoal._bench import Options, Row, calls, mpi, size_name
from shoal._bench.ranks import run_ranks

KIB, MIB = 1 << 10, 1 << 20
_QUICK_BYTES = MIB  # a quick run leaves out larger cases


class Case(NamedTuple):
    kind: str
    nbytes: int
    over_gloo: float
    over_mpi: float | None = None


_SETTINGS = {
    ("2 ranks", 2, "auto"): [
        Case("all_reduce", 4, 15),
        Case("all_reduce", 64 * KIB, 15, 1),
        Case("all_reduce", MIB, 8, 1.5),
        Case("all_reduce", 16 * MIB, 5, 1.5),
        Case("all_reduce", 128 * MIB, 4, 1.5),
        Case("barrier", 0, 10),
        Case("ping-pong", 4, 3),
        Case("broadcast", MIB, 3),
        Case("all_gather", MIB, 5),
        Case("reduce_scatter", MIB, 5),
        Case("all_to_all", MIB, 3),
    ],
    ("6 ranks", 6, "auto"): [
        Case("all_reduce", 4, 5),
        Case("all_reduce", MIB, 3),
        Case("all_reduce", 16 * MIB, 2),
        Case("barrier", 0, 3),
    ],
    ("2 ranks over TCP", 2, "tcp"): [
        Case("all_reduce", 4, 4),
        Case("all_reduce", 64 * KIB, 3),
        Case("all_reduce", MIB, 1.5),
        Case("all_reduce", 128 * MIB, 1.2),
    ],
}


def run(options: Options) -> Iterator[Row]:
    for (setting, size, transport), known in _SETTINGS.items():
        named = {
            f"{setting}, {case.kind} {size_name(case.nbytes) if case.nbytes else ''}".strip(): case for case in known
        }
        cases = {
            name: case
            for name, case in named.items()
            if options.only in name and not (options.quick and case.nbytes > _QUICK_BYTES)
        }
        if not cases:
            continue
        asked = [(case.kind, case.nbytes) for case in cases.values()]
        env = {"SHOAL_TRANSPORT": transport}
        if (size, transport) == (2, "auto") and mpi.is_installed():
            times = mpi.time_beside_gloo(asked, options, env)
        else:
            times = run_ranks(size, calls.time_beside_gloo, asked, options, env=env)[0]
        for (name, case), seconds in zip(cases.items(), times, strict=True):
            aims = {"gloo": case.over_gloo, "Open MPI": case.over_mpi}
            peers = {peer: seconds[peer] for peer in aims if peer in seconds}
            yield Row(name, seconds["shoal"], peers, {peer: aim for peer in peers if (aim := aims[peer])})

    nbytes = _QUICK_BYTES if options.quick else 16 * MIB
    if options.only in (name := f"2 ranks, bfloat16 all_reduce {size_name(nbytes)}"):
        seconds = run_ranks(2, calls.time_bfloat16, nbytes, options)[0]
        yield Row(name, seconds["shoal"], {"float32": seconds["float32"]}, {"float32": 0.7})

    nbytes, groups = (_QUICK_BYTES, 4) if options.quick else (32 * MIB, 32)
    if options.only in (name := "8 ranks, memory"):
        grown = run_ranks(8, calls.buffer_mib, nbytes, groups)[0]
        note = f"{grown:.0f} MiB of buffers a rank (target: 64), with {size_name(nbytes)} tensors and {groups} groups"
        yield Row(name, 0, {}, note=note)
