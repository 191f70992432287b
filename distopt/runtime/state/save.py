"""The two layouts of a state dict.

*Whole* is torch.optim's. *Portable* is for a shard and for torch.distributed.checkpoint, which takes plain
tensors under one key for replicas, and fills only the keys that a fresh optimizer has. So its keys depend
neither on the sharding nor on how far training has come.
"""

import copy
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distopt._compat.dtensor import is_dtensor
from distopt._compat.tensors import tree_map
from distopt.functional.rules import Rule
from distopt.kernels.coded import plain
from distopt.meta import STAGE_STATE
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.tensors import with_own_storage
from distopt.runtime.shard import PACKED, Box, Mark, Shard
from distopt.runtime.state.param_state import ParamState, states_of

PROGRESS = "distopt"
"""The key of a state dict that holds the update count and the stages' own state."""


def whole_entry(
    entry: Entry, param: Tensor, group: Mapping[str, Any], rule: Rule | None, counted: bool = False
) -> Entry:
    """One parameter's whole state, as torch.optim has it."""
    entry = {
        key: _by_itself(plain(value)) if rule or key in STAGE_STATE else value for key, value in entry.items()
    }
    if rule is None or not entry:
        # An optimizer makes its state only where the entry is empty.
        idle = entry.keys() <= STAGE_STATE and all(
            torch.equal(x, param.detach().to(x)) or x.isnan().all() for x in entry.values()
        )
        return {} if idle else entry
    entry["step"] = entry["step"].to("cpu", copy=True)
    missing = {name: fill for name, fill in rule.state(group).items() if name not in entry}
    if missing:
        # A frozen parameter has no state yet. torch's Adagrad expects one; the others make it when needed.
        if rule.name != "adagrad":
            return {}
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


def _by_itself(value: Tensor) -> Tensor:
    # torch.save refuses views of one storage as real and as complex.
    return with_own_storage(value) if value.untyped_storage().nbytes() != value.nbytes else value


def portable(state: ParamState, drifts: bool) -> Entry:
    """With `drifts`, each rank's entry is under a key of its own."""
    flat, rest = state.split()
    entry: Entry = {key: _described(state.of(key), plain(tensor)) for key, tensor in flat.items()}
    if not state.known:
        # A tuple is saved as one value, so a fresh optimizer has its key.
        entry[PACKED] = (Mark("state"), rest) if state.present or state.writes() else Mark("on another rank")
    elif flat or state.param.requires_grad:
        entry["step"] = rest["step"].to("cpu", copy=True)
    return {state.rank_key: entry} if state.per_rank or state.namesake or drifts else entry


def _described(state: ParamState, flat: Tensor) -> Tensor:
    param, adapter = state.param, state.adapter
    if not param.numel():
        return flat.new_empty(param.shape, dtype=flat.dtype.to_complex() if adapter.complex else flat.dtype)
    if not (state.sharded or state.frame):
        return with_own_storage(adapter.view(flat))
    local, start, like = adapter.locate(flat, state.extent.start)
    (low, high), reals = state.owned(), 2 if adapter.complex else 1
    owns = (low // reals, high // reals) if low < high else (start, start)
    return Shard(with_own_storage(local), start, owns, like.shape, like.stride(), state.frame)


def consolidated(context: RankContext, bucket: OptimizedBucket, root: int) -> dict[Tensor, Entry]:
    """Collective. On `root`, the whole state of a bucket's parameters, in host memory."""
    spread, states, rank = bucket.plan.spread, list(states_of([bucket])), context.rank
    if spread and spread.cut:
        sends = not context.ownership.drifts or context.split.batches[rank] == context.split.batches[root]
    elif bucket.plan.sharded and root not in context.ownership.mirrors:
        sends = not spread or rank in spread.holders(root)
    else:
        return {state.param: tree_map(_on_host, state.entry()) for state in states if rank == root}
    own = list(map(_owned, states)) if sends else []
    parts = context.control.collect(own, root, f"the state of {bucket.label}")
    if rank != root:
        return {}
    return {
        state.param: _whole(state, [part[slot] for part in parts if part])
        for slot, state in enumerate(states)
    }


class _Owned(NamedTuple):
    """What a rank owns of one parameter's state, as a checkpoint has it too."""

    boxes: dict[str, list[Box]]
    uncut: Entry


def _owned(state: ParamState) -> _Owned:
    flat, rest = state.split()
    boxes = {key: state.of(key).boxes(_on_host(tensor)) for key, tensor in flat.items()}
    return _Owned(boxes, tree_map(_on_host, rest) if state.writes() else {})


def _whole(state: ParamState, parts: Sequence[_Owned]) -> Entry:
    flat, rest = state.split()
    entry = next((part.uncut for part in parts if part.uncut), None) or tree_map(_on_host, rest)
    for key, tensor in flat.items():
        like = torch.empty(state.frame[1], device="meta") if state.frame else state.of(key).adapter.like
        dtype = tensor.dtype.to_complex() if state.adapter.complex else tensor.dtype
        entry[key] = torch.empty_like(like, dtype=dtype, device="cpu")
        for box in chain.from_iterable(part.boxes.get(key, ()) for part in parts):
            entry[key][box.slices].copy_(box.values)
    return entry


def _on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
