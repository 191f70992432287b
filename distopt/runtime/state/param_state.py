"""One parameter's share of a bucket's state, as state dicts and checkpoints see it."""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt._compat.tensors import tree_map_with_path
from distopt.meta import STAGE_STATE
from distopt.runtime.buckets import parts
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.store import Entry, own_range
from distopt.runtime.core.boxes import Box, boxes
from distopt.runtime.core.hyperparams import Hyperparams
from distopt.runtime.shard import SHARD

SAME_BUILD = "Build the model and the optimizer as they were when the state was saved."


class ParamState:
    """Ranges here count the parameter's reals, in its memory order."""

    def __init__(self, bucket: OptimizedBucket, slot: int) -> None:
        self._bucket, self._store, self._slot, self._context = bucket, bucket.store, slot, bucket.context
        self.param, self.spec, self.adapter = bucket.params[slot], bucket.specs[slot], bucket.adapters[slot]
        self.known = self.spec.states is not None
        """distopt knows the rule. If not, the optimizer's own state is never cut."""
        self.sharded, self.scattered = bucket.plan.sharded, parts.is_scattered(bucket)
        self.per_rank = self.spec.local or bucket.optimizer.per_rank
        """Each rank has state of its own for it."""
        self.extent = self._store.extent(slot)
        """What this rank has state for."""
        self._width = 1
        self.by_element = bucket.optimizer.by_element
        self.present = bucket.optimizer.keeps(slot)
        self.spread, self._holders = self.spec.spread, bucket.holders
        self.frame = (
            (self.adapter.origin, tuple(self.param.shape)) if self.spread and self.spread.cut else None
        )
        self.namesake = self.spread is not None and not self.spread.cut
        self.rank_key = f"rank{self._context.control.group.ranks[self._context.namesake(self.spread)]}"
        """The key of a portable entry under which ranks keep state that others have other values of."""

    def dtype(self, name: str | None = None) -> torch.dtype:
        """Of one of the stages' tensors, or else of the optimizer's."""
        return self._store.dtype_of(name or "")

    def keeps(self, name: str) -> bool:
        """Whether this run has that tensor of a stage."""
        return name in self._store.stage_dtypes

    def of(self, name: str) -> "ParamState":
        """The same as one tensor of its state sees it. A sum for each row has other ranges and shape."""
        adapter, extent = self._store.geometry(name, self._slot)
        if adapter is self.adapter:
            return self
        other = copy.copy(self)
        other.param, other.adapter, other.extent, other._width = (
            adapter.param,
            adapter,
            extent,
            self.spec.row_width,
        )
        other.frame = self.frame and (adapter.origin, tuple(adapter.param.shape))
        return other

    def entry(self) -> Entry:
        return self._bucket.optimizer.entry(self._slot)

    def live(self, name: str) -> Tensor | None:
        """This rank's range of one of the flat tensors, if the parameter has that."""
        return self._store.field(name, self._slot) if self._bucket.optimizer.has(name, self._slot) else None

    def flat_names(self) -> set[str]:
        """The keys of an entry whose tensors lie in the store."""
        return {*self._store.of_optimizer, *self._store.of_stages}

    def split(self) -> tuple[dict[str, Tensor], Entry]:
        """The entry in two: this rank's range of each flat tensor, and what is never cut."""
        entry, held = self.entry(), self.flat_names()
        flat = {key: self._store.field(key, self._slot) for key in entry if key in held}
        flat |= {
            key: one.view(-1) for key, one in entry.items() if key in self.by_element and one is not None
        }
        return flat, {key: value for key, value in entry.items() if key not in flat and key != SHARD}

    def own_entry(self, entry: Entry) -> Entry:
        return self._bucket.optimizer.own_entry(self._slot, entry)

    def owned(self) -> tuple[int, int]:
        """The range that this rank owns. If there is none, it may end before it starts."""
        low, high = (0, 0) if self.adapter.repeats else parts.owned(self._bucket, self._slot)
        return low // self._width, high // self._width

    def own_range(self, whole: Tensor) -> Tensor:
        return own_range(self.adapter, self.extent, whole)

    def like_whole(self, real: torch.dtype) -> Tensor:
        """A meta tensor like all of one of the flat tensors, if this rank's reals have that dtype."""
        dtype = real.to_complex() if self.adapter.complex else real
        if self.frame:
            return torch.empty(self.frame[1], dtype=dtype, device="meta")
        return torch.empty_like(self.adapter.like, dtype=dtype)

    def edit(self, changed: Entry, removed: Collection[str], hyper: Hyperparams) -> None:
        self._bucket.optimizer.edit(self._slot, changed, removed, hyper)

    def boxes(self, flat: Tensor, limit: float = math.inf) -> list[Box]:
        """What this rank owns of one of the flat tensors, by its place in the whole parameter."""
        (low, high), start = self.owned(), self.extent.start
        found = (
            boxes(*self.adapter.locate(flat[low - start : high - start], low), limit) if low < high else ()
        )
        return [box.moved(self.adapter.origin) for box in found]

    def writes(self) -> bool:
        """Whether this rank is the one to save what is never cut. Only mirrors keep an empty parameter's."""
        if (gives := self._bucket.optimizer.gives(self._slot)) is not None:
            return gives
        low, high = self.owned()
        return (
            low < high
            if self.spec.numel
            else self._holders.rank == min(self._holders.ownership.mirrors, default=0)
        )

    def narrowed(self, entry: Entry, wide: torch.dtype | None) -> Entry:
        """Convert an unknown optimizer's state, saved beside masters of dtype `wide`, for this run."""
        if wide is None or wide.itemsize <= self.dtype().itemsize:
            return entry

        def narrow(path: Sequence[Any], value: Any) -> Any:
            own = not {"step", *STAGE_STATE}.isdisjoint(getattr(part, "key", None) for part in path)
            # A scalar beside a larger parameter, such as NAdam's `mu_product`, has a dtype of its own.
            follows = (
                isinstance(value, Tensor) and value.dtype == wide and (value.ndim or not self.param.ndim)
            )
            return value.to(self.dtype()) if follows and not own else value

        return tree_map_with_path(narrow, entry)


def states_of(buckets: Iterable[OptimizedBucket]) -> Iterator[ParamState]:
    return (ParamState(bucket, slot) for bucket in buckets for slot in range(len(bucket.params)))
