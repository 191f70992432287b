"""The back end's own collectives: for NCCL, and for any other.

Each collective is ordered after the work on the current stream, and `wait` orders that stream after it.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch.distributed as dist
from torch import Tensor

from distopt._compat.distributed import all_gather_single, reduce_scatter_single
from distopt.transport.base import Pending, Spans, Transport


def _even(cuts: Sequence[int]) -> bool:
    return isinstance(cuts, range)


def _parts(flat: Tensor, cuts: Sequence[int]) -> list[tuple[int, Tensor]]:
    return [(owner, flat[start:stop]) for owner, (start, stop) in enumerate(pairwise(cuts)) if start < stop]


class Collective(Transport):
    """Sums in the type that travels. Unequal parts take one collective per owner."""

    def _weigh(self, flat: Tensor, factors: Sequence[float]) -> None:
        factor = factors[self.group.rank]
        if factor == 0:
            flat.zero_()
        elif factor != 1:
            flat.mul_(factor)

    def reduce_scatter(
        self,
        flat: Tensor,
        cuts: Sequence[int],
        factors: Sequence[float],
        out: Tensor,
        what: str,
        spans: Spans = (),
    ) -> None:
        group = self.group
        self._weigh(flat, factors)
        own = flat[cuts[group.rank] : cuts[group.rank + 1]]
        if _even(cuts):
            # NCCL allows the result to be the rank's own part of the input.
            result = out if out.dtype == flat.dtype else own
            group.start(what, reduce_scatter_single, result, flat).wait()
        else:
            result = own
            Pending(
                group.start(what, dist.reduce, part, group_dst=owner) for owner, part in _parts(flat, cuts)
            ).wait()
        if result is not out:
            out.copy_(result)

    def all_reduce(
        self, flat: Tensor, cuts: Sequence[int], factors: Sequence[float], what: str, spans: Spans = ()
    ) -> None:
        self._weigh(flat, factors)
        self.sum(flat, what)

    def gather(self, flat: Tensor, cuts: Sequence[int], what: str) -> Pending:
        group = self.group
        if _even(cuts):
            own = flat[cuts[group.rank] : cuts[group.rank + 1]]
            return Pending([group.start(what, all_gather_single, flat, own)])
        return Pending(
            group.start(what, dist.broadcast, part, group_src=owner) for owner, part in _parts(flat, cuts)
        )

    def sum(self, small: Tensor, what: str) -> None:
        if small.numel():
            self.group.start(what, dist.all_reduce, small).wait()
