"""Point to point, for a gradient that is mostly zeros, as that of an embedding table is.

It is the last to be ready, so no computation is left to hide its transfer. Only the blocks that have a set
bit travel, and the owner fills in the rest: every sum has the same bits as without this.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from distopt.kernels.blocks import scales_of
from distopt.plan import ALIGN, BLOCK
from distopt.transport.base import Awaitable, Later, Pending
from distopt.transport.group import Group
from distopt.transport.p2p import PointToPoint
from distopt.transport.spans import Chunk, Spans

# If any rank has more blocks in use, picking them out would cost more than it saves.
_MOST_USED = 1 / 4
_MASKS, _BLOCKS, _WHOLE = range(200, 203)  # Tags, apart from those of the other buckets.


def _any_bit(rows: Tensor) -> np.ndarray:
    return np.bitwise_or.reduce(rows.detach().view(torch.uint8).numpy().view(np.uint64), axis=1) != 0


class BlockSparse(PointToPoint):
    """The data is one span. Its length and the cuts are multiples of `ALIGN`."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._free = [_WHOLE]

    def _blocks_in_use(self, flags: np.ndarray, what: str) -> Callable[[], list[np.ndarray]]:
        """The result waits for those of each rank, in rising order."""
        group = self.group
        masks = np.zeros((group.size, -(-len(flags) // 8)), np.uint8)
        masks[group.rank] = np.packbits(flags)
        rows = torch.from_numpy(masks)
        messages = [group.receive(rows[peer], peer, _MASKS, what) for peer in group.peers()]
        messages += [group.send(rows[group.rank], peer, _MASKS, what) for peer in group.peers()]

        def numbers() -> list[np.ndarray]:
            Pending(messages).wait()
            return [np.flatnonzero(np.unpackbits(mask)) for mask in masks]

        return numbers

    def scatter(
        self, data: Spans, cuts: Sequence[int], factors: Sequence[float], what: str
    ) -> Iterator[Chunk]:
        blocks = data.loose.get(0, data.flat).view(-1, ALIGN)
        flags = _any_bit(blocks) if factors[self.group.rank] else np.zeros(len(blocks), bool)
        return self._arriving(data, cuts, factors, self._blocks_in_use(flags, what), what)

    def _arriving(
        self,
        data: Spans,
        cuts: Sequence[int],
        factors: Sequence[float],
        in_use: Callable[[], list[np.ndarray]],
        what: str,
    ) -> Iterator[Chunk]:
        group, me, flat, used = self.group, self.group.rank, data.flat, in_use()
        blocks = data.loose.get(0, flat).view(-1, ALIGN)
        if max(map(len, used)) > _MOST_USED * len(blocks):
            yield from super().scatter(data, cuts, factors, what)
            return

        def between(numbers: np.ndarray, start: int, stop: int) -> slice:
            return slice(*np.searchsorted(numbers, (start // ALIGN, stop // ALIGN)).tolist())

        def room(purpose: str, count: int) -> Tensor:
            return self._buffer(purpose, count * ALIGN, flat.dtype, flat.device).view(count, ALIGN)

        senders, weights = self._senders(factors)
        coming = [used[peer][between(used[peer], cuts[me], cuts[me + 1])] for peer in senders]
        received = room("received", sum(map(len, coming))).split(list(map(len, coming))) if senders else ()
        messages = [
            group.receive(part, peer, _BLOCKS, what)
            for peer, part in zip(senders, received, strict=True)
            if len(part)
        ]
        picked = torch.index_select(blocks, 0, torch.from_numpy(used[me]), out=room("picked", len(used[me])))
        for peer in group.peers():
            if len(part := picked[between(used[me], cuts[peer], cuts[peer + 1])]):
                messages.append(group.send(part, peer, _BLOCKS, what))
        Pending(messages).wait()

        chunks = self._chunks(flat, cuts)
        inbox = self._inbox(_WHOLE, flat, (len(senders), chunks.length // ALIGN, ALIGN))
        for start, stop in (chunks.bounds(me, index) for index in range(chunks.count)):
            for whole, numbers, part in zip(inbox.zero_(), coming, received, strict=True):
                here = between(numbers, start, stop)
                whole.index_copy_(0, torch.from_numpy(numbers[here] - start // ALIGN), part[here])
            yield Chunk(data, start, stop, inbox.flatten(1).unbind(), weights)

    def all_to_all(self, blocks: Tensor, cuts: Sequence[int], terms: Tensor, what: str) -> Awaitable:
        """Picking out codes costs little, so this does it however many are in use."""
        flags = _any_bit(blocks[:, :BLOCK]) | ~(scales_of(blocks)[:, 0].isfinite().numpy())
        group, me, in_use = self.group, self.group.rank, self._blocks_in_use(flags, what)

        def exchange_used() -> None:
            rows = [np.split(numbers, np.searchsorted(numbers, cuts[1:-1])) for numbers in in_use()]
            peers, width = group.peers(), blocks.shape[1]
            received = {peer: blocks.new_empty((len(rows[peer][me]), width)) for peer in peers}
            sent = {peer: blocks[torch.from_numpy(rows[me][peer])] for peer in peers}
            messages = [group.receive(one, peer, _BLOCKS, what) for peer, one in received.items() if len(one)]
            messages += [group.send(one, peer, _BLOCKS, what) for peer, one in sent.items() if len(one)]
            terms.zero_()[me] = blocks[cuts[me] : cuts[me + 1]]
            Pending(messages).wait()
            for peer, part in received.items():
                terms[peer].index_copy_(0, torch.from_numpy(rows[peer][me] - cuts[me]), part)

        return Later(exchange_used)
