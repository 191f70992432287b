"""An unknown optimizer that treats each element by itself, on this rank's part of tensors that are cut.

Its tensors of the parameter's shape are saved and fetched in parts, like a known rule's. The rest of an
entry, such as a count, is the same on all ranks.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from distopt._compat.dispatch import Watching
from distopt._compat.stand_in import is_foreach
from distopt._compat.tensors import tensors_in
from distopt.errors import DistoptError
from distopt.runtime.buckets.optimizer_clone import is_torchs
from distopt.runtime.buckets.optimizer_generic import GenericBucketOptimizer
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.hyperparams import Hyperparams

WHOLE_TENSORS = "distopt_whole_tensors"
_MOVES = {"alias", "clone", "copy_", "detach", "fill_", "zero_", "_to_copy"}
_MEASURES = ("_foreach_norm", "_foreach_max", "_foreach_powsum")


def is_by_element(operator: Any, args: Any, kwargs: Any) -> bool:
    name = operator.overloadpacket.__name__
    if operator.namespace != "aten" or torch.Tag.nondeterministic_seeded in operator.tags:
        return operator.namespace == "profiler"
    if is_foreach(operator):
        return name not in _MEASURES
    plain = name in _MOVES or name.endswith("_like") or torch.Tag.pointwise in operator.tags
    return plain or not any(tensor.ndim for tensor in tensors_in((args, kwargs)))


class PiecewiseOptimizer(GenericBucketOptimizer):
    def watched(self) -> AbstractContextManager[Any]:
        """The probe has seen only a few steps, with the options that there were at first."""
        return nullcontext() if is_torchs(self.clone.original) else Watching(self._require_by_element)

    def _require_by_element(self, operator: Any, args: Any, kwargs: Any) -> None:
        if not is_by_element(operator, args, kwargs):
            raise DistoptError(
                f"{type(self.clone.original).__name__} has so far treated each element by itself, and so "
                f"runs on parts of the tensors. Now it calls {operator.overloadpacket.__name__}(), which "
                f"needs a whole one. Set `{WHOLE_TENSORS} = True` on it before wrap(). If another method "
                "than step() does this, do it in your loop instead, on the model's parameters."
            )

    @property
    def by_element(self) -> Collection[str]:
        return self.clone.habits.by_element or ()

    def gives(self, slot: int) -> bool:
        context, spread = self.context, self.plan.spread
        is_first_copy = context.ownership.drifts or not (spread and spread.places[context.rank])
        return is_first_copy and not any(self.store.adapters[slot].origin)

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
