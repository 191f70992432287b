"""What a transport does to a flat buffer that is divided among the ranks at `cuts`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distopt.transport.group import Group
from distopt.transport.spans import Chunk, Range, Spans
from distopt.transport.steps import Steps, complete


class Awaitable(Protocol):
    def wait(self) -> None: ...


class Pending:
    def __init__(self, messages: Iterable[Awaitable] = ()) -> None:
        self.messages = list(messages)

    def wait(self) -> None:
        for message in self.messages:
            message.wait()


class Later:
    """Stands among messages for something that is left until it is waited for."""

    def __init__(self, action: Callable[[], object] | None = None) -> None:
        self._action = action

    def wait(self) -> None:
        action, self._action = self._action, None
        if action is not None:
            action()


class SharedWeights(NamedTuple):
    """One buffer, as this rank has it and as each of the others does."""

    own: Tensor
    others: list[Tensor]
    signal: Callable[[str], Pending]
    """Tells the others that this rank's writes are done. The result waits for theirs."""
    signal_late: Callable[[str], Pending]
    """One `signal` for all such calls, sent at the first wait. All ranks must wait at the same point."""


class Squares(NamedTuple):
    """The squared norms of some parts of a sum. They hold until the next sum of the same data."""

    ranges: np.ndarray
    """For each part, the position of the range in which it lies."""
    values: np.ndarray


class Sums(ABC):
    """As much of a `Transport` as a sum of gradients needs. A `Wire` may put its own around one.

    `factors` has each rank's weight in a sum. Where it is 0, that rank's buffer may hold anything.
    `what` names the data in error messages.
    """

    takes_spans = False
    """Whether the data to sum may have `loose` spans."""
    scatters = False
    """Whether it has `scatter`, which leaves the adding to the caller."""

    def reduce_scatter(
        self, data: Spans, cuts: Sequence[int], factors: Sequence[float], out: Tensor, what: str
    ) -> None:
        """Write the weighted sum of this rank's part to `out`, which may be wider. `data.flat` is spoiled."""
        complete(self.summing(data, cuts, factors, out, what))

    def all_reduce(self, data: Spans, cuts: Sequence[int], factors: Sequence[float], what: str) -> None:
        """Replace `data.flat` with the weighted sum, which has the same bits on every rank."""
        complete(self.summing(data, cuts, factors, None, what))

    @abstractmethod
    def summing(
        self,
        data: Spans,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor | None,
        what: str,
        measured: Sequence[Range] = (),
    ) -> Steps[list[Squares] | None]:
        """`reduce_scatter`, or without `out` `all_reduce`.

        With `measured`, only those ranges need be summed. If the pass that adds can also take the squared
        norms of this rank's parts of them, it returns those.
        """


class Transport(Sums):
    """All ranks make the same calls in the same order, one thread at a time."""

    in_flight = (16 << 20, 1)
    """How many bytes of gradients may wait for it, and how many buckets whatever their size."""
    overlaps = False
    """Whether several sums may be under way at one time."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def all_to_all(self, blocks: Tensor, cuts: Sequence[int], terms: Tensor, what: str) -> Awaitable:
        """Start to fill `terms` with each rank's rows of `blocks` for this one. `cuts` count those rows."""
        counts = [stop - start for start, stop in pairwise(cuts)]
        return self.exchange(blocks, counts, terms.flatten(0, 1), [terms.shape[1]] * len(terms), what)

    def exchange(
        self, sent: Tensor, counts: Sequence[int], received: Tensor, received_counts: Sequence[int], what: str
    ) -> Awaitable:
        """Start to send each rank its run of elements, and to receive one from each."""
        return self.group.start(what, dist.all_to_all_single, received, sent, received_counts, counts)

    def scatter(
        self, data: Spans, cuts: Sequence[int], factors: Sequence[float], what: str
    ) -> Iterator[Chunk]:
        """`reduce_scatter` without the sum, a chunk at a time. Take all chunks, and keep or write none."""
        raise NotImplementedError

    def replicate(self, buffers: Sequence[tuple[int, torch.dtype]]) -> list[SharedWeights] | None:
        """Collective. Zeroed buffers that all ranks can write to, or None if there can be none."""
        return None

    @abstractmethod
    def gather(self, flat: Tensor, cuts: Sequence[int], what: str) -> Pending:
        """Start to fill the parts of `flat` from their owners."""

    def expect(self, flat: Tensor, cuts: Sequence[int], what: str) -> Callable[[], Pending]:
        """A `gather` that the result starts, although the others' parts may be filled from now on.

        All ranks call this, and the results, for the same buffers in the same order.
        """
        return partial(self.gather, flat, cuts, what)

    def sum(self, small: Tensor, what: str) -> None:
        """Replace a few numbers with their sums, which have the same bits on every rank."""
        complete(self.summing_small(small, what))

    @abstractmethod
    def summing_small(self, small: Tensor, what: str) -> Iterable[None]:
        """`sum`, as `Steps` where a wait would hold up the host for a round trip."""

    def broadcast(self, flat: Tensor, source: int, what: str) -> Pending:
        cuts = [0] * (source + 1) + [flat.numel()] * (self.group.size - source)
        return self.gather(flat, cuts, what)

    def prime(self, device: torch.device) -> None:
        """NCCL connects at the first collective and holds up the host for that, which a hook must not do."""
        if self.group.backend != "gloo":
            with self.group.starting():
                self.sum(torch.zeros(1, device=device), "all ranks to connect")

    def abort(self) -> None:
        self.group.abort()

    def close(self) -> None:
        self.group.close()
