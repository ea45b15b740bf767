"""Collectives through torch.distributed, beside gloo and Open MPI."""

from collections.abc import Iterator

from shoal._bench import Options, Row, calls, mpi, size_name
from shoal._bench.ranks import run_ranks

KIB, MIB = 1 << 10, 1 << 20
_QUICK_BYTES = MIB  # a quick run leaves out larger cases

# For each name, number of ranks and transport: the kinds of call, and their sizes in bytes.
_SETTINGS = {
    ("2 ranks", 2, "auto"): {
        "all_reduce": [4, 64 * KIB, MIB, 16 * MIB, 128 * MIB],
        "barrier": [0],
        "ping-pong": [4],
        "broadcast": [MIB],
        "all_gather": [MIB],
        "reduce_scatter": [MIB],
        "all_to_all": [MIB],
    },
    ("6 ranks", 6, "auto"): {"all_reduce": [4, MIB, 16 * MIB], "barrier": [0]},
    ("2 ranks over TCP", 2, "tcp"): {"all_reduce": [4, 64 * KIB, MIB, 128 * MIB]},
}


def run(options: Options) -> Iterator[Row]:
    for (setting, size, transport), known in _SETTINGS.items():
        cases = {}
        for kind, sizes in known.items():
            for nbytes in sizes:
                name = f"{setting}, {kind} {size_name(nbytes) if nbytes else ''}".strip()
                if options.only in name and not (options.quick and nbytes > _QUICK_BYTES):
                    cases[name] = kind, nbytes
        if not cases:
            continue
        asked = list(cases.values())
        env = {"SHOAL_TRANSPORT": transport}
        if (size, transport) == (2, "auto") and mpi.is_installed():
            times = mpi.time_beside_gloo(asked, options, env)
        else:
            times = run_ranks(size, calls.time_beside_gloo, asked, options, env=env)[0]
        for name, seconds in zip(cases, times, strict=True):
            yield Row(name, seconds["shoal"], {peer: seconds[peer] for peer in ("gloo", "Open MPI") if peer in seconds})

    nbytes = _QUICK_BYTES if options.quick else 16 * MIB
    if options.only in (name := f"2 ranks, bfloat16 all_reduce {size_name(nbytes)}"):
        seconds = run_ranks(2, calls.time_bfloat16, nbytes, options)[0]
        yield Row(name, seconds["shoal"], {"float32": seconds["float32"]})

    nbytes, groups = (_QUICK_BYTES, 4) if options.quick else (32 * MIB, 32)
    if options.only in (name := "8 ranks, memory"):
        grown = run_ranks(8, calls.buffer_mib, nbytes, groups)[0]
        note = f"{grown:.0f} MiB of buffers a rank, with {size_name(nbytes)} tensors and {groups} groups"
        yield Row(name, 0, {}, note=note)
