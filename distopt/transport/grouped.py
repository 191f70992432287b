"""For `sharded.group_size`: every group of consecutive ranks divides a buffer at the same cuts."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from distopt.transport.base import Pending, Sums, Transport
from distopt.transport.group import Group
from distopt.transport.spans import Range, Spans
from distopt.transport.steps import Steps, complete

Connect = Callable[[Group], Transport]


@lru_cache(maxsize=256)
def _near_even(numel: int, parts: int, unit: int) -> tuple[int, ...]:
    return tuple(numel // unit * part // parts * unit for part in range(parts + 1))


class Grouped(Transport):
    """Sums `within` each group, and then each part `across` the ranks that have its position.

    `cuts` are by position in a group, and `factors` by rank. With `relay`, the parts that are gathered are
    those of the first group.
    """

    def __init__(self, group: Group, size: int, relay: bool, near: Connect, far: Connect) -> None:
        super().__init__(group)
        index, self.position = divmod(group.rank, size)
        self.members, self.relay = slice(index * size, (index + 1) * size), relay
        self.whole = far(group)
        self.within = near(group.part(self.members))
        self.across = far(group.part(slice(self.position, None, size)))
        self.takes_spans, self.overlaps = self.within.takes_spans, self.across.overlaps
        self._unfinished: Iterable[None] = ()
        self._ones = [1.0] * self.across.group.size

    def _own(self, flat: Tensor, cuts: Sequence[int]) -> Tensor:
        return flat[cuts[self.position] : cuts[self.position + 1]]

    def _finish_across(self) -> None:
        """One communicator's work must be ordered before another's starts. On a stream, the host goes on."""
        if self.group.backend != "gloo":
            complete(self._unfinished)

    def summing(
        self,
        data: Spans,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor | None,
        what: str,
        measured: Sequence[Range] = (),
    ) -> Steps[None]:
        return self.summing_with(self.across, 1, data, cuts, factors, out, what)

    def summing_with(
        self,
        across: Sums,
        unit: int,
        data: Spans,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor | None,
        what: str,
    ) -> Steps[None]:
        """`across` sums between the groups, and takes cuts at multiples of `unit`."""
        self._finish_across()
        # Between the groups, too, the part travels in the type of the data.
        part = out if out is not None and out.dtype == data.flat.dtype else self._own(data.flat, cuts)
        self.within.reduce_scatter(data, cuts, factors[self.members], part, what)
        even = _near_even(len(part), len(self._ones), unit)
        self._unfinished = across.summing(Spans.of(part), even, self._ones, None, what)
        yield from self._unfinished
        if out is None:
            self._finish_across()
            self.within.gather(data.flat, cuts, what).wait()
        elif part is not out:
            out.copy_(part)

    def gather(self, flat: Tensor, cuts: Sequence[int], what: str) -> Pending:
        """Cuts that have a part for every rank pay no heed to the groups."""
        self._finish_across()
        if len(cuts) > self.group.size:
            self.whole.gather(flat, cuts, what).wait()
            return Pending()
        if self.relay and len(own := self._own(flat, cuts)):
            self.across.broadcast(own, 0, what).wait()
        pending = self.within.gather(flat, cuts, what)
        if self.group.backend != "gloo":
            pending.wait()  # As in `_finish_across`.
        return pending

    def expect(self, flat: Tensor, cuts: Sequence[int], what: str) -> Callable[[], Pending]:
        ahead = self.group.backend == "gloo" and not self.relay
        return self.within.expect(flat, cuts, what) if ahead else super().expect(flat, cuts, what)

    def broadcast(self, flat: Tensor, source: int, what: str) -> Pending:
        return self.whole.broadcast(flat, source, what)

    def summing_small(self, small: Tensor, what: str) -> Iterable[None]:
        # A back end may add in another order in each group, and the groups would then drift apart.
        self._finish_across()
        return self.whole.summing_small(small, what)

    def prime(self, device: torch.device) -> None:
        for transport in (self.whole, self.within, self.across):
            transport.prime(device)

    def abort(self) -> None:
        # NCCL frees memory as it aborts, which waits for the kernels of the other communicators.
        threads = [threading.Thread(target=part.abort) for part in (self.whole, self.within, self.across)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def close(self) -> None:
        for transport in (self.whole, self.within, self.across):
            transport.close()
