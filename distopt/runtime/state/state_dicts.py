"""The forms in which the state is handed to the user: live, whole, this rank's shard, and a copy."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from distopt._compat.checkpoint import called_by_dcp
from distopt._compat.stand_in import StandIn
from distopt._compat.tensors import tree_map
from distopt.errors import CheckpointError
from distopt.runtime.buckets import stacks
from distopt.runtime.core.context import RankContext
from distopt.runtime.state.live_view import LiveView
from distopt.runtime.state.optimizer_state import OptimizerState
from distopt.runtime.state.param_state import ParamState


def _copy_on_host(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if isinstance(value, StandIn) and getattr(value.source, "value", None) is None:
        return value.on_host()
    return value.detach().to("cpu", copy=True)


class StateDicts:
    """It lasts as long as the optimizer. For the model's threads, while the worker is idle."""

    state: OptimizerState

    def __init__(self, context: RankContext) -> None:
        self._chain, self.view = context.chain, LiveView(context)
        self._copy: dict[Any, Any] | None = None

    def expire(self) -> None:
        """The state has changed, so a copy from `consolidate` is out of date."""
        self._copy = None

    def flush(self) -> bool:
        """Let the buckets have what the user has done to the state. Returns whether there was anything."""
        if not self.view.in_use:
            return False
        with torch.inference_mode(False), torch.no_grad():
            if edited := self.view.flush(self.state):
                self.expire()
        return edited

    def live(self, fixed: bool) -> dict[Any, Any]:
        if called_by_dcp():  # It only looks for keys, and later steps need not pay for that.
            return self.state.entries()
        return self.view.live(self.state, fixed)

    def whole(self) -> dict[str, Any]:
        """Unless torch.distributed.checkpoint is asking, and wants this rank's part."""
        wanted = called_by_dcp()
        if wanted and any(own.namesake for own in self.state.params()):
            warnings.warn(
                "torch.distributed.checkpoint takes the weights of all experts of one name for copies, and "
                "keeps only one. Use distopt.save() and distopt.load().",
                stacklevel=2,
            )
        if wanted and wanted.flat and (lost := self._chain.state_dict()):
            raise CheckpointError(
                f"With flatten_optimizer_state_dict, torch would not load this strategy's {', '.join(lost)}. "
                "Leave that option out, or use distopt.save()."
            )
        if wanted and not wanted.full:
            self.flush()
            return self._portable(self._for_any_layout)
        entries = self.view.whole(self.state) if self._copy is None else self._copy
        entries = self.state.restacked(entries, stacks.put_together)
        unmade = [] if wanted else self.state.yet_to_be_made()
        if unmade and self.view.is_edited(self.state):
            unmade = []
        return self.state.state_dict(entries, bool(wanted), unmade)

    def local(self) -> dict[str, Any]:
        partial = any(own.scattered or own.spread for own in self.state.params())
        return self._portable(self.view.as_edited(self.state)) if partial else self.whole()

    def _for_any_layout(self, state: ParamState) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """An unknown optimizer's entry is saved as one value, so the rank that writes that fetches it."""
        flat, rest = state.split()
        if not state.spec.piecewise:
            return flat, rest
        whole = self.view.handouts.entries([state])[state.param]
        flat = {key: one for key, one in flat.items() if key not in state.by_element}
        return flat, {key: one for key, one in whole.items() if key not in flat}

    def _portable(self, split: Callable[[ParamState], Any]) -> dict[str, Any]:
        with torch.inference_mode(False), torch.no_grad():
            entries = self.state.portable(split)
        for key, value in self.view.extras(self.state).items():
            entries[key] = entries[key] | value if isinstance(key, Tensor) else value
        return self.state.state_dict(entries, in_groups=True)

    def consolidate(self, here: bool) -> None:
        self.expire()
        if here:
            self._copy = {
                key: tree_map(_copy_on_host, one) for key, one in self.view.whole(self.state).items()
            }

    def load(self, state_dict: Mapping[str, Any]) -> None:
        self.view.load(self.state, state_dict)
        self.expire()

    # distopt's own checkpoints.

    def require_no_extras(self) -> None:
        for key, value in self.view.extras(self.state).items():
            name = next(iter(value)) if isinstance(key, Tensor) else key
            raise CheckpointError(
                f"optimizer.state has the key {name!r}, which is not the optimizer's own. A checkpoint has "
                "no place for that. Keep it in a dict that you pass as `extra`, or save state_dict()."
            )

    def before_load(self) -> None:
        """While the other ranks still serve the old state. The load may yet be refused."""
        extras = self.view.extras(self.state)
        self.view.let_go()
        self.view.entries.update(extras)
