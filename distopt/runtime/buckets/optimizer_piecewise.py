"""An unknown optimizer that treats each element by itself, on this rank's part of tensors that are cut.

Its tensors of the parameter's shape are saved and fetched in parts, like a known rule's. The rest of an
entry, such as a count, is the same on all ranks.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from distopt.runtime.buckets.optimizer_generic import GenericBucketOptimizer
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.hyperparams import Hyperparams


class PiecewiseOptimizer(GenericBucketOptimizer):
    @property
    def by_element(self) -> Collection[str]:
        return self.clone.habits.by_element or ()

    def gives(self, slot: int) -> bool:
        return not any(self.store.adapters[slot].origin) and (
            self.holders.counts or self.context.ownership.drifts
        )

    def own_entry(self, slot: int, entry: Mapping[str, Any]) -> Entry:
        """From one with whole tensors, or with this rank's parts in any shape."""
        adapter, own = self.store.adapters[slot], dict(entry)
        for key in own.keys() & self.by_element:
            if isinstance(value := own[key], Tensor):
                value = adapter.own_part(value) if value.shape == adapter.param.shape else value
                own[key] = value.detach().reshape(adapter.like.shape).clone()
        return own

    def load(self, entries: Sequence[Mapping[str, Any]], hyper: Hyperparams) -> None:
        super().load([self.own_entry(slot, entry) for slot, entry in enumerate(entries)], hyper)

    def edit(self, slot: int, changed: Entry, removed: Collection[str], hyper: Hyperparams) -> None:
        super().edit(slot, self.own_entry(slot, changed), removed, hyper)
