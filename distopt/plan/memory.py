"""How many bytes each rank holds beside the weights, and where."""

import math
from collections.abc import Sequence

import numpy as np

from distopt.plan.flow import Flow, staged_numel
from distopt.plan.layout import BucketPlan, ParamSpec, Setting, align
from distopt.plan.policy import Policy
from distopt.plan.schedule import Timing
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


def _as_pinned(nbytes: np.ndarray) -> np.ndarray:
    """torch rounds pinned memory up to a power of two."""
    return np.where(nbytes > 0, 2 ** np.ceil(np.log2(np.maximum(nbytes, 1))), 0)


class _Gradients:
    """What the reducers keep on the device, in a loop with one backward for each `step()`."""

    def __init__(self, policy: Policy, setting: Setting, flow: Flow, on_hosts: np.ndarray) -> None:
        on_gloo = 2 if setting.direct else 1  # Its collectives go one at a time.
        self._lanes = on_gloo if setting.backend == "gloo" else flow.lanes
        self._on_hosts, self._kernel_widens = on_hosts, setting.kernel_widens
        windows = (steps := np.array([one.steps for one in policy.accumulations])) > 1
        self._sums_locally = windows & np.array([not one.reduces(0) for one in policy.accumulations])
        self._adds = windows & ~self._sums_locally
        self._at_once = np.array([timing is Timing.BACKWARD for timing in policy.schedule.timings])
        self.totals = 1 + self._adds
        """A window keeps its earlier total, to which a discarded micro-batch returns."""
        self._before_last = self._adds * np.minimum(steps - 1, 2)
        self.kept = np.zeros(len(on_hosts))
        self._largest: dict[tuple[str, str, int], np.ndarray] = {}

    def _need(self, purpose: str, dtype: str, numel: np.ndarray | int, lanes: int = 1) -> None:
        key = (purpose, dtype, lanes)
        self._largest[key] = np.maximum(self._largest.get(key, 0), numel)

    def add(self, bucket: BucketPlan, held: np.ndarray, known: bool) -> None:
        dtype, staged = bucket.sum_dtype, staged_numel(bucket)
        length = held if bucket.consumed else np.full_like(held, bucket.size)
        moved = self._on_hosts & (bucket.optimizer is not None and known)
        passing = moved | self._at_once & bucket.consumed
        totals = np.where(moved, 0, np.where(passing, self._before_last, self.totals))
        wide = max(dtype, "float32", key=ITEM_BYTES.__getitem__)
        self.kept += totals * length * ITEM_BYTES[dtype] + self._sums_locally * bucket.size * ITEM_BYTES[wide]
        self._need("wire", bucket.wire_dtype, staged, self._lanes)
        self._need("sum", dtype, passing * length, self._lanes if bucket.portions == 1 else 0)
        if bucket.state_dtype != dtype and bucket.optimizer is not None and not self._kernel_widens:
            self._need("wide", bucket.state_dtype, held)
        self._need("earlier", dtype, (moved & self._adds) * length)
        self._need("mean", wide, self._sums_locally * (bucket.wire_dtype != wide) * (staged or bucket.size))

    def scratch(self) -> np.ndarray:
        """The sums of buckets that go in portions share one buffer, which has no lanes."""
        needs = (
            numel * ITEM_BYTES[dtype] * (lanes or 1) for (_, dtype, lanes), numel in self._largest.items()
        )
        return sum(needs, np.zeros_like(self.kept))


class Memory:
    """A frozen bucket has no state yet."""

    def __init__(
        self, buckets: Sequence[BucketPlan], specs: Sequence[ParamSpec], policy: Policy, setting: Setting
    ) -> None:
        self._specs, self._size = specs, policy.ownership.size
        mirrors = np.isin(np.arange(self._size), list(policy.ownership.mirrors))
        on_hosts = np.array([residence.on_host for residence in policy.residences])
        on_device, on_host, self.unsharded = np.zeros(self._size), np.zeros(self._size), 0
        gradients, pinned = _Gradients(policy, setting, Flow.of(buckets), on_hosts), np.zeros(self._size)
        for bucket in buckets:
            if bucket.frozen:
                continue
            whole, per_element = mirrors | (not bucket.sharded), self._per_element(bucket)
            held = np.where(whole, bucket.size, owned_lengths(bucket, self._size))
            known = specs[bucket.slots[0].param].states is not None
            if not bucket.sparse:
                gradients.add(bucket, held, known)
            if bucket.optimizer is None:
                continue
            owned, of_all = self._per_row(bucket)
            state, moved = (
                held * per_element + np.where(whole, of_all, owned),
                on_hosts & (known and not bucket.sparse),
            )
            on_device += np.where(moved, 0, state)
            on_host += np.where(moved, state, 0)
            weights, total = (
                _as_pinned(held * ITEM_BYTES[one]) for one in (bucket.dtype, bucket.state_dtype)
            )
            pinned += np.where(moved, weights + total * gradients.totals, 0)
            last = bucket.slots[-1]
            size = (
                bucket.size
                if bucket.sparse
                else align(last.stop + specs[last.param].padding, bucket.alignment)
            )
            self.unsharded += round(size * per_element + of_all)
        self.on_device, self.on_host, self.pinned, self.gradients, self.scratch = (
            tuple(map(round, totals.tolist()))
            for totals in (on_device, on_host + pinned, pinned, gradients.kept, gradients.scratch())
        )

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
        if not (bucket.row_wise or any(spec.row_states for spec in specs)):
            return 0.0, 0.0
        row = max(4, ITEM_BYTES[bucket.dtype])
        sizes = [math.ceil(spec.numel / spec.row_width) * row for spec in specs]
        # Within a tensor it is spread evenly, so the bytes below each cut lie on a line.
        ends = np.cumsum(sizes)
        places = [place for slot in bucket.slots for place in (slot.start, slot.stop)]
        below = np.interp(bucket.cuts, places, np.stack([ends - sizes, ends], 1).ravel())
        return _by_rank(np.diff(below), bucket, self._size), float(ends[-1])
