"""The two layouts of a state dict.

*Whole* is torch.optim's. *Portable* is for a shard and for torch.distributed.checkpoint, which takes plain
tensors under one key for replicas, and fills only the keys that a fresh optimizer has. So its keys depend
neither on the sharding nor on how far training has come.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distopt._compat.dtensor import is_dtensor
from distopt.functional.rules import Rule
from distopt.kernels.coded import plain
from distopt.kernels.muon import ROW_VARIANCE
from distopt.meta import STAGE_STATE
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.tensors import with_own_storage
from distopt.runtime.shard import PACKED, Mark, Shard
from distopt.runtime.state.param_state import ParamState

PROGRESS = "distopt"
"""The key of a state dict that holds the update count and the stages' own state."""


def whole_entry(
    entry: Entry, param: Tensor, group: Mapping[str, Any], rule: Rule | None, counted: bool = False
) -> Entry:
    """One parameter's whole state, as torch.optim has it."""
    entry = {key: plain(value) for key, value in entry.items()}
    if rule is None or not entry:
        # An optimizer makes its state only where the entry is empty.
        idle = entry.keys() <= STAGE_STATE and all(
            x.isnan().all() or (not is_dtensor(param) and torch.equal(x, param.detach().to(x)))
            for x in entry.values()
        )
        return {} if idle else entry
    entry["step"] = entry["step"].to("cpu", copy=True)
    missing = {name: fill for name, fill in rule.state(group).items() if name not in entry}
    if missing:
        # A frozen parameter has no state yet. torch's Adagrad expects one; the others make it when needed.
        if rule.name != "adagrad":
            return rule.export_state(entry, counted) if missing.keys() == {ROW_VARIANCE} else {}
        value = {name: complex(fill, fill) if param.is_complex() else fill for name, fill in missing.items()}
        entry |= {name: _full_like(param, fill) for name, fill in value.items()}
    return rule.export_state(entry, counted)


def _full_like(param: Tensor, fill: complex) -> Tensor:
    if is_dtensor(param):
        return torch.full(param.shape, fill, dtype=param.dtype, device="cpu")
    return torch.full_like(param, fill)


def loose_state(progress: Mapping[str, Any]) -> dict[Any, Any]:
    """What a single unknown optimizer keeps in its state for no parameter, for torch.optim's layout."""
    counters = progress.get("counters", ())
    return dict(counters[0].get("state", {})) if len(counters) == 1 else {}


def portable(state: ParamState, flat: dict[str, Tensor], rest: Entry, drifts: bool) -> Entry:
    """With `drifts`, each rank's entry is under a key of its own."""
    own = {key: flat[key].view(state.adapter.like.shape) for key in flat if key in state.by_element}
    flat, rest = {key: one for key, one in flat.items() if key not in own}, own | rest
    entry: Entry = {key: _described(state.of(key), plain(tensor)) for key, tensor in flat.items()}
    if not state.known:
        # A tuple is saved as one value, so a fresh optimizer has its key.
        entry[PACKED] = (Mark("state"), rest) if state.present or state.writes() else Mark("on another rank")
    elif flat or state.param.requires_grad:
        entry["step"] = torch.as_tensor(rest.get("step", 0.0)).to("cpu", copy=True)
    return {state.rank_key: entry} if state.per_rank or state.namesake or drifts else entry


def _described(state: ParamState, flat: Tensor) -> Tensor:
    param, adapter = state.param, state.adapter
    if not param.numel():
        return flat.new_empty(param.shape, dtype=flat.dtype.to_complex() if adapter.complex else flat.dtype)
    if not (state.sharded or state.frame):
        return with_own_storage(adapter.view(flat))
    return as_shard(state, with_own_storage(adapter.locate(flat, 0)[0]))


def as_shard(state: ParamState, elements: Tensor) -> Shard:
    """Of this rank's elements of one of the flat tensors."""
    (low, high), reals, like = state.owned(), 2 if state.adapter.complex else 1, state.adapter.like
    start = state.extent.start // reals
    owns = (low // reals, high // reals) if low < high else (start, start)
    return Shard(elements, start, owns, like.shape, like.stride(), state.frame)
