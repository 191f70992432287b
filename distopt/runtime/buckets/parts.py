"""Which elements of a parameter's gradient or state this rank sends to a rank that fetches all of it."""

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence

from torch import Tensor

from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.core.fetch import Part, Place


def is_scattered(bucket: OptimizedBucket) -> bool:
    """Whether a rank may need others for the whole."""
    return bucket.plan.sharded or bool(bucket.plan.spread and bucket.plan.spread.cut)


def asked(bucket: OptimizedBucket) -> int | None:
    """The one rank that this rank has to ask, or None for all."""
    return None if is_scattered(bucket) else bucket.context.rank


def owned(bucket: OptimizedBucket, slot: int) -> tuple[int, int]:
    """The range of a parameter's reals that this rank owns. If there is none, it may end before it starts."""
    if not bucket.holders.counts:
        return 0, 0  # It has a copy of what others own.
    _, first, last = bucket.plan.slots[slot]
    low, high = (first, last) if bucket.context.ownership.drifts else bucket.plan.owned(bucket.holders.rank)
    return max(low, first) - first, min(high, last) - first


def readers(bucket: OptimizedBucket) -> Container[int] | None:
    context, spread = bucket.context, bucket.plan.spread
    if spread and not spread.cut:
        return spread.holders(context.rank)
    if context.ownership.drifts and (batches := context.split.batches):
        return [rank for rank, own in enumerate(batches) if own == batches[context.rank]]
    return None


def part_of(bucket: OptimizedBucket, slot: int, held: Tensor, name: str = "") -> Part | None:
    """`held` has this rank's reals of the slot: of the store's tensor `name`, or else of the gradient."""
    store = bucket.store
    adapter, extent = store.geometry(name, slot) if name else (store.adapters[slot], store.extent(slot))
    low, high = extent.start, extent.stop
    if is_scattered(bucket):
        width = 1 if adapter is store.adapters[slot] else bucket.specs[slot].row_width
        low, high = (edge // width for edge in owned(bucket, slot))
    if low >= high or adapter.repeats:
        return None
    values, start, like = adapter.locate(held[low - extent.start : high - extent.start], low)
    return Part(values, Place(start, like.shape, like.stride(), adapter.origin), readers(bucket))


class LiveParts(Mapping[str, Mapping[Hashable, Part]]):
    """`Parts` that are looked up when they are asked for, on any thread."""

    def __init__(
        self,
        buckets: Sequence[OptimizedBucket],
        find: Callable[[OptimizedBucket, int], Mapping[Hashable, Part | None]],
    ) -> None:
        self._places = {spec.name: (one, slot) for one in buckets for slot, spec in enumerate(one.specs)}
        self._find = find

    def __getitem__(self, name: str) -> Mapping[Hashable, Part]:
        return {key: part for key, part in self._find(*self._places[name]).items() if part is not None}

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
