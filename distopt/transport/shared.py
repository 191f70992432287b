"""Between CPU ranks of one host: data goes through shared memory, and only signals over torch.distributed.

Each rank has two slots, which it fills in turns. In one exchange, every rank fills a slot, signals the
others, awaits their signals, and reads their slots. It ends that exchange before it begins the next, so a
signal also says that the sender is done with the slot that will be filled next.

Weights can skip the slots: each rank has its own in a segment, and an owner writes the new values into all.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from distopt.errors import CommunicationError
from distopt.kernels.streaming import copier
from distopt.transport import segments
from distopt.transport.base import Pending, Spans
from distopt.transport.control import Control
from distopt.transport.direct import SIGNALS, Addends, Chunks, Direct, within
from distopt.transport.group import Group, Message

# A slot has room for the others' parts of a bucket this large.
BUCKET_BYTES = 9 << 20
_PAGE = 4096
# A signal that is expected in advance is one write. Otherwise Gloo's threads go back and forth, and may spin.
_SIGNALS_AHEAD = 32


def _pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE


def segment_bytes(ranks: int) -> int:
    return 2 * (ranks - 1) * _pages(-(-BUCKET_BYTES // ranks))


class Replicas(NamedTuple):
    """One buffer, as this rank has it and as each of the others does."""

    own: Tensor
    others: list[Tensor]


class _Once:
    """Stands among messages for something that is left until it is waited for."""

    def __init__(self, action: Callable[[], None] | None = None) -> None:
        self._action = action

    def wait(self) -> None:
        action, self._action = self._action, None
        if action is not None:
            action()


class SharedMemory(Direct):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        size = segment_bytes(group.size)
        mapped, problem = segments.share(Control(group), size, group.peers())
        if problem is not None:
            raise CommunicationError(f"Shared memory failed, because {problem}. Set `transport: p2p`.")
        halves = [mapped[rank].chunk(2) for rank in range(group.size)]
        self._slots = [[pair[turn] for pair in halves] for turn in range(2)]
        self._slot_bytes, self._copy = size // 2, copier()
        self._tokens = torch.zeros(group.size, 1, dtype=torch.uint8, device="cpu").unbind()
        self._expected: deque[list[Message]] = deque()
        self._unread, self._owed = _Once(), False

    def replicate(self, buffers: Sequence[tuple[int, torch.dtype]]) -> list[Replicas] | None:
        """Collective. Zeroed buffers that all ranks can write to, or None if some rank has no room."""
        group = self.group
        *offsets, size = accumulate((_pages(numel * dtype.itemsize) for numel, dtype in buffers), initial=0)
        mapped, problem = segments.share(Control(group), size, group.peers())
        if problem is not None:
            return None
        storages = [mapped[rank].untyped_storage() for rank in (group.rank, *group.peers())]
        result = []
        for (numel, dtype), start in zip(buffers, offsets, strict=True):
            parts = (storage[start : start + numel * dtype.itemsize] for storage in storages)
            own, *others = (torch.empty(0, dtype=dtype, device="cpu").set_(part) for part in parts)
            result.append(Replicas(own, others))
        return result

    def signal(self, what: str) -> Pending:
        """Tell the others that this rank's writes are done. The result waits for theirs."""
        group, tokens = self.group, self._tokens
        if len(self._expected) < 2:
            self._expected.extend(
                [group.receive(tokens[peer], peer, SIGNALS, what) for peer in group.peers()]
                for _ in range(_SIGNALS_AHEAD)
            )
        arrivals = self._expected.popleft()
        for arrival in arrivals:
            arrival.what = what
        return Pending(arrivals + [group.send(tokens[group.rank], p, SIGNALS, what) for p in group.peers()])

    def signal_late(self, what: str) -> Pending:
        """One `signal` for all such calls, sent at the first wait. All ranks must wait at the same point."""
        self._owed = True

        def settle() -> None:
            if self._owed:
                self._owed = False
                self.signal(what).wait()

        return Pending([_Once(settle)])

    def _begin(self, dtype: torch.dtype) -> list[Tensor]:
        """End the last exchange. Returns each rank's slot for the next."""
        self._unread.wait()
        self._slots.reverse()
        return [slot.view(dtype) for slot in self._slots[0]]

    def scatter(
        self, flat: Tensor, cuts: Sequence[int], factors: Sequence[float], what: str, spans: Spans = ()
    ) -> Iterator[list[Addends]]:
        group, me, spans = self.group, self.group.rank, spans or [(0, flat)]
        chunks = Chunks(cuts, self._slot_bytes // flat.element_size() // (group.size - 1))

        def place(sender: int, owner: int) -> int:
            return (owner - sender - 1) % group.size * chunks.length

        for index in range(chunks.count):
            slots = self._begin(flat.dtype)
            for peer in group.peers() if factors[me] else ():
                start, stop = chunks.bounds(peer, index)
                shift = place(me, peer) - start
                for low, high, part in within(spans, start, stop):
                    self._copy(slots[me][low + shift : high + shift], part)
            signals = self.signal(what)
            theirs = [slots[peer][place(peer, me) :] for peer in self._senders(factors)]
            chunk = self._addends(spans, *chunks.bounds(me, index), theirs, factors)
            signals.wait()
            yield chunk

    def gather(self, flat: Tensor, cuts: Sequence[int], what: str) -> Pending:
        chunks = Chunks(cuts, self._slot_bytes // flat.element_size())
        for index in range(chunks.count):
            self._offer([flat[slice(*chunks.bounds(owner, index))] for owner in range(self.group.size)], what)
        return Pending([self._unread] if chunks.count else [])

    def _offer(self, parts: list[Tensor], what: str) -> None:
        """Begin an exchange that fills each rank's part from that rank."""
        pairs = [
            (part, slot[: len(part)]) for part, slot in zip(parts, self._begin(parts[0].dtype), strict=True)
        ]
        own, outbox = pairs.pop(self.group.rank)
        outbox.copy_(own)
        signals = self.signal(what)

        def read() -> None:
            signals.wait()
            for part, slot in pairs:
                part.copy_(slot)

        self._unread = _Once(read)

    def _everyones(self, small: Tensor, what: str) -> Sequence[Tensor]:
        if small.nbytes > self._slot_bytes:
            return super()._everyones(small, what)
        parts = [slot[: small.numel()].view(small.shape) for slot in self._begin(small.dtype)]
        parts[self.group.rank].copy_(small)
        self.signal(what).wait()
        return parts

    def close(self) -> None:
        self._expected.clear()  # Receives keep Gloo's connections open.
        super().close()
