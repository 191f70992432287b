"""How gradients pass through scratch memory on their way to the other ranks."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from distopt.plan.layout import BucketPlan, align
from distopt.plan.wire import ITEM_BYTES

# As parts of the whole gradient: what two lanes of scratch may take, and what may wait to be packed.
LANES_SHARE, WAITING_SHARE = 1 / 16, 1 / 32


class Portion(NamedTuple):
    """What one collective takes of a bucket: a like share of every owner's part."""

    cuts: Sequence[int]
    """In the buffer that travels. A `range` stays one, so even parts still take one reduce-scatter."""
    starts: Sequence[int]
    """Where each owner's share begins in the bucket."""


def portions_of(bucket: BucketPlan) -> list[Portion]:
    cuts, count = bucket.cuts, bucket.portions if bucket.staged else 1
    if count == 1:
        return [Portion(cuts, cuts[:-1])]
    if isinstance(cuts, range):
        step = align(-(-cuts.step // count), bucket.alignment)
        widths = ((offset, min(step, cuts.step - offset)) for offset in range(0, cuts.step, step))
        return [
            Portion(range(0, width * len(cuts), width), range(offset, bucket.size, cuts.step))
            for offset, width in widths
        ]
    steps = [
        (start, stop, align(-(-(stop - start) // count), bucket.alignment)) for start, stop in pairwise(cuts)
    ]
    edges = [[min(start + index * step, stop) for start, stop, step in steps] for index in range(count + 1)]
    return [
        Portion(list(accumulate(map(int.__sub__, stops, starts), initial=0)), starts)
        for starts, stops in pairwise(edges)
        if starts != stops
    ]


def staged_numel(bucket: BucketPlan) -> int:
    """What it needs of the scratch buffer into which gradients are packed."""
    return portions_of(bucket)[0].cuts[-1] if bucket.staged and not bucket.sparse else 0


class Flow(NamedTuple):
    """How far a stream that reduces may lag behind the model's. No host can tell how far it really does."""

    lanes: int
    """With two, a bucket is packed while the one before it travels."""
    nbytes: int
    buckets: int
    """Backward goes on while this many bytes of gradients wait to be packed, or else this many buckets."""

    @classmethod
    def of(cls, buckets: Sequence[BucketPlan]) -> "Flow":
        trained = [bucket for bucket in buckets if not (bucket.sparse or bucket.frozen or bucket.local)]
        whole, lane = sum(bucket.nbytes for bucket in trained), defaultdict[str, int](int)
        for bucket in trained:
            lane[bucket.wire_dtype] = max(lane[bucket.wire_dtype], staged_numel(bucket))
        lane_bytes = sum(numel * ITEM_BYTES[dtype] for dtype, numel in lane.items())
        lean = any(bucket.scatter for bucket in trained)
        two = not lean or 2 * lane_bytes <= whole * LANES_SHARE
        return cls(2 if two else 1, int(whole * WAITING_SHARE), 0 if lean else 2)
