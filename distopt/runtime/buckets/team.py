"""Brings tensors of which the ranks have parts to one rank each, and the parts of the results back."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distopt.plan import Spread
from distopt.runtime.core.context import RankContext

Region = tuple[tuple[int, ...], tuple[int, ...]]
"""The index at which a rank's part begins, and its shape."""
Form = tuple[Sequence[int], torch.dtype]
_ALIGNMENT = 16


class Traveller(NamedTuple):
    """One tensor. It has the first `ndim` dimensions of the parameter `name`, and is cut like that."""

    name: str
    computer: int
    """The member of the team that gets it whole."""
    shape: Sequence[int]
    dtype: torch.dtype


class Team:
    """Its members make the same calls in the same order. Each starts a trip, and returns what ends it."""

    def __init__(
        self,
        context: RankContext,
        spread: Spread,
        members: Sequence[int],
        regions: Sequence[Mapping[str, Region]],
    ) -> None:
        """Collective. `regions` are by rank."""
        self._context, self._transport = context, context.among(members)
        self.rank, self._regions = list(members).index(context.rank), [regions[one] for one in members]
        self.size = len(members)
        # Of several copies, a computer takes the parts from the ranks that make up a whole with it.
        self._beside = [spread.places[one] == spread.places[context.rank] for one in members]
        # NCCL connects at the first use, and holds up the host for that.
        token = torch.zeros((), dtype=torch.uint8, device=context.device)
        self._start([[token]] * self.size, [[((), token.dtype)]] * self.size, "all ranks to connect")()

    def _slices(self, member: int, one: Traveller) -> tuple[slice, ...]:
        origin, shape = self._regions[member][one.name]
        return tuple(slice(at, at + size) for at, size, _ in zip(origin, shape, one.shape, strict=False))

    def _form(self, member: int, one: Traveller) -> Form:
        return self._regions[member][one.name][1][: len(one.shape)], one.dtype

    def _buffer(self, lists: Sequence[Sequence[Form]]) -> tuple[Tensor, list[int], list[list[Tensor]]]:
        """Bytes with room for such tensors, how many of them are each member's, and the rooms."""
        sizes = [[math.prod(shape) * dtype.itemsize for shape, dtype in own] for own in lists]
        padded = [[-(-size // _ALIGNMENT) * _ALIGNMENT for size in own] for own in sizes]
        counts = list(map(sum, padded))
        flat = torch.empty(sum(counts), dtype=torch.uint8, device=self._context.device)
        runs = iter(flat.split([size for own in padded for size in own]) if any(lists) else ())
        rooms = [
            [
                next(runs)[:size].view(dtype).view(tuple(shape))
                for (shape, dtype), size in zip(*pair, strict=True)
            ]
            for pair in zip(lists, sizes, strict=True)
        ]
        return flat, counts, rooms

    def _start(
        self, leaving: Sequence[Sequence[Tensor]], arriving: Sequence[Sequence[Form]], what: str
    ) -> Callable[[], list[list[Tensor]]]:
        sent, sent_counts, rooms = self._buffer([[(one.shape, one.dtype) for one in own] for own in leaving])
        for own, places in zip(leaving, rooms, strict=True):
            for part, place in zip(own, places, strict=True):
                place.copy_(part)
        received, counts, arrived = self._buffer(arriving)
        message = self._transport.exchange(sent, sent_counts, received, counts, what)

        def end() -> list[list[Tensor]]:
            with self._context.waiting():
                message.wait()
            return arrived

        return end

    def gather(
        self, travellers: Sequence[Traveller], parts: Sequence[Tensor], what: str
    ) -> Callable[[], list[Tensor]]:
        """The result gives the whole tensors that this rank computes, in order."""
        pairs, members = list(zip(travellers, parts, strict=True)), range(self.size)
        leaving = [[x for one, x in pairs if one.computer == to and self._beside[to]] for to in members]
        own = [one for one in travellers if one.computer == self.rank]
        arriving = [[self._form(of, one) for one in own if self._beside[of]] for of in members]
        arrive = self._start(leaving, arriving, what)

        def end() -> list[Tensor]:
            wholes = [
                torch.empty(tuple(one.shape), dtype=one.dtype, device=self._context.device) for one in own
            ]
            for member, arrived in enumerate(arrive()):
                for one, whole, part in zip(own, wholes, arrived, strict=False):
                    whole[self._slices(member, one)].copy_(part)
            return wholes

        return end

    def scatter(
        self, travellers: Sequence[Traveller], wholes: Sequence[Tensor], what: str
    ) -> Callable[[], list[Tensor]]:
        """`wholes` are those that this rank computes. The result gives its part of every traveller."""
        own, members = [one for one in travellers if one.computer == self.rank], range(self.size)
        wholes = [x.to(one.dtype) for one, x in zip(own, wholes, strict=True)]
        leaving = [[x[self._slices(to, one)] for one, x in zip(own, wholes, strict=True)] for to in members]
        arriving = [
            [self._form(self.rank, one) for one in travellers if one.computer == of] for of in members
        ]
        arrive = self._start(leaving, arriving, what)

        def end() -> list[Tensor]:
            arrived = list(map(iter, arrive()))
            return [next(arrived[one.computer]) for one in travellers]

        return end
