"""Each part goes straight to its owner. On Gloo that is half the bytes of its own reduce-scatter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distopt.transport.base import Pending, Spans, Transport
from distopt.transport.group import Group

# Messages with one tag arrive in the order in which they were sent.
_GRADIENTS, _PARTS, _SUMS = range(3)


def _within(spans: Spans, start: int, stop: int) -> list[tuple[slice, Tensor]]:
    """What the spans have of a range, each with its place in that range."""
    bounds = ((offset, span, max(start, offset), min(stop, offset + len(span))) for offset, span in spans)
    return [
        (slice(low - start, high - start), span[low - offset : high - offset])
        for offset, span, low, high in bounds
        if low < high
    ]


class PointToPoint(Transport):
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

    def reduce_scatter(
        self,
        flat: Tensor,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor,
        what: str,
        spans: Spans = (),
    ) -> None:
        group, me, numel = self.group, self.group.rank, out.numel()
        spans = spans or [(0, flat)]
        total = out if out.dtype.itemsize >= 4 else self._buffer("sum", numel, torch.float32, out.device)
        senders = [peer for peer in range(group.size) if peer != me and factors[peer]]
        inbox = self._buffer("inbox", numel * len(senders), flat.dtype, flat.device).view(len(senders), numel)

        sums = []
        for place, own in _within(spans, cuts[me], cuts[me + 1]):
            target, parts = total[place], dict(zip(senders, inbox[:, place], strict=True))
            first = [me] if factors[me] else []
            if senders and target.dtype == own.dtype and target.data_ptr() != own.data_ptr():
                # The first part lands where the sum will be. Swapping the first two terms changes no sum.
                parts[senders[0]] = target
                order = [senders[0], *first, *senders[1:]]
            else:
                order = [*first, *senders]
            arrivals = {peer: group.receive(part, peer, _GRADIENTS, what) for peer, part in parts.items()}
            sums.append((target, order, parts | {me: own}, arrivals))
        departures = Pending(
            group.send(part, peer, _GRADIENTS, what)
            for peer in (group.peers() if factors[me] else ())
            for _, part in _within(spans, cuts[peer], cuts[peer + 1])
        )

        for target, order, parts, arrivals in sums:
            if not order:
                target.zero_()
            for rank in order:
                if rank != me:
                    arrivals[rank].wait()
                if rank != order[0]:
                    target.add_(parts[rank], alpha=factors[rank])
                elif parts[rank].dtype != target.dtype:
                    target.copy_(parts[rank]).mul_(factors[rank])
                elif factors[rank] != 1 or parts[rank].data_ptr() != target.data_ptr():
                    torch.mul(parts[rank], factors[rank], out=target)
        if total is not out:
            out.copy_(total)
        departures.wait()

    def all_reduce(
        self, flat: Tensor, cuts: Sequence[int], factors: Sequence[float], what: str, spans: Spans = ()
    ) -> None:
        me = self.group.rank
        self.reduce_scatter(flat, cuts, factors, flat[cuts[me] : cuts[me + 1]], what, spans)
        self.gather(flat, cuts, what).wait()

    def gather(self, flat: Tensor, cuts: Sequence[int], what: str) -> Pending:
        group = self.group
        own = flat[cuts[group.rank] : cuts[group.rank + 1]]
        arrivals = [
            group.receive(flat[cuts[peer] : cuts[peer + 1]], peer, _PARTS, what)
            for peer in group.peers()
            if cuts[peer] < cuts[peer + 1]
        ]
        return Pending(arrivals + [group.send(own, peer, _PARTS, what) for peer in group.peers() if len(own)])

    def sum(self, small: Tensor, what: str) -> None:
        group = self.group
        if group.size == 1:
            return
        parts = [
            small.clone() if rank == group.rank else torch.empty_like(small) for rank in range(group.size)
        ]
        arrivals = [group.receive(parts[peer], peer, _SUMS, what) for peer in group.peers()]
        Pending(arrivals + [group.send(small, peer, _SUMS, what) for peer in group.peers()]).wait()
        small.copy_(parts[0])
        for part in parts[1:]:
            small.add_(part)
