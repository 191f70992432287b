"""Each part goes straight to its owner. On Gloo that is half the bytes of its own reduce-scatter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distopt.transport.base import Pending, Transport
from distopt.transport.group import Group

# Messages with one tag arrive in the order in which they were sent.
_GRADIENTS, _PARTS, _SUMS = range(3)


class PointToPoint(Transport):
    """An owner adds the parts in the order of their ranks, in fp32 or wider."""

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
        self, flat: Tensor, cuts: Sequence[int], factors: Sequence[float], out: Tensor, what: str
    ) -> None:
        group, me = self.group, self.group.rank
        own = flat[cuts[me] : cuts[me + 1]]
        numel, in_place = own.numel(), out.data_ptr() == own.data_ptr()
        total = out if out.dtype.itemsize >= 4 else self._buffer("sum", numel, torch.float32, out.device)

        senders = [peer for peer in range(group.size) if peer != me and factors[peer] and numel]
        # The first part lands where the sum will be, if it can.
        parts = {senders[0]: total} if senders and not in_place and total.dtype == flat.dtype else {}
        rest = senders[len(parts) :]
        if rest:
            inbox = self._buffer("inbox", numel * len(rest), flat.dtype, flat.device)
            parts.update(zip(rest, inbox.split(numel), strict=True))
        arrivals = {peer: group.receive(part, peer, _GRADIENTS, what) for peer, part in parts.items()}
        departures = Pending(
            group.send(flat[cuts[peer] : cuts[peer + 1]], peer, _GRADIENTS, what)
            for peer in group.peers()
            if factors[me] and cuts[peer] < cuts[peer + 1]
        )

        if factors[me]:
            parts = {me: own, **parts} if in_place else {**parts, me: own}
        if not parts:
            total.zero_()
        for position, (rank, part) in enumerate(parts.items()):
            if rank != me:
                arrivals[rank].wait()
            if position:
                total.add_(part, alpha=factors[rank])
                continue
            if part.data_ptr() != total.data_ptr():
                total.copy_(part)
            if factors[rank] != 1:
                total.mul_(factors[rank])
        if total is not out:
            out.copy_(total)
        departures.wait()

    def all_reduce(self, flat: Tensor, cuts: Sequence[int], factors: Sequence[float], what: str) -> None:
        me = self.group.rank
        self.reduce_scatter(flat, cuts, factors, flat[cuts[me] : cuts[me + 1]], what)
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
