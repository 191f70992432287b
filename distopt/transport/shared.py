"""Between CPU ranks of one host: data goes through shared memory, and one-byte signals tell that it is there.

Each rank has two slots, which it fills in turns. In one exchange, every rank fills a slot, signals the
others, awaits their signals, and reads their slots. It ends that exchange before it begins the next, so a
signal also says that the sender is done with the slot that will be filled next.

Weights can skip the slots: each rank has its own in a segment, and an owner writes the new values into all.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from distopt._compat.tensors import copy_each
from distopt.errors import CommunicationError
from distopt.kernels.streaming import copier
from distopt.transport import forks, segments
from distopt.transport.base import Later, Pending, SharedWeights
from distopt.transport.control import Control
from distopt.transport.direct import Chunks, Direct
from distopt.transport.group import Group
from distopt.transport.spans import Chunk, Parts, Spans
from distopt.transport.steps import Steps

# A slot has room for the others' parts of a bucket this large.
BUCKET_BYTES = 9 << 20
_PAGE = 4096


def _pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def segment_bytes(ranks: int) -> int:
    return 2 * (ranks - 1) * _pages(-(-BUCKET_BYTES // ranks))


class SharedMemory(Direct):
    in_flight = (12 << 20, 0)  # Unlike a link, it loses nothing by standing idle.

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._control, size = Control(group), segment_bytes(group.size)
        mapped, problem = segments.share(self._control, size, group.peers())
        if problem is not None:
            raise CommunicationError(f"Shared memory failed, because {problem}. Set `transport: p2p`.")
        self._control.use_pipes()
        self._slots = [mapped[rank].chunk(2) for rank in range(group.size)]
        self._slot_bytes, self._copy, self._turn = size // 2, copier(), 0
        self._unread, self._owed = Later(), False

    def replicate(self, buffers: Sequence[tuple[int, torch.dtype]]) -> list[SharedWeights] | None:
        group = self.group
        *offsets, size = accumulate((_pages(numel * dtype.itemsize) for numel, dtype in buffers), initial=0)
        mapped, problem = segments.share(self._control, size, group.peers())
        if problem is not None:
            return None
        forks.protect(mapped[group.rank])
        storages = [mapped[rank].untyped_storage() for rank in (group.rank, *group.peers())]
        result = []
        for (numel, dtype), start in zip(buffers, offsets, strict=True):
            parts = (storage[start : start + numel * dtype.itemsize] for storage in storages)
            own, *others = (torch.empty(0, dtype=dtype, device="cpu").set_(part) for part in parts)
            result.append(SharedWeights(own, others, self.signal, self._signal_late))
        return result

    def signal(self, what: str) -> Pending:
        return Pending([Later(self._control.post(b"!", what))])

    def _signal_late(self, what: str) -> Pending:
        self._owed = True

        def settle() -> None:
            if self._owed:
                self._owed = False
                self.signal(what).wait()

        return Pending([Later(settle)])

    def _begin(self) -> int:
        """End the last exchange. Returns which of its slots each rank fills in the next."""
        forks.drop_copies()
        self._unread.wait()
        self._turn = 1 - self._turn
        return self._turn

    def _slot(self, rank: int, dtype: torch.dtype) -> Tensor:
        return self._slots[rank][self._turn].view(dtype)

    def _chunks(self, flat: Tensor, cuts: Sequence[int], parts_per_slot: int) -> Chunks:
        return Chunks(cuts, self._slot_bytes // flat.element_size() // parts_per_slot)

    def scatter(
        self, data: Spans, cuts: Sequence[int], factors: Sequence[float], what: str
    ) -> Iterator[Chunk]:
        me, prepared = self.group.rank, data.prepared
        chunks = prepared.get("chunks", None, self._chunks, data.flat, cuts, self.group.size - 1)
        senders, weights = self._senders(factors)
        for index in range(chunks.count):
            parts, outbox, inboxes = prepared.get(
                ("route", index), self._begin(), self._route, data, chunks, index
            )
            if factors[me]:
                for target, part in zip(outbox, parts.tensors(data), strict=True):
                    self._copy(target, part)
            self.signal(what).wait()
            yield Chunk(data, *chunks.bounds(me, index), [inboxes[peer] for peer in senders], weights)

    def _route(
        self, data: Spans, chunks: Chunks, index: int
    ) -> tuple[Parts, list[Tensor], dict[int, Tensor]]:
        """What this rank sends of a chunk, where in its slot that goes, and where the others put theirs."""
        me, peers = self.group.rank, self.group.peers()

        def room(sender: int, owner: int) -> Tensor:
            return self._slot(sender, data.flat.dtype)[
                (owner - sender - 1) % self.group.size * chunks.length :
            ]

        ranges = [chunks.bounds(peer, index) for peer in peers]
        parts = Parts(data, ranges)
        outbox = [
            room(me, peers[origin])[low - ranges[origin][0] : high - ranges[origin][0]]
            for origin, (low, high) in zip(parts.origins, parts.bounds, strict=True)
        ]
        return parts, outbox, {peer: room(peer, me) for peer in peers}

    def gather(self, flat: Tensor, cuts: Sequence[int], what: str) -> Pending:
        return self._gather_spans(Spans.of(flat), cuts, what)

    def _gather_spans(self, data: Spans, cuts: Sequence[int], what: str) -> Pending:
        flat, prepared = data.flat, data.prepared
        chunks = prepared.get("gathered chunks", None, self._chunks, flat, cuts, 1)

        def pair_up(index: int) -> tuple[list[Tensor], list[Tensor], Tensor, Tensor]:
            parts = [flat[slice(*chunks.bounds(owner, index))] for owner in range(self.group.size)]
            slots = [self._slot(owner, flat.dtype)[: len(part)] for owner, part in enumerate(parts)]
            return parts, slots, parts.pop(self.group.rank), slots.pop(self.group.rank)

        for index in range(chunks.count):
            parts, slots, own, outbox = prepared.get(("gather", index), self._begin(), pair_up, index)
            outbox.copy_(own)
            self._unread = Later(partial(_read, self.signal(what), parts, slots))
        return Pending([self._unread] if chunks.count else [])

    def _everyones(self, small: Tensor, what: str) -> Steps[Sequence[Tensor]]:
        if small.nbytes > self._slot_bytes:
            return (yield from super()._everyones(small, what))
        self._begin()
        parts = [
            self._slot(rank, small.dtype)[: small.numel()].view(small.shape)
            for rank in range(self.group.size)
        ]
        parts[self.group.rank].copy_(small)
        self.signal(what).wait()
        return parts


def _read(signals: Pending, parts: list[Tensor], slots: list[Tensor]) -> None:
    signals.wait()
    copy_each(parts, slots)
