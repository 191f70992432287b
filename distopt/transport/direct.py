"""Transports on which each part goes straight to its owner, who does the adding."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from distopt.kernels.streaming import adder
from distopt.plan import ALIGN
from distopt.transport.base import Awaitable, Pending, Squares, Transport
from distopt.transport.group import Group
from distopt.transport.spans import Addends, Chunk, Range, Spans
from distopt.transport.steps import Steps

# Messages with one tag arrive in the order in which they were sent.
PARTS, SUMS, WEIGHTS, CODES = range(4, 8)


class Chunks:
    """Divides every rank's part into equally many chunks of at most `limit` elements, all aligned."""

    def __init__(self, cuts: Sequence[int], limit: int) -> None:
        self.cuts = cuts
        units = -(-max(cuts[rank + 1] - cuts[rank] for rank in range(len(cuts) - 1)) // ALIGN)
        self.count = -(-units // max(1, limit // ALIGN))
        self.length = -(-units // max(1, self.count)) * ALIGN

    def bounds(self, owner: int, index: int) -> tuple[int, int]:
        start, end = self.cuts[owner] + index * self.length, self.cuts[owner + 1]
        return min(start, end), min(start + self.length, end)


class _Sums(Addends):
    """Addends, with the places for their sums in `target`, which holds the buffer from `start` on."""

    def __init__(self, chunk: Chunk, measured: Sequence[Range], target: Tensor, start: int) -> None:
        super().__init__(chunk, measured or [(chunk.start, chunk.stop)])
        self.sums = self.cut(target, start)
        self.squares = torch.zeros(len(self.sums), 2, dtype=torch.float64, device="cpu")
        self.result = Squares(np.array(self.origins, np.intp), self.squares.numpy()[:, 0])


class Direct(Transport):
    """An owner adds the others' parts to its own in the order of their ranks, in fp32 or wider."""

    takes_spans = scatters = True

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._buffers: dict[str, Tensor] = {}
        self._add_natively = adder()

    def _buffer(self, purpose: str, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        size = numel * dtype.itemsize
        if purpose not in self._buffers or self._buffers[purpose].numel() < size:
            self._buffers.pop(purpose, None)
            self._buffers[purpose] = torch.empty(size, dtype=torch.uint8, device=device)
        return self._buffers[purpose][:size].view(dtype)

    def _senders(self, factors: Sequence[float]) -> tuple[list[int], list[float]]:
        """The other ranks whose weight is not 0, and the factors of a `Chunk`."""
        me = self.group.rank
        senders = [peer for peer, factor in enumerate(factors) if factor and peer != me]
        return senders, [factors[rank] for rank in (me, *senders) if factors[rank]]

    def summing(
        self,
        data: Spans,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor | None,
        what: str,
        measured: Sequence[Range] = (),
    ) -> Steps[list[Squares] | None]:
        chunks = self.scatter(data, cuts, factors, what)
        yield
        target, start = (data.flat, 0) if out is None else (out, cuts[self.group.rank])
        squares: list[Squares] | None = [] if measured else None
        for chunk in chunks:
            variant = (chunk.place(), target.data_ptr(), bool(measured))
            rows = data.prepared.get(("sum", chunk.start), variant, _Sums, chunk, measured, target, start)
            if not self._add_up(rows, chunk):
                squares = None
            elif squares is not None:
                squares.append(rows.result)
        if out is None:
            arrivals = self._gather_spans(data, cuts, what)
            yield
            arrivals.wait()
        return squares

    def all_to_all(self, blocks: Tensor, cuts: Sequence[int], terms: Tensor, what: str) -> Awaitable:
        group = self.group
        parts = [blocks[start:stop] for start, stop in pairwise(cuts)]
        messages = [group.receive(terms[peer], peer, CODES, what) for peer in group.peers() if terms.numel()]
        messages += [group.send(parts[peer], peer, CODES, what) for peer in group.peers() if len(parts[peer])]
        terms[group.rank] = parts[group.rank]
        return Pending(messages)

    def _gather_spans(self, data: Spans, cuts: Sequence[int], what: str) -> Pending:
        return self.gather(data.flat, cuts, what)

    def _add_up(self, rows: _Sums, chunk: Chunk) -> bool:
        """True if the same pass has taken the squares."""
        terms = rows.terms(chunk)
        if not rows.sums or self._add_natively(rows.sums, terms, chunk.factors, rows.squares):
            return True
        for out, *parts in zip(rows.sums, *terms, strict=True):
            if not parts:
                out.zero_()
                continue
            (first, factor), *others = zip(parts, chunk.factors, strict=True)
            total = (
                out if out.dtype.itemsize >= 4 else self._buffer("sum", len(out), torch.float32, out.device)
            )
            if first.dtype != total.dtype:
                total.copy_(first).mul_(factor)
            elif factor != 1 or first.data_ptr() != total.data_ptr():
                torch.mul(first, factor, out=total)
            for part, factor in others:
                total.add_(part, alpha=factor)
            if total is not out:
                out.copy_(total)
        return False

    def _everyones(self, small: Tensor, what: str) -> Steps[Sequence[Tensor]]:
        """A copy of each rank's, to be read before the next call."""
        group = self.group
        parts = [
            small.clone() if rank == group.rank else torch.empty_like(small) for rank in range(group.size)
        ]
        messages = [group.receive(parts[peer], peer, SUMS, what) for peer in group.peers()]
        messages += [group.send(small, peer, SUMS, what) for peer in group.peers()]
        yield
        Pending(messages).wait()
        return parts

    def summing_small(self, small: Tensor, what: str) -> Steps[None]:
        if self.group.size > 1:
            first, *others = yield from self._everyones(small, what)
            small.copy_(first)
            for part in others:
                small.add_(part)
