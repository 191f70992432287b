"""The steps that every bucket takes, under every timing and on every device:

    pack -> reduce -> observe -> [the verdict] -> edit -> count -> update -> follow -> gather

`BucketTasks` runs the first ones beside backward. The rest run where the rank's `Timing` says: there too, or
in `Updates`. Those two only put the steps in order, and all work on a bucket is here.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from distopt._compat.tensors import add_to_each
from distopt.runtime.buckets.bucket import Bucket, OptimizedBucket
from distopt.runtime.buckets.norms import SquaredNorms
from distopt.runtime.buckets.optimizer import Updated
from distopt.runtime.buckets.reducer import ReduceScale, Use
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.runtime.core.profiling import phased
from distopt.runtime.grads.pending_edits import make
from distopt.transport import Pending


def reducing(
    bucket: Bucket, grads: list[Any], unsent: Bits, scale: ReduceScale, use: Use, lane: int
) -> Iterator[None]:
    """The `Steps` that pack this rank's gradients, and sum all ranks'."""
    return phased("reduce", bucket.reducer.reducing(grads, unsent, scale, use, lane))


def observe(bucket: OptimizedBucket, sums: SquaredNorms, weight: float, used: Bits, solo: bool) -> None:
    """Add this rank's part of the bucket's squared norms, over a window of that sample weight."""
    copied = bucket.plan.spread is not None and bucket.plan.spread.averaged  # `GradNorms` divides those.
    if bucket.reducer.result(weight) is not None and (copied or bucket.counts_in_norm(solo)):
        bucket.reducer.add_squares(sums, bucket.norm_positions, used, solo)


class Passage:
    """One bucket's way from the verdict, which is in `args`, to new weights.

    Making it and `edit` need the bucket's reducer. After that, the reducer may begin the next window.
    """

    def __init__(self, bucket: OptimizedBucket, weight: float, used: Bits, args: UpdateArgs) -> None:
        self.bucket, self._used, self._args = bucket, used, args
        self._grad = bucket.reducer.result(weight)
        self._unsummed, bucket.reducer.unsummed = bucket.reducer.unsummed, None

    def edit(self) -> None:
        if self._args.edits:
            make(self._args.edits, self.bucket.reducer.editable(self.bucket.all_slots))

    def count(self) -> Tensor | None:
        if self._grad is None or not self._used:
            return None
        return self.bucket.optimizer.count(self._used, self._args.on(self.bucket.store.device))

    def updating(self) -> Iterator[None]:
        """The `Steps` that update, and let the stages follow."""
        # A kernel that also sums takes turns between two phases, and marks those itself.
        return self._updating() if self._unsummed else phased("update", self._updating())

    def _updating(self) -> Iterator[None]:
        for updated in (
            yield from self.bucket.updating(self._unsummed or self._grad, self._used, self._args)
        ):
            self._follow(updated)

    def _follow(self, updated: Updated) -> None:
        store, followers = updated.store, self.bucket.context.chain.bucket_followers
        if followers and len(store.of_stages) == len(store.stage_dtypes):  # Or it has always been frozen.
            store.start_from_weights()
            if not updated.reseeded:
                store.reseed_masters()
            for follow in followers:
                follow(store, self._args.on(store.device))

    def expect(self) -> None:
        """Optional, before the update: let the others' new weights arrive ahead of `gather`."""
        self.bucket.expect(self._grad, self._used, self._args.step)

    def gather(self) -> Pending | None:
        return self.bucket.gather(self._grad, self._used, self._args)


def count(passages: Sequence[Passage], args: UpdateArgs) -> None:
    """Count the update in these buckets, with one launch for all."""
    by_device = defaultdict(list)
    for passage in passages:
        if (steps := passage.count()) is not None:
            by_device[steps.device].append(steps)
    for device, counts in by_device.items():
        add_to_each(counts, args.on(device).applied)
