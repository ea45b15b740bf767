"""Starts an agent: in a static group, whose size is fixed, or in a dynamic one."""

import itertools
from datetime import timedelta
from typing import cast

import msgspec
import torch.distributed as dist

from shoal._errors import Error
from shoal._mesh import shortage
from shoal._mesh.join.dropout import announcing_shortage
from shoal._mesh.join.fixed_size import join
from shoal._mesh.node import Node
from shoal._torch import rpc as torch_rpc
from shoal.rpc import _config
from shoal.rpc._dynamic_group import JoinLog, JoinProtocol
from shoal.rpc._tensorpipe_agent import TensorPipeAgent
from shoal.rpc._workers import Worker
from shoal.rpc.options import TensorPipeRpcBackendOptions

_MIN_JOIN_S = 300.0  # a short `rpc_timeout` is meant for calls, not for processes that start slowly
_attempts = itertools.count()
# The latest store. It outlives its agent, as a peer that starts again at once may reach it before this does.
_store: dist.Store | None = None


def start(name: str, rank: int, world_size: int | None, options: TensorPipeRpcBackendOptions) -> None:
    global _store
    if world_size:
        _store, rank, world_size = next(dist.rendezvous(options.init_method, rank, world_size))
    else:
        _store, rank = torch_rpc.open_ended_store(options.init_method, rank)
    store = dist.PrefixStore(f"shoal/rpc/{next(_attempts)}", _store)
    mode = b"fixed" if world_size else b"open"
    if store.compare_set("mode", "", mode.decode()) != mode:
        raise Error(
            "RPC group mixes statically and dynamically initialized members which is not supported. Give "
            "every worker the same world_size, or give it to none."
        )
    config = _config.own_config(name, rank, options)
    timeout = min(max(options.rpc_timeout, _MIN_JOIN_S), timedelta(days=365).total_seconds())
    with announcing_shortage(store, "RPC", rank):
        _start_agent(store, config, world_size, timeout, options)


def _start_agent(
    store: dist.Store,
    config: _config.WorkerConfig,
    world_size: int | None,
    timeout: float,
    options: TensorPipeRpcBackendOptions,
) -> None:
    node, agent, rank = Node.acquire(), None, config.rank
    try:
        if world_size:
            roster = join(node, store, "RPC", rank, world_size, timeout, payload=config)
            roster.close()
            configs = msgspec.convert(roster.payloads, list[_config.WorkerConfig])
            _config.check_world(configs)
            agent = TensorPipeAgent(node, Worker(rank, config, node.me, config), options, store, static=True)
            for other, peer in zip(configs, roster.peers, strict=True):
                if other.rank != rank:
                    agent.directory.list_publicly(agent.add(other.rank, other, peer))
            agent.start()
        else:
            _config.check_device_maps(config, config)
            log = JoinLog(node, cast(dist.Store, _store))
            earlier = log.append(config)
            agent = TensorPipeAgent(node, Worker(len(earlier), config, node.me, config), options, store, static=False)
            JoinProtocol(agent, log).join(earlier, timeout)
    except BaseException as error:
        if agent:
            agent.stop(shortage.describe(error) or "failed to join")
        else:
            node.release()
        raise
