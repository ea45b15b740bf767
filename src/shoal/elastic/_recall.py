"""Loads a state from the copies in the ranks' memory, as from one more kind of checkpoint.

A load reads whenever it likes, so for as long as it lasts each rank has a thread that serves its copies to the others.
"""

import contextlib
import threading
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch

from shoal._backend.process_group import ShoalGroup
from shoal._errors import Error
from shoal.checkpoint import _collector, _values
from shoal.checkpoint._load import Load
from shoal.checkpoint._manifest import Entry, Piece, checksum, size_of
from shoal.checkpoint._plan import Holdings, Item, make_plan
from shoal.checkpoint._saved import OnResize
from shoal.checkpoint._source import PieceReader, Source
from shoal.checkpoint._team import Team
from shoal.checkpoint._tensors import bytes_of, dtype_of
from shoal.elastic._copies import Copy, Generation
from shoal.elastic._layout import ALIGNMENT

_READ_AHEAD_BYTES = 4 << 20
_REQUEST_TAG, _REPLY_TAG = 3, 4
_STOP = -1


class _Offer(NamedTuple):
    """A copy, as the leader sees it. Each piece has its offset in place of its number."""

    rank: int  # whose part it is
    size: int
    holdings: Holdings


class _Catalogue(NamedTuple):
    entries: list[Entry]  # the shard of a piece is the rank whose part it is
    world_size: int
    servers: dict[int, tuple[int, int]]  # for each shard: the rank that has it now, and its size


def recall(
    state: Any, generation: Generation | None, survivors: Collection[int], group: ShoalGroup, team: Team, on: OnResize
) -> None:
    """Every rank calls this, with what it has of one generation. `survivors` are those whose own copy is left."""
    held = generation and generation.held
    copies = ([generation.own] if generation else []) + ([held] if held and held.rank not in survivors else [])
    memories = {copy.rank: copy.memory for copy in copies}
    with _collector.paused():
        offers = [_offer(copy) for copy in copies]
        catalogue = team.round(
            lambda: (generation.size if generation else 0, offers), lambda ranks: [_catalogue(ranks)] * team.size
        )
    with _serving(group, memories):
        Load(True, None, on).run(state, lambda: _Memory(catalogue, group, memories, offers), team)


def _offer(copy: Copy) -> _Offer:
    holdings, memory = copy.holdings(), bytes_of(copy.memory)
    items: list[Item] = []
    for key, path, per_rank, dtype, shape, numpy, stale, content, extras in holdings.items:
        if dtype:
            places = [(box, copy.layout.offsets[number], size_of(dtype, box[1])) for box, number, _ in content]
            is_shared = key in copy.layout.shared_keys
            content = [(box, at, checksum(memory[at : at + size]) if is_shared else None) for box, at, size in places]
        items.append((key, path, per_rank, dtype, shape, numpy, stale, content, extras))
    return _Offer(copy.rank, len(copy.memory), holdings._replace(items=items))


def _catalogue(ranks: list[tuple[int, list[_Offer]]]) -> _Catalogue:
    size = max(size for size, _ in ranks)
    holdings = [Holdings([], {}, {})] * size
    servers = {}
    for server, (_, offers) in enumerate(ranks):
        for offer in offers:
            holdings[offer.rank], servers[offer.rank] = offer.holdings, (server, offer.size)
    _adopt_buffers(holdings)
    plan = make_plan(holdings, range(size))
    digests = {(rank, at): digest for rank, held in enumerate(holdings) for _, at, digest in _offers_in(held)}
    first: dict[str, tuple[int, int]] = {}  # replicas are all read from one copy, where they lie close together
    for place, digest in digests.items():
        if digest:
            first.setdefault(digest, place)
    for entry, sources in zip(plan.entries, plan.sources, strict=True):
        found = [(box, (rank, at), digests[rank, at] or "") for box, rank, at in sources]
        entry.pieces = [Piece(box, *first.get(digest, place), digest) for box, place, digest in found]
    return _Catalogue(plan.entries, size, servers)


def _offers_in(holdings: Holdings) -> Iterator[Any]:
    return (offer for item in holdings.items if item[3] for offer in item[7])


def _adopt_buffers(holdings: list[Holdings]) -> None:
    """DDP's buffers count only on its first rank. If that one is lost, those of the next take their place."""
    settled = {item[0] for held in holdings for item in held.items if not item[6]}
    for held in holdings:
        for at, item in enumerate(held.items):
            if item[0] not in settled:
                settled.add(item[0])
                held.items[at] = (*item[:6], False, *item[7:])


class _Memory(Source):
    folder: Any = "the ranks' memory"
    allow_pickle = True  # the job's own ranks wrote it

    def __init__(
        self, catalogue: _Catalogue, group: ShoalGroup, memories: dict[int, torch.Tensor], offers: list[_Offer]
    ) -> None:
        self.entries, self.world_size, self._servers = catalogue
        self._group, self._memories = group, memories
        self._replicas = {digest: (o.rank, at) for o in offers for _, at, digest in _offers_in(o.holdings) if digest}
        self._window = (_STOP, 0, torch.empty(0, dtype=torch.uint8, device="cpu"))  # its shard, start and bytes

    def value(self, entry: Entry) -> Any:
        return _values.decode(entry.value, entry.key, self.folder, self.allow_pickle)

    def piece_reader(self) -> contextlib.AbstractContextManager[PieceReader]:
        return contextlib.nullcontext(self._read)

    def _read(self, entry: Entry, piece: Piece, _: torch.Tensor | None) -> torch.Tensor:
        shard, at = self._replicas.get(piece.checksum, (piece.shard, piece.offset))
        size = size_of(entry.dtype, piece.box[1])
        content = self._memories[shard][at : at + size] if shard in self._memories else self._fetch(shard, at, size)
        return content.view(dtype_of(entry.dtype)).view(piece.box[1])

    def _fetch(self, shard: int, at: int, size: int) -> torch.Tensor:
        last_shard, start, window = self._window
        if shard != last_shard or not start <= at <= start + len(window) - size:
            server, shard_size = self._servers[shard]
            start, end = at - at % ALIGNMENT, min(shard_size, at + max(size, _READ_AHEAD_BYTES))
            window = torch.empty(end - start, dtype=torch.uint8, device="cpu")
            reply = self._group.recv([window], server, _REPLY_TAG)
            _request(self._group, server, shard, start, end)
            reply.wait()
            self._window = shard, start, window
        return window[at - start : at - start + size]


def _request(group: ShoalGroup, server: int, shard: int, start: int = 0, end: int = 0) -> None:
    group.send([torch.tensor([group.rank(), shard, start, end], device="cpu")], server, _REQUEST_TAG).wait()


@contextlib.contextmanager
def _serving(group: ShoalGroup, memories: dict[int, torch.Tensor]) -> Iterator[None]:
    """The block must end with a collective. If it raises, the thread ends with the group."""

    def serve() -> None:
        request = torch.empty(4, dtype=torch.int64, device="cpu")
        with contextlib.suppress(Error):  # the group has failed, so the load fails too
            while group.recv_anysource([request], _REQUEST_TAG).wait() and request[1] != _STOP:
                client, shard, start, end = request.tolist()
                group.send([memories[shard][start:end]], client, _REPLY_TAG).wait()

    if group.size() == 1:
        yield
        return
    thread = threading.Thread(target=serve, name="shoal-elastic", daemon=True)
    thread.start()
    yield
    _request(group, (group.rank() + 1) % group.size(), _STOP)
    thread.join()
