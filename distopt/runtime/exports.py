"""The two layouts of a state dict.

*Whole* is torch.optim's. *Portable* is for a shard and for torch.distributed.checkpoint, which takes plain
tensors under one key for replicas, and fills only the keys that a fresh optimizer has. So its keys depend
neither on the sharding nor on how far training has come.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distopt.functional.rules import Rule
from distopt.runtime import state
from distopt.runtime.imports import Entry
from distopt.runtime.pipeline import Pipeline
from distopt.runtime.shard import MASTER, PACKED, Mark, Shard, alone, rank_key
from distopt.runtime.updater import Updater


def whole(entry: Entry, param: Tensor, group: Mapping[str, Any], rule: Rule | None) -> Entry:
    """One parameter's whole state, as torch.optim has it."""
    entry = {key: _by_itself(value) if rule or key == MASTER else value for key, value in entry.items()}
    if rule is None or not entry:
        # An optimizer makes its state only where the entry is empty.
        idle = entry.keys() == {MASTER} and torch.equal(entry[MASTER], param.detach().to(entry[MASTER]))
        return {} if idle else entry
    entry["step"] = entry["step"].to("cpu", copy=True)
    missing = {name: fill for name, fill in rule.state(group).items() if name not in entry}
    if missing:
        # A frozen parameter has no state yet. torch's Adagrad expects one; the others make it when needed.
        if rule.name != "adagrad":
            return {}
        value = {name: complex(fill, fill) if param.is_complex() else fill for name, fill in missing.items()}
        entry |= {name: torch.full_like(param, fill) for name, fill in value.items()}
    return rule.export_state(entry)


def loose(progress: Mapping[str, Any]) -> dict[Any, Any]:
    """What a single unknown optimizer keeps in its state for no parameter, for torch.optim's layout."""
    counters = progress.get("counters", ())
    return dict(counters[0].get("state", {})) if len(counters) == 1 else {}


def _by_itself(value: Tensor) -> Tensor:
    # torch.save refuses views of one storage as real and as complex.
    return alone(value) if value.untyped_storage().nbytes() != value.nbytes else value


def portable(pipeline: Pipeline) -> dict[Tensor, Entry]:
    state.complete(pipeline)
    result = {}
    for bucket, updater, slot, param in state.slots(pipeline.buckets):
        buffers, rest = state.split(updater, slot)
        entry: Entry = {key: _described(updater, slot, param, flat) for key, flat in buffers.items()}
        if bucket.specs[slot].states is None:
            kept = not updater.partial or updater.extent(slot).stop or state.writes(updater, slot)
            # A tuple is saved as one value, so a fresh optimizer has its key.
            entry[PACKED] = (Mark("state"), rest) if kept else Mark("on another rank")
        elif buffers or param.requires_grad:
            entry["step"] = rest["step"].to("cpu", copy=True)
        apart = bucket.plan.local or pipeline.site.chain.job.having("local_sgd")
        result[param] = {rank_key(pipeline.site): entry} if apart else entry
    return result


def _described(updater: Updater, slot: int, param: Tensor, flat: Tensor) -> Tensor:
    form = updater.forms[slot]
    if not param.numel():
        return flat.new_empty(param.shape, dtype=flat.dtype.to_complex() if form.complex else flat.dtype)
    if not updater.plan.sharded:
        return alone(form.view(flat))
    local, start, like = state.elements(flat, updater.extent(slot).start, param)
    low, high = state.owned(updater, slot)
    owns = (low >> form.complex, high >> form.complex) if low < high else (start, start)
    return Shard(alone(local), start, owns, like.shape, like.stride())


def in_group(pipeline: Pipeline) -> Entry:
    """The progress again, if a run depends on it, since `get_state_dict` keeps only state and groups."""
    progress = state.progress(pipeline)
    if pipeline.twins:
        # An unknown optimizer may add keys to its groups, and a fresh one has none of those to be filled.
        inventory = pipeline.inventory
        given = [{"params", "param_names", *optimizer.defaults} for optimizer in inventory.optimizers]
        progress[state.ADDED] = tuple(
            {key: value for key, value in group.items() if key not in given[owner] and not callable(value)}
            for group, owner in zip(inventory.groups, inventory.owners, strict=True)
        )
    needed = progress.keys() != {"update_count"} or pipeline.site.chain.job.having("local_sgd")
    return {state.PROGRESS: progress} if needed else {}
