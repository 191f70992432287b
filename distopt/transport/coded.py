"""A sum in which each rank's part goes to its owner as 8-bit blocks, around any transport."""

from collections.abc import Sequence

from torch import Tensor

from distopt.kernels.blocks import Codec, new_blocks
from distopt.plan import BLOCK, BLOCK_BYTES
from distopt.transport.base import Sums, Transport
from distopt.transport.grouped import Grouped
from distopt.transport.spans import Range, Spans
from distopt.transport.steps import Steps


def in_bytes(cuts: Sequence[int]) -> Sequence[int]:
    """The same cuts in a buffer of blocks. Equal parts stay a range, for which there are faster ways."""
    if isinstance(cuts, range):
        return range(0, cuts[-1] // BLOCK * BLOCK_BYTES + 1, cuts.step // BLOCK * BLOCK_BYTES)
    return [cut // BLOCK * BLOCK_BYTES for cut in cuts]


class CodedSums(Sums):
    """For one buffer. kernels/blocks.py explains `codec` and `filled`."""

    def __init__(self, transport: Transport, codec: Codec, filled: Tensor) -> None:
        self._transport, self._codec, self._filled = transport, codec, filled
        self.takes_spans = transport.takes_spans if isinstance(transport, Grouped) else codec.takes_ends

    def summing(
        self,
        data: Spans,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor | None,
        what: str,
        measured: Sequence[Range] = (),
    ) -> Steps[None]:
        transport = self._transport
        if not isinstance(transport, Grouped):
            return self._summing(data, cuts, factors, out, what)
        # Only what travels between the groups is coded.
        own = self._filled[cuts[transport.position] // BLOCK : cuts[transport.position + 1] // BLOCK]
        across = CodedSums(transport.across, self._codec, own)
        return transport.summing_with(across, BLOCK, data, cuts, factors, out, what)

    def _encode(self, data: Spans, blocks: Tensor) -> None:
        """A loose span is read where it is, so for a large gradient this is the only pass."""
        done = 0
        for start, tensor in (*sorted(data.loose.items()), (len(data.flat), None)):
            if done < start:
                rows = slice(done // BLOCK, start // BLOCK)
                self._codec.encode(data.flat[done:start], self._filled[rows], blocks[rows])
            if tensor is not None:
                rows = slice(start // BLOCK, -(-(start + len(tensor)) // BLOCK))
                self._codec.encode(tensor, self._filled[rows], blocks[rows])
                done = rows.stop * BLOCK
        data.loose.clear()  # Their memory can go now.

    def _summing(
        self, data: Spans, cuts: Sequence[int], factors: Sequence[float], out: Tensor | None, what: str
    ) -> Steps[None]:
        """An owner rounds its own part like the others', so the sum does not depend on who owns what."""
        transport, codec, flat, me = self._transport, self._codec, data.flat, self._transport.group.rank
        own = slice(cuts[me] // BLOCK, cuts[me + 1] // BLOCK)
        blocks = new_blocks(len(self._filled), flat.device)
        if factors[me]:
            self._encode(data, blocks)
        else:
            blocks.zero_()
        terms = blocks.new_empty((len(factors), *blocks[own].shape))
        arrivals = transport.all_to_all(blocks, [cut // BLOCK for cut in cuts], terms, what)
        yield
        arrivals.wait()
        if out is not None:
            codec.add_up(terms, factors, out)
            return
        # The sum travels as codes too, and its owner keeps what the others get.
        total = flat[cuts[me] : cuts[me + 1]]
        codec.add_up(terms, factors, total)
        codec.encode(total, self._filled[own], blocks[own])
        arrivals = transport.gather(blocks.view(-1), in_bytes(cuts), what)
        yield
        arrivals.wait()
        codec.add_up(blocks[None], [1.0], flat)
