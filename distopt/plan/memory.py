"""How many bytes of state each rank holds, and where."""

import math
from collections.abc import Sequence

import numpy as np

from distopt.plan.layout import BucketPlan, ParamSpec, align
from distopt.plan.policy import Policy
from distopt.plan.storage import MASTER
from distopt.plan.wire import ITEM_BYTES

# Codes come with a scale of 4 bytes for every 32.
_FORMAT_BYTES = {"fp32": 4.0, "bf16": 2.0, "int8": 1 + 4 / 32}


def owned_lengths(bucket: BucketPlan, ranks: int) -> np.ndarray:
    """The length of each rank's part."""
    if isinstance(bucket.cuts, range):
        return np.full(ranks, bucket.cuts.step, dtype=np.int64)
    return _by_rank(np.diff(bucket.cuts), bucket, ranks)


def _by_rank(by_owner: np.ndarray, bucket: BucketPlan, ranks: int) -> np.ndarray:
    places = bucket.spread.places if bucket.spread else np.arange(ranks)
    return by_owner.take(places, mode="wrap")


class Memory:
    """A frozen bucket has no state yet."""

    def __init__(self, buckets: Sequence[BucketPlan], specs: Sequence[ParamSpec], policy: Policy) -> None:
        self._specs, self._size = specs, policy.ownership.size
        mirrors = np.isin(np.arange(self._size), list(policy.ownership.mirrors))
        on_hosts = np.array([residence.on_host for residence in policy.residences])
        on_device, on_host, self.unsharded = np.zeros(self._size), np.zeros(self._size), 0
        for bucket in buckets:
            if bucket.frozen or bucket.optimizer is None:
                continue
            whole, per_element = mirrors | (not bucket.sharded), self._per_element(bucket)
            held = np.where(whole, bucket.size, owned_lengths(bucket, self._size))
            owned, of_all = self._per_row(bucket)
            state, moved = (
                held * per_element + np.where(whole, of_all, owned),
                on_hosts & (not bucket.sparse),
            )
            on_device += np.where(moved, 0, state)
            pinned = held * (ITEM_BYTES[bucket.dtype] + ITEM_BYTES[bucket.state_dtype])
            on_host += np.where(moved, state + pinned, 0)
            last = bucket.slots[-1]
            size = (
                bucket.size
                if bucket.sparse
                else align(last.stop + specs[last.param].padding, bucket.alignment)
            )
            self.unsharded += round(size * per_element + of_all)
        self.on_device, self.on_host = (tuple(map(round, totals.tolist())) for totals in (on_device, on_host))

    def _per_element(self, bucket: BucketPlan) -> float:
        tensors = 0 if bucket.row_wise else max(self._specs[slot.param].states or 0 for slot in bucket.slots)
        of_stages = sum(
            2 if bucket.packed and name == MASTER else ITEM_BYTES[dtype]
            for name, dtype, _ in bucket.stage_state
        )
        return (
            tensors * _FORMAT_BYTES.get(bucket.state_format or "", ITEM_BYTES[bucket.state_dtype]) + of_stages
        )

    def _per_row(self, bucket: BucketPlan) -> tuple[np.ndarray | float, float]:
        """State with a number for each row: what each rank owns of it, and all of it."""
        specs = [self._specs[slot.param] for slot in bucket.slots]
        if not bucket.row_wise:
            return 0.0, 0.0
        row = max(4, ITEM_BYTES[bucket.dtype])
        sizes = [math.ceil(spec.numel / spec.row_width) * row for spec in specs]
        # Within a tensor it is spread evenly, so the bytes below each cut lie on a line.
        ends = np.cumsum(sizes)
        places = [place for slot in bucket.slots for place in (slot.start, slot.stop)]
        below = np.interp(bucket.cuts, places, np.stack([ends - sizes, ends], 1).ravel())
        return _by_rank(np.diff(below), bucket, self._size), float(ends[-1])
