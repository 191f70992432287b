"""From one parameter's entry in a state dict, whole or portable, to what its bucket's optimizer takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.errors import CheckpointError
from distopt.functional.rules import MomentumRule, Rule
from distopt.kernels.muon import ROW_VARIANCE
from distopt.meta import STAGE_STATE
from distopt.plan import MASTER
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.tensors import as_real
from distopt.runtime.setup.inventory import Inventory
from distopt.runtime.shard import MOMENTUM, PACKED, SHARD, Shard
from distopt.runtime.state.param_state import SAME_BUILD, ParamState

# Its own `state_dict` moves a parameter's tensors under this key, and its `load_state_dict` moves them back.
_BITSANDBYTES = "__bnb_optimizer_quant_state__"


def fit(given: Entry, state: ParamState, group: Mapping[str, Any], rule: Rule | None) -> Entry:
    """Changes nothing, and raises if the entry does not fit."""
    spec, entry, flat = state.spec, _unpacked(state, given), set(STAGE_STATE)
    if rule is not None:
        flat |= rule.state(group).keys()
        entry = _for_rule(rule, spec.name, entry, flat)
        flat.add(MOMENTUM)
    elif any(isinstance(value, Shard) for key, value in entry.items() if key not in STAGE_STATE):
        raise CheckpointError(f"The state of {spec.name} is from another kind of optimizer. {SAME_BUILD}")
    elif isinstance(entry.get(MASTER), Tensor):
        entry = state.narrowed(entry, entry[MASTER].dtype)
    flat &= entry.keys()
    for key in flat:
        found = tuple(entry[key].shape) if isinstance(entry[key], Tensor) else type(entry[key]).__name__
        if found != (shape := tuple(state.of(key).param.shape)):
            raise CheckpointError(
                f"The {key} of {spec.name} is {found} in the state dict, and should have the shape "
                f"{shape}. {SAME_BUILD}"
            )
    if any(isinstance(entry[key], Shard) for key in flat):
        entry |= {key: _own_range(entry[key], state.of(key)) for key in flat}
        entry[SHARD] = state.extent
    return entry


def _not_ours(name: str) -> CheckpointError:
    return CheckpointError(
        f"The state of {name} is a shard from another rank or another plan. Load each rank's own state dict "
        "under the same strategy and world size, or save state_dict(), which loads anywhere."
    )


def _unpacked(state: ParamState, entry: Entry) -> Entry:
    name = state.spec.name
    if len(entry) == 1 and isinstance(inner := next(iter(entry.values())), dict):
        key = str(next(iter(entry)))
        if key.startswith("rank") and key[4:].isdigit():
            if key != state.rank_key:
                raise _not_ours(name)
            entry = inner
    packed, entry = entry.get(PACKED), entry | entry.get(_BITSANDBYTES, {})
    entry = {key: value for key, value in entry.items() if key not in (SHARD, PACKED, _BITSANDBYTES)}
    # `set_state_dict` may lay a whole state over the portable one that the optimizer has now.
    if packed is None or entry.keys() - STAGE_STATE:
        return entry
    if isinstance(packed, str):
        if state.extent.stop and state.spec.cost:
            raise CheckpointError(
                f"The state of {name} is in another rank's shard, since an earlier release has dealt Muon's "
                "matrices differently. Load the shards once into a subclass, `class Old(torch.optim.Muon): "
                "pass`, which is dealt as before. Then save its state_dict(), which loads anywhere."
            )
        if state.present if state.spec.joint else state.extent.stop:
            raise _not_ours(name)
        return entry
    return entry | packed[1]


def _for_rule(rule: Rule, name: str, entry: Entry, flat: set[str]) -> Entry:
    entry = rule.import_state(entry)
    tensors = [
        key for key, value in entry.items() if isinstance(value, Tensor) and key not in ("step", *STAGE_STATE)
    ]
    needed = flat - {*STAGE_STATE, "max_exp_avg_sq", ROW_VARIANCE}
    # SGD keeps its buffer while a scheduler holds the momentum at 0.
    if tensors and not (needed.issubset(tensors) if needed else tensors == [MOMENTUM]):
        raise CheckpointError(
            f"The state of {name} has {', '.join(tensors)}, which is not what {rule.name} keeps with these "
            "options. Load it into the kind of optimizer that saved it."
        )
    buffer = entry.get(MOMENTUM)
    if isinstance(rule, MomentumRule) and isinstance(buffer, Tensor) and not entry["step"]:
        # torch's SGD does not count, so a count that has passed through it is stale.
        entry["step"] += (buffer.local if isinstance(buffer, Shard) else buffer).any().to(entry["step"])
    return entry


def _own_range(shard: Tensor, state: ParamState) -> Tensor:
    param, like = state.param, state.adapter.like
    if not isinstance(shard, Shard):
        own = torch.empty_like(like, dtype=shard.dtype, device=shard.device).copy_(
            state.adapter.own_part(shard)
        )
        shard = Shard(own.as_strided([like.numel()], [1]), 0, (0, 0), like.shape, like.stride(), state.frame)
    extent, reals = state.extent, as_real(shard.local).reshape(-1)
    offset = extent.start - shard.start * (2 if shard.is_complex() else 1)
    if extent.stop and not (
        0 <= offset <= len(reals) - (extent.stop - extent.start)
        and (shard.is_complex(), shard.frame, shard.like.shape)
        == (param.is_complex(), state.frame, like.shape)
        and all(
            size == 1 or a == b
            for size, a, b in zip(like.shape, like.stride(), shard.like.stride(), strict=True)
        )
    ):
        raise _not_ours(state.spec.name)
    return reals[offset : offset + extent.stop - extent.start] if extent.stop else reals[:0]


def overlaid(entry: Entry, loaded: Entry) -> Entry:
    """`dcp.load` fills tensors in place, but puts all else under the text of an entry's number."""
    if loaded is entry:
        return dict(entry)
    return {**entry} | {
        key: overlaid(entry[key], value) if type(value) is type(entry.get(key)) is dict else value
        for key, value in loaded.items()
    }


def set_groups(inventory: Inventory, merged: Sequence[Entry]) -> None:
    """In place, since schedulers and the user's own optimizer share the dicts, and a tensor in them."""
    for group, values in zip(inventory.groups, merged, strict=True):
        for key in group.keys() - values.keys():
            del group[key]
        for key, value in values.items():
            now: Any = group.get(key)
            alike = isinstance(now, Tensor) and isinstance(value, Tensor) and now.dtype == value.dtype
            group[key] = now.copy_(value) if alike and now.shape == value.shape else value
