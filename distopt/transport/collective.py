"""The back end's own collectives: for NCCL, and for any other.

Each collective is ordered after the work on the current stream, and `wait` orders that stream after it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distopt._compat.distributed import all_gather_single, reduce_scatter_single
from distopt.plan.ownership import few_owners
from distopt.transport.base import Pending, Transport
from distopt.transport.group import Group
from distopt.transport.spans import Range, Spans
from distopt.transport.steps import Steps

AVERAGING = {"nccl"}
"""These back ends can divide by the number of ranks as they add, which saves a pass over the data."""


def _even(cuts: Sequence[int]) -> bool:
    return isinstance(cuts, range)


def _parts(flat: Tensor, cuts: Sequence[int]) -> list[tuple[int, Tensor]] | None:
    """Each owner's part, or None if there are too many for a collective each."""
    owners = few_owners(cuts)
    return None if owners is None else [(owner, flat[cuts[owner] : cuts[owner + 1]]) for owner in owners]


class Collective(Transport):
    """Sums in the type that travels. Unequal parts take a collective each or, if many, an all-reduce."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.overlaps = group.backend != "gloo"

    def _weigh(self, flat: Tensor, factors: Sequence[float]) -> Any:
        """Returns the operation that completes the weighted sum."""
        group, factor = self.group, factors[self.group.rank]
        if factor == 0:
            flat.zero_()
        elif factor != 1:
            # NCCL rounds the factor to the type that travels.
            exact = flat.itemsize >= 4 or group.size.bit_count() == 1
            if group.backend in AVERAGING and exact and factors.count(1 / group.size) == group.size:
                return dist.ReduceOp.AVG
            flat.mul_(factor)
        return dist.ReduceOp.SUM

    def summing(
        self,
        data: Spans,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor | None,
        what: str,
        measured: Sequence[Range] = (),
    ) -> Steps[None]:
        group, flat = self.group, data.flat
        op = self._weigh(flat, factors)
        # NCCL allows the result to be the rank's own part of the input.
        result = flat[cuts[group.rank] : cuts[group.rank + 1]]
        if out is not None and _even(cuts):
            result = out if out.dtype == flat.dtype else result
            messages = [group.start(what, reduce_scatter_single, result, flat, op)]
        elif out is not None and (parts := _parts(flat, cuts)) is not None:
            messages = [group.start(what, dist.reduce, part, op=op, group_dst=owner) for owner, part in parts]
        else:
            messages = [group.start(what, dist.all_reduce, flat, op)] if flat.numel() else []
        yield
        Pending(messages).wait()
        if out is not None and result is not out:
            out.copy_(result)

    def gather(self, flat: Tensor, cuts: Sequence[int], what: str) -> Pending:
        group = self.group
        if _even(cuts):
            own = flat[cuts[group.rank] : cuts[group.rank + 1]]
            return Pending([group.start(what, all_gather_single, flat, own)])
        if (parts := _parts(flat, cuts)) is not None:
            return Pending(group.start(what, dist.broadcast, part, group_src=owner) for owner, part in parts)
        # As integers, a part keeps every bit when the other ranks' zeros are added to it.
        words = flat.new_zeros(-(-flat.nbytes // 8), dtype=torch.int64)
        whole, place = words.view(flat.dtype)[: len(flat)], slice(cuts[group.rank], cuts[group.rank + 1])
        whole[place] = flat[place]
        self.sum(words, what)
        flat.copy_(whole)
        return Pending()

    def summing_small(self, small: Tensor, what: str) -> Iterable[None]:
        if small.numel():
            self.group.start(what, dist.all_reduce, small).wait()
        return ()
