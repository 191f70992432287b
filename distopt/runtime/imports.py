"""From one parameter's entry in a state dict, whole or portable, to what its updater takes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distopt.errors import CheckpointError
from distopt.functional.rules import Rule
from distopt.runtime.memory import as_real
from distopt.runtime.shard import MASTER, MOMENTUM, PACKED, SHARD, Shard, rank_key
from distopt.runtime.updater import Updater

Entry = dict[str, Any]
SAME_BUILD = "Build the model and the optimizer as they were when the state was saved."


def fit(
    given: Entry, updater: Updater, slot: int, param: Tensor, group: Mapping[str, Any], rule: Rule | None
) -> Entry:
    """Changes nothing, and raises if the entry does not fit."""
    spec, entry, flat = updater.specs[slot], _unpacked(updater, slot, given), {MASTER}
    if rule is not None:
        flat |= rule.state(group).keys()
        entry = _for_rule(rule, spec.name, entry, flat)
        flat.add(MOMENTUM)
    elif any(isinstance(value, Shard) for key, value in entry.items() if key != MASTER):
        raise CheckpointError(f"The state of {spec.name} is from another kind of optimizer. {SAME_BUILD}")
    elif isinstance(entry.get(MASTER), Tensor):
        entry = narrowed(entry, entry[MASTER].dtype, updater, param)
    flat &= entry.keys()
    for key in flat:
        found = tuple(entry[key].shape) if isinstance(entry[key], Tensor) else type(entry[key]).__name__
        if found != spec.shape:
            raise CheckpointError(
                f"The {key} of {spec.name} is {found} in the state dict, and should have the shape "
                f"{spec.shape}. {SAME_BUILD}"
            )
    if any(isinstance(entry[key], Shard) for key in flat):
        entry |= {key: _own_range(entry[key], updater, slot, param) for key in flat}
        entry[SHARD] = updater.extent(slot)
    return entry


def narrowed(entry: Entry, wide: torch.dtype | None, updater: Updater, param: Tensor) -> Entry:
    """An unknown optimizer's state from a run with masters of dtype `wide`, for one that may have none."""
    if wide is None or wide.itemsize <= updater.dtype.itemsize:
        return entry

    def cast(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(cast, value))
        if type(value) is dict:
            return {key: item if key in ("step", MASTER) else cast(item) for key, item in value.items()}
        # A scalar beside a larger parameter, such as NAdam's `mu_product`, has a dtype of its own.
        follows = isinstance(value, Tensor) and value.dtype == wide and (value.ndim or not param.ndim)
        return value.to(updater.dtype) if follows else value

    return dict(cast(entry))


def _not_ours(name: str) -> CheckpointError:
    return CheckpointError(
        f"The state of {name} is a shard from another rank or another plan. Load each rank's own state dict "
        "under the same strategy and world size, save after consolidate_state_dict(), or use distopt.save()."
    )


def _unpacked(updater: Updater, slot: int, entry: Entry) -> Entry:
    name = updater.specs[slot].name
    if len(entry) == 1 and isinstance(inner := next(iter(entry.values())), dict):
        key = str(next(iter(entry)))
        if key.startswith("rank") and key[4:].isdigit():
            if key != rank_key(updater.site):
                raise _not_ours(name)
            entry = inner
    packed = entry.get(PACKED)
    entry = {key: value for key, value in entry.items() if key not in (SHARD, PACKED)}
    # `set_state_dict` may lay a whole state over the portable one that the optimizer has now.
    if packed is None or entry.keys() - {MASTER}:
        return entry
    if isinstance(packed, str):
        if updater.extent(slot).stop:
            raise _not_ours(name)
        return entry
    return entry | packed[1]


def _for_rule(rule: Rule, name: str, entry: Entry, flat: set[str]) -> Entry:
    entry = rule.import_state(entry)
    tensors = [
        key for key, value in entry.items() if isinstance(value, Tensor) and key not in ("step", MASTER)
    ]
    needed = flat - {MASTER, "max_exp_avg_sq"}
    # SGD keeps its buffer while a scheduler holds the momentum at 0.
    if tensors and not (needed.issubset(tensors) if needed else tensors == [MOMENTUM]):
        raise CheckpointError(
            f"The state of {name} has {', '.join(tensors)}, which is not what {rule.name} keeps with these "
            "options. Load it into the kind of optimizer that saved it."
        )
    buffer = entry.get(MOMENTUM)
    if rule.name == "sgd" and isinstance(buffer, Tensor) and not entry["step"]:
        # torch's SGD does not count, so a count that has passed through it is stale.
        entry["step"] += (buffer.local if isinstance(buffer, Shard) else buffer).any().to(entry["step"])
    return entry


def _own_range(shard: Tensor, updater: Updater, slot: int, param: Tensor) -> Tensor:
    like = torch.empty_like(param, device="meta")
    if not isinstance(shard, Shard):
        flat = torch.empty_like(param, dtype=shard.dtype).copy_(shard).as_strided([param.numel()], [1])
        shard = Shard(flat, 0, (0, 0), like.shape, like.stride())
    extent, reals = updater.extent(slot), as_real(shard.local).reshape(-1)
    offset = extent.start - (shard.start << shard.is_complex())
    if extent.stop and not (
        0 <= offset <= len(reals) - (extent.stop - extent.start)
        and shard.is_complex() == param.is_complex()
        and all(
            size == 1 or a == b for size, a, b in zip(like.shape, like.stride(), shard.stride(), strict=True)
        )
    ):
        raise _not_ours(updater.specs[slot].name)
    return reals[offset : offset + extent.stop - extent.start] if extent.stop else reals[:0]
