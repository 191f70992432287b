"""What a transport does to a flat buffer that is divided among the ranks at `cuts`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from distopt.transport.group import Group

Spans = Sequence[tuple[int, Tensor]]
"""Tensors that stand for a flat buffer from their offsets on. All ranks divide it alike."""


class Awaitable(Protocol):
    def wait(self) -> None: ...


class Pending:
    def __init__(self, messages: Iterable[Awaitable] = ()) -> None:
        self.messages = list(messages)

    def wait(self) -> None:
        for message in self.messages:
            message.wait()


class Transport(ABC):
    """All ranks make the same calls in the same order, one thread at a time.

    `factors` has each rank's weight in a sum. Where it is 0, that rank's buffer may hold anything.
    `what` names the data in error messages.
    """

    takes_spans = False
    """Whether the data to sum may be given as `spans`, which saves copying it into `flat` first."""
    overlaps = False
    """Whether `begin_sum` starts the transfers, and may be called once more before that sum is finished."""

    def __init__(self, group: Group) -> None:
        self.group = group

    @abstractmethod
    def reduce_scatter(
        self,
        flat: Tensor,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor,
        what: str,
        spans: Spans = (),
    ) -> None:
        """Write the weighted sum of this rank's part to `out`, which may be wider. `flat` is spoiled."""

    @abstractmethod
    def all_reduce(
        self, flat: Tensor, cuts: Sequence[int], factors: Sequence[float], what: str, spans: Spans = ()
    ) -> None:
        """Replace `flat` with the weighted sum, which has the same bits on every rank."""

    def begin_sum(
        self,
        flat: Tensor,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor | None,
        what: str,
        spans: Spans = (),
    ) -> Callable[[], None]:
        """`reduce_scatter`, or without `out` `all_reduce`. The result finishes it."""
        if out is None:
            return partial(self.all_reduce, flat, cuts, factors, what, spans)
        return partial(self.reduce_scatter, flat, cuts, factors, out, what, spans)

    @abstractmethod
    def gather(self, flat: Tensor, cuts: Sequence[int], what: str) -> Pending:
        """Start to fill the parts of `flat` from their owners."""

    def expect(self, flat: Tensor, cuts: Sequence[int], what: str) -> Callable[[], Pending]:
        """A `gather` that the result starts, although the others' parts may be filled from now on.

        Start these in their order, and before any other `gather`.
        """
        return partial(self.gather, flat, cuts, what)

    @abstractmethod
    def sum(self, small: Tensor, what: str) -> None:
        """Replace a few numbers with their sums, which have the same bits on every rank."""

    def broadcast(self, flat: Tensor, source: int, what: str) -> Pending:
        cuts = [0] * (source + 1) + [flat.numel()] * (self.group.size - source)
        return self.gather(flat, cuts, what)

    def prime(self, device: torch.device) -> None:
        """NCCL connects at the first collective and holds up the host for that, which a hook must not do."""
        if self.group.backend != "gloo":
            self.sum(torch.zeros(1, device=device), "all ranks to connect")

    def abort(self) -> None:
        self.group.abort()

    def close(self) -> None:
        self.group.close()
