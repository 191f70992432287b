"""Transports on which each part goes straight to its owner, who does the adding."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distopt.transport.base import Pending, Spans, Transport
from distopt.transport.group import Group

# Messages with one tag arrive in the order in which they were sent.
PARTS, SUMS, SIGNALS, GRADIENTS = range(4)
UNIT = 64
"""A chunk is a whole number of these elements."""


class Addends(NamedTuple):
    """What the ranks have for `start:stop` of a buffer: the owner's first, then the others' by rank."""

    start: int
    stop: int
    parts: list[Tensor]
    factors: list[float]


def within(spans: Spans, start: int, stop: int) -> Iterator[tuple[int, int, Tensor]]:
    """What the spans have of a range, each with its bounds."""
    for offset, span in spans:
        end = offset + span.shape[0]
        low, high = max(start, offset), min(stop, end)
        if low < high:
            yield low, high, span if (low, high) == (offset, end) else span[low - offset : high - offset]


class Chunks:
    """Divides every rank's part into equally many chunks of at most `limit` elements."""

    def __init__(self, cuts: Sequence[int], limit: int) -> None:
        self.cuts = cuts
        units = -(-max(cuts[rank + 1] - cuts[rank] for rank in range(len(cuts) - 1)) // UNIT)
        self.count = -(-units // max(1, limit // UNIT))
        self.length = -(-units // max(1, self.count)) * UNIT

    def bounds(self, owner: int, index: int) -> tuple[int, int]:
        start, end = self.cuts[owner] + index * self.length, self.cuts[owner + 1]
        return min(start, end), min(start + self.length, end)


class Direct(Transport):
    """An owner adds the others' parts to its own in the order of their ranks, in fp32 or wider."""

    takes_spans = True

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._buffers: dict[str, Tensor] = {}

    def _buffer(self, purpose: str, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = numel * dtype.itemsize
        if purpose not in self._buffers or self._buffers[purpose].numel() < size:
            self._buffers.pop(purpose, None)
            self._buffers[purpose] = torch.empty(size, dtype=torch.uint8, device=device)
        return self._buffers[purpose][:size].view(dtype)

    @abstractmethod
    def scatter(
        self, flat: Tensor, cuts: Sequence[int], factors: Sequence[float], what: str, spans: Spans = ()
    ) -> Iterator[list[Addends]]:
        """`reduce_scatter` without the sum, a chunk at a time. Take all chunks, and keep or write none."""

    def _senders(self, factors: Sequence[float]) -> list[int]:
        return [peer for peer in range(self.group.size) if peer != self.group.rank and factors[peer]]

    def _addends(
        self, spans: Spans, start: int, stop: int, theirs: Sequence[Tensor], factors: Sequence[float]
    ) -> list[Addends]:
        """`theirs` has each sender's data, from `start` on."""
        first = [self.group.rank] if factors[self.group.rank] else []
        weights = [factors[rank] for rank in (*first, *self._senders(factors))]
        return [
            Addends(low, high, [own] * len(first) + [x[low - start : high - start] for x in theirs], weights)
            for low, high, own in within(spans, start, stop)
        ]

    def begin_sum(
        self,
        flat: Tensor,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor | None,
        what: str,
        spans: Spans = (),
    ) -> Callable[[], None]:
        chunks, (start, stop) = self.scatter(flat, cuts, factors, what, spans), cuts[self.group.rank :][:2]
        own = flat[start:stop] if out is None else out

        def finish() -> None:
            for chunk in chunks:
                for addends in chunk:
                    self._add_up(addends, own[addends.start - start : addends.stop - start])
            if out is None:
                self.gather(flat, cuts, what).wait()

        return finish

    def reduce_scatter(
        self,
        flat: Tensor,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor,
        what: str,
        spans: Spans = (),
    ) -> None:
        self.begin_sum(flat, cuts, factors, out, what, spans)()

    def _add_up(self, addends: Addends, out: Tensor) -> None:
        if not addends.parts:
            out.zero_()
            return
        (first, factor), *others = zip(addends.parts, addends.factors, strict=True)
        total = out if out.dtype.itemsize >= 4 else self._buffer("sum", len(out), torch.float32, out.device)
        if first.dtype != total.dtype:
            total.copy_(first).mul_(factor)
        elif factor != 1 or first.data_ptr() != total.data_ptr():
            torch.mul(first, factor, out=total)
        for part, factor in others:
            total.add_(part, alpha=factor)
        if total is not out:
            out.copy_(total)

    def all_reduce(
        self, flat: Tensor, cuts: Sequence[int], factors: Sequence[float], what: str, spans: Spans = ()
    ) -> None:
        self.begin_sum(flat, cuts, factors, None, what, spans)()

    def _everyones(self, small: Tensor, what: str) -> Sequence[Tensor]:
        """A copy of each rank's, to be read before the next call."""
        group = self.group
        parts = [
            small.clone() if rank == group.rank else torch.empty_like(small) for rank in range(group.size)
        ]
        arrivals = [group.receive(parts[peer], peer, SUMS, what) for peer in group.peers()]
        Pending(arrivals + [group.send(small, peer, SUMS, what) for peer in group.peers()]).wait()
        return parts

    def sum(self, small: Tensor, what: str) -> None:
        if self.group.size > 1:
            first, *others = self._everyones(small, what)
            small.copy_(first)
            for part in others:
                small.add_(part)
