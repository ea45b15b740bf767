"""Whatever a program leaves open, shoal prints no traceback while Python shuts down."""

import asyncio
import os
import select
import subprocess
import sys
import threading

from shoal._launch.writer import Writer

UNTIDY = """
import asyncio, os, sys, threading
import torch, torch.distributed as dist
import shoal
from shoal import autograd, nn, rpc

def serve_for_ever():
    started.release()
    rpc.rpc_sync("solo", return_never, timeout=0)

@rpc.functions.async_execution
def return_never():
    return torch.futures.Future()

async def sleep_for_ever():
    started.release()
    await asyncio.Event().wait()

folder, started = sys.argv[1], threading.Semaphore(0)
host = shoal.TCPStore("127.0.0.1", 0, is_master=True)
urls = f"shoal://127.0.0.1:{host.port}", f"file://{folder}/store", "memory://"
stores = [host, host.clone(), *map(shoal.open_store, urls)]
for store in stores:
    store.set("mine", "1", ephemeral=True)
    threading.Thread(target=store.get, args=["never"], daemon=True).start()

dist.init_process_group("shoal", store=dist.PrefixStore("group", host), rank=0, world_size=1)
options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rpc")
rpc.init_rpc("solo", rank=0, world_size=1, rpc_backend_options=options)
left = [*map(shoal.open_store, urls), *(store.watch() for store in stores), host.clone()]
left += [dist.all_reduce(torch.ones(2), async_op=True), dist.new_group()]
left += [rpc.rpc_async("solo", target).then(lambda done: done.wait()) for target in (serve_for_ever, sleep_for_ever)]
left += [rpc.RRef(1), rpc.remote("solo", return_never), nn.RemoteModule("solo/cpu", torch.nn.ReLU)]
for block in autograd.context(), shoal.cpu_group():
    left.append((block, block.__enter__()))
started.acquire(), started.acquire()

# Python empties the modules that are still referred to, newest first. So these objects outlive shoal's globals.
os.left, sys.kept = left, list(sys.modules.values())
del left, block
"""


def test_objects_that_outlive_shoals_modules_and_calls_that_never_end_are_dropped_in_silence(tmp_path):
    done = subprocess.run([sys.executable, "-c", UNTIDY, tmp_path], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_launchers_output_thread_outlives_its_loop_in_silence(monkeypatch):
    failures = []
    monkeypatch.setattr(threading, "excepthook", failures.append)
    (stuck, to_stuck), (last, to_last) = os.pipe(), os.pipe()

    async def leave_output_behind():
        writer = Writer(lambda *_: None)
        writer.write(to_stuck, bytes(1 << 20))
        writer.flushed()
        writer.write(to_last, b"alive")

    asyncio.run(leave_output_behind())
    os.close(stuck)
    assert select.select([last], [], [], 10)[0] and not failures
    for descriptor in to_stuck, last, to_last:
        os.close(descriptor)
