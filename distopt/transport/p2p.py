"""Sends and receives between each two ranks. On Gloo that is half the bytes of its own reduce-scatter."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from distopt.transport.base import Pending, Spans
from distopt.transport.direct import GRADIENTS, PARTS, Addends, Chunks, Direct, within
from distopt.transport.group import Group

# A large part arrives in chunks, which are used while the next ones travel. This is for all senders together.
CHUNK_BYTES = 2 << 20
_CHUNKS_AHEAD = 4


class PointToPoint(Direct):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.overlaps = group.size > 1
        self._free = [GRADIENTS + 1, GRADIENTS]
        """Two scatters can be under way, each with a tag and an inbox of its own."""

    def _chunks(self, flat: Tensor, cuts: Sequence[int]) -> Chunks:
        return Chunks(cuts, CHUNK_BYTES // flat.element_size() // min(self.group.size - 1, 8))

    def scatter(
        self, flat: Tensor, cuts: Sequence[int], factors: Sequence[float], what: str, spans: Spans = ()
    ) -> Iterator[list[Addends]]:
        group, me, spans = self.group, self.group.rank, spans or [(0, flat)]
        if group.size == 1:
            return iter([self._addends(spans, cuts[0], cuts[1], [], factors)])
        senders, tag = self._senders(factors), self._free.pop()
        chunks = self._chunks(flat, cuts)
        shape = (min(chunks.count, _CHUNKS_AHEAD), len(senders), chunks.length)
        inbox = self._buffer(f"inbox {tag}", shape[0] * shape[1] * shape[2], flat.dtype, flat.device).view(
            shape
        )

        def expect(index: int) -> tuple[list[Addends], Pending]:
            chunk = self._addends(
                spans, *chunks.bounds(me, index), inbox[index % len(inbox)].unbind(), factors
            )
            return chunk, Pending(
                group.receive(part, peer, tag, what)
                for addends in chunk
                for peer, part in zip(senders, addends.parts[bool(factors[me]) :], strict=True)
            )

        # Receives go first: Gloo announces them on the same connection, where they would wait behind data.
        expected = deque(map(expect, range(len(inbox))))
        departures = Pending(
            group.send(part, peer, tag, what)
            for index in range(chunks.count if factors[me] else 0)
            for peer in group.peers()
            for _, _, part in within(spans, *chunks.bounds(peer, index))
        )

        def arriving() -> Iterator[list[Addends]]:
            for index in range(chunks.count):
                chunk, arrivals = expected.popleft()
                arrivals.wait()
                yield chunk
                if index + len(inbox) < chunks.count:
                    expected.append(expect(index + len(inbox)))
            departures.wait()
            self._free.append(tag)

        return arriving()

    def gather(self, flat: Tensor, cuts: Sequence[int], what: str) -> Pending:
        return self.expect(flat, cuts, what)()

    def expect(self, flat: Tensor, cuts: Sequence[int], what: str) -> Callable[[], Pending]:
        group = self.group
        own = flat[cuts[group.rank] : cuts[group.rank + 1]]
        arrivals = [
            group.receive(flat[cuts[peer] : cuts[peer + 1]], peer, PARTS, what)
            for peer in group.peers()
            if cuts[peer] < cuts[peer + 1]
        ]
        return lambda: Pending(
            arrivals + [group.send(own, p, PARTS, what) for p in group.peers() if len(own)]
        )
