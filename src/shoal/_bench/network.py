"""A large all_reduce over four hosts whose links carry 1 Gbit/s. The hosts are namespaces, so this needs root."""

import secrets
from collections.abc import Iterator

from shoal._bench import Cell, Options, Row, contest, size_name
from shoal._bench.hosts import Network, NoNamespaces
from shoal._bench.ranks import run_ranks

_HOSTS = 4
_BUDGET_S = 15
_BITS_PER_SECOND = 10**9
_PAYLOAD_SHARE = 1448 / 1514  # of an Ethernet frame, after the headers of IP and of TCP with timestamps


def run(options: Options) -> Iterator[Row]:
    nbytes = (2 if options.quick else 64) << 20
    name = f"{_HOSTS} hosts at 1 Gbit/s, all_reduce {size_name(nbytes)}"
    if options.only not in name:
        return
    try:
        with Network(_HOSTS) as network:
            network.shape(_BITS_PER_SECOND)
            env = {"GLOO_SOCKET_IFNAME": "eth0", "SHOAL_SECRET": secrets.token_hex()}
            cells = [Cell("all_reduce", nbytes, _HOSTS)]
            budget_s = 0 if options.quick else _BUDGET_S
            (seconds,) = run_ranks(_HOSTS, contest.time_cells, cells, budget_s, env=env, namespaces=network.names)[0]
    except NoNamespaces as error:
        yield Row(name, 0, {}, note=f"not measured: {error}")
        return
    least_sent = 2 * (_HOSTS - 1) / _HOSTS * nbytes  # by each host, under any algorithm
    limit_s = least_sent * 8 / (_BITS_PER_SECOND * _PAYLOAD_SHARE)
    yield Row(name, seconds["shoal"], {"gloo": seconds["gloo"], "the link's limit": limit_s})
