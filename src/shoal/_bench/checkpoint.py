"""Checkpoints beside torch.distributed.checkpoint (DCP), on two ranks.

Both run on a gloo group and fsync what they write, to a new folder under TMPDIR each time. They take turns,
so that a disk's changes of pace hit both. Loads read from the page cache. A time is that of the slower rank.
"""

import importlib.util
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from shoal import checkpoint
from shoal._bench import Options, Row
from shoal._bench.ranks import largest, peak_growth_mib, run_ranks

_RANKS = 2
_MIB = 1 << 20

State = dict[str, DTensor]
# Does its work in that folder. It may return a future, which is waited for untimed.
Contender = Callable[[Path], Any]


def run(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as folder:
        yield from run_ranks(_RANKS, _measure, Path(folder), options, backend="gloo")[0]


def _measure(folder: Path, options: Options) -> list[Row]:
    return list(_Suite(folder, options).rows())


class _Suite:
    def __init__(self, folder: Path, options: Options) -> None:
        self._folder = folder
        self._options = options
        self._repeats = 1 if options.quick else 5
        self._mesh = init_device_mesh("cpu", (_RANKS,))

    def rows(self) -> Iterator[Row]:
        mib, count = (3, 20) if self._options.quick else (384, 2000)
        yield from self._large(f"{mib} MiB in 48 tensors", mib * _MIB // 48 // 4)
        yield from self._small(count)
        yield from self._linear(count)
        if importlib.util.find_spec("safetensors"):
            yield from self._hugging_face()
        elif self._wanted("Hugging Face"):
            yield Row("Hugging Face", 0, {}, "not measured: the peers need shoal[bench]")

    def _large(self, name: str, elements: int) -> Iterator[Row]:
        saving, loading, stalling = (f"{verb} {name}" for verb in ("save", "load", "async_save stall,"))
        if not any(map(self._wanted, (saving, loading, stalling))):
            return
        state = self._state(48, elements)
        # Measured first, before DCP leaves freed memory behind in which a peak could hide.
        path = self._folder / "memory"
        save_peak = _peak(lambda: checkpoint.save(state, checkpoint_id=path))
        load_peak = _peak(lambda: checkpoint.load(state, checkpoint_id=path))
        async_peak = self._wanted(stalling) and _peak(lambda: checkpoint.async_save(state, checkpoint_id=path).result())
        if self._wanted(saving):
            ours, peers = self._race(_savers(state, "save") | {"write+fsync": lambda to: _plain_write(state, to)})
            yield Row(saving, ours, peers, save_peak)
        if self._wanted(loading):
            yield Row(loading, *self._race_loads(state), load_peak)
        if self._wanted(stalling):
            note = f"{async_peak}, with a snapshot of {48 * elements * 4 / _RANKS / _MIB:.0f} MiB"
            yield Row(stalling, *self._race(_savers(state, "async_save")), note)

    def _small(self, count: int) -> Iterator[Row]:
        if self._wanted(name := f"save {count:,} small tensors"):
            yield Row(name, *self._race(_savers(self._state(count, 256), "save")))
        if self._wanted(name := f"load {count:,} small tensors"):
            yield Row(name, *self._race_loads(self._state(count, 256)))

    def _linear(self, count: int) -> Iterator[Row]:
        """Ten times the tensors in one call, against ten calls: a ratio of 1 is linear."""
        for verb in ("save", "load"):
            if self._wanted(name := f"{verb} {10 * count:,} small tensors, for linearity"):
                many = self._state(10 * count, 256)
                keys = list(many)
                tenths = [{key: many[key] for key in keys[at::10]} for at in range(10)]
                contenders = {
                    "shoal": self._in_calls(verb, [many]),
                    f"10 calls of {count:,}": self._in_calls(verb, tenths),
                }
                yield Row(name, *self._race(contenders, repeats=min(3, self._repeats)))

    def _hugging_face(self) -> Iterator[Row]:
        from shoal._bench import hugging_face

        def load(case: str, dtype: torch.dtype) -> Row:
            job = hugging_face.Load(hugging_face.model_like_smollm2(quick), dtype, self._mesh, self._folder / "hub")
            peak = _peak(lambda: job.with_shoal(None))
            job.check_and_clear()
            return Row(case, *self._race({"shoal": job.with_shoal, "DCP": job.with_dcp}, job.check_and_clear), peak)

        def export(case: str, state: Any) -> Row:
            job, out = hugging_face.Export(state, self._folder / "trained"), self._folder / "exported"
            peak = peak_growth_mib(lambda: job.with_shoal(out))
            job.check(out)
            contenders: dict[str, Contender] = {"shoal": job.with_shoal, "load+save_file": job.in_memory}
            times = self._race(contenders, repeats=min(3, self._repeats))
            return Row(case, *times, f"shoal's memory peaks {peak:.0f} MiB above where it was")

        quick = self._options.quick
        size, mib = ("a tiny model", 3) if quick else ("135M weights", 1024)
        for name in ("bfloat16", "float32"):
            if self._wanted(case := f"Hugging Face load, {size} into {name}"):
                yield load(case, getattr(torch, name))
        if self._wanted(case := f"Hugging Face export, {size}"):
            yield export(case, hugging_face.sharded(hugging_face.model_like_smollm2(quick), torch.float32, self._mesh))
        if self._wanted(case := f"Hugging Face export, one tensor of {mib} MiB"):
            yield export(case, self._state(1, mib * _MIB // 4))

    def _in_calls(self, verb: str, states: list[State]) -> Contender:
        if verb == "save":
            return lambda to: [checkpoint.save(s, checkpoint_id=to / str(n)) for n, s in enumerate(states)]  # type: ignore[func-returns-value]
        home = self._folder / f"in-{len(states)}-calls"
        self._in_calls("save", states)(home)
        return lambda _: [checkpoint.load(s, checkpoint_id=home / str(n)) for n, s in enumerate(states)]

    def _race_loads(self, state: State) -> tuple[float, dict[str, float]]:
        homes = {name: self._folder / f"{name}-{len(state)}" for name in ("shoal", "DCP")}
        for name, save in _savers(state, "save").items():
            save(homes[name])
        target = {key: torch.zeros_like(tensor) for key, tensor in state.items()}

        def check_and_clear() -> None:
            for key, tensor in target.items():
                local = tensor.to_local()  # type: ignore[attr-defined]
                if not torch.equal(local, state[key].to_local()):
                    raise AssertionError(f"{key} was loaded wrongly")
                local.zero_()

        loaders: dict[str, Contender] = {
            "shoal": lambda _: checkpoint.load(target, checkpoint_id=homes["shoal"]),
            "DCP": lambda _: dcp.load(target, checkpoint_id=homes["DCP"]),
        }
        return self._race(loaders, after_each=check_and_clear)

    def _race(
        self, contenders: dict[str, Contender], after_each: Callable[[], None] = lambda: None, repeats: int = 0
    ) -> tuple[float, dict[str, float]]:
        """shoal's median, and each peer's. The first round warms up, and is not counted."""
        times: dict[str, list[float]] = {name: [] for name in contenders}
        scratch = self._folder / "scratch"
        for _ in range(1 + (repeats or self._repeats)):
            for name, contender in contenders.items():
                dist.barrier()
                start = time.perf_counter()
                result = contender(scratch)
                seconds = time.perf_counter() - start
                if isinstance(result, Future):
                    result.result()
                times[name].append(largest(seconds))
                after_each()
                if dist.get_rank() == 0 and scratch.exists():
                    shutil.rmtree(scratch)
                    os.sync()  # or the next contender would pay for this deletion
        medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
        return medians.pop("shoal"), medians

    def _state(self, count: int, elements: int) -> State:
        torch.manual_seed(dist.get_rank())
        shape = elements // 64 // _RANKS, 64
        return {
            f"layers.{n}.weight": DTensor.from_local(torch.rand(shape), self._mesh, [Shard(0)]) for n in range(count)
        }

    def _wanted(self, case: str) -> bool:
        return self._options.only in case


def _savers(state: State, function: str) -> dict[str, Contender]:
    return {
        "shoal": lambda to: getattr(checkpoint, function)(state, checkpoint_id=to),
        "DCP": lambda to: getattr(dcp, function)(state, checkpoint_id=to),
    }


def _plain_write(state: State, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with open(folder / str(dist.get_rank()), "wb") as file:
        for tensor in state.values():
            file.write(tensor.to_local().numpy().data)
        file.flush()
        os.fsync(file.fileno())


def _peak(work: Callable[[], object]) -> str:
    return f"shoal's memory peaks {peak_growth_mib(work):.0f} MiB a rank above the state"
