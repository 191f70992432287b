"""The optimizer's state by parameter: shown, gathered on one rank, and loaded."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.errors import CheckpointError, DistoptError
from distopt.runtime.bucket import Bucket
from distopt.runtime.flat import FlatUpdater
from distopt.runtime.header import Op
from distopt.runtime.hyper import Hyper
from distopt.runtime.imports import SAME_BUILD, Entry, fit
from distopt.runtime.memory import Form
from distopt.runtime.pipeline import Pipeline
from distopt.runtime.shard import MASTER, SHARD
from distopt.runtime.update import Outcome
from distopt.runtime.updater import Updater

PROGRESS = "distopt"
"""The key of a state dict that holds the update count and the stages' own state."""
ADDED = "added_options"


def slots(buckets: Sequence[Bucket]) -> Iterator[tuple[Bucket, Updater, int, Tensor]]:
    for bucket in buckets:
        for slot, param in enumerate(bucket.params) if bucket.updater is not None else ():
            assert bucket.updater is not None
            yield bucket, bucket.updater, slot, param


def entries(pipeline: Pipeline) -> dict[Tensor, Entry]:
    """An entry for every parameter of the optimizer, with this rank's live tensors."""
    result: dict[Tensor, Entry] = {
        param: {} for group in pipeline.inventory.groups for param in group["params"]
    }
    result.update((param, updater.entry(slot)) for _, updater, slot, param in slots(pipeline.buckets))
    return result


def complete(pipeline: Pipeline) -> None:
    """Make now the state that the next update would make first: of a thawed layer, or for a new momentum."""
    hyper = Hyper(pipeline.inventory.groups, pipeline.inventory.rules)
    for bucket in pipeline.window.optimized:
        assert bucket.updater is not None
        if not bucket.plan.frozen or any(param.requires_grad for param in bucket.params):
            bucket.updater.make_masters()
            if isinstance(bucket.updater, FlatUpdater):
                bucket.updater.allocate(hyper.states)


def split(updater: Updater, slot: int) -> tuple[dict[str, Tensor], Entry]:
    """A slot's state: this rank's range of each flat buffer, and what is never cut."""
    entry = updater.entry(slot)
    entry.pop(SHARD, None)
    held = dict(updater.state) if isinstance(updater, FlatUpdater) else {}
    if updater.masters is not None:
        held[MASTER] = updater.masters
    buffers = {key: updater.part(held[key], slot) for key in entry if key in held}
    return buffers, {key: value for key, value in entry.items() if key not in held}


def owned(updater: Updater, slot: int) -> tuple[int, int]:
    """The range of a slot's reals that this rank owns. If there is none, it may end before it starts."""
    if updater.site.position != updater.site.rank:
        return 0, 0  # It has a copy of what the first group owns.
    _, first, last = updater.plan.slots[slot]
    low, high = updater.plan.owned(updater.site.rank)
    return max(low, first) - first, min(high, last) - first


def writes(updater: Updater, slot: int) -> bool:
    """Whether this rank is the one to save a slot that is never cut. Only mirrors keep an empty one."""
    low, high = owned(updater, slot)
    site = updater.site
    return low < high if updater.specs[slot].numel else site.rank == min(site.policy.mirrors, default=0)


def elements(flat: Tensor, start: int, param: Tensor) -> tuple[Tensor, int, Tensor]:
    """A range of reals as one of the parameter's own elements, with a tensor that has their memory order."""
    like = torch.empty_like(param, device="meta")
    if not param.is_complex():
        return flat, start, like
    return (flat if len(flat) else flat.new_empty(0)).view(flat.dtype.to_complex()), start // 2, like


def require_closed_window(pipeline: Pipeline, action: str) -> None:
    if pipeline.window.settled is not None:
        raise CheckpointError(f"The update has begun during backward. Call step() before {action}.")
    if pipeline.window.micro_batches:
        raise CheckpointError(
            "An accumulation window is open, and its gradients are no part of the state. Before "
            f"{action}, wait for `optimizer.last_step.window_closed`, or call optimizer.flush()."
        )


def consolidate(pipeline: Pipeline, root: int) -> dict[Tensor, Entry] | None:
    """The whole state on `root`, in host memory, gathered a bucket at a time."""
    site = pipeline.site
    pipeline.meet(Op.CONSOLIDATE)
    whole = entries(pipeline)
    with site.all_or_nothing():
        for bucket in pipeline.window.optimized:
            gathers = bucket.plan.sharded and root not in site.policy.mirrors
            if not gathers and site.rank != root:
                continue
            params = bucket.params if not gathers or site.position == site.rank else ()
            own = [{key: _on_host(value) for key, value in whole[param].items()} for param in params]
            parts = site.control.collect(own, root, f"the state of {bucket.label}") if gathers else [own]
            parts = parts[: site.policy.owners]
            for slot, param in enumerate(bucket.params) if site.rank == root else ():
                whole[param] = _join(
                    [part[slot] for part in parts], bucket.forms[slot], bucket.specs[slot].states
                )
    return whole if site.rank == root else None


def _on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def _join(parts: Sequence[Entry], form: Form, states: int | None) -> Entry:
    for part in parts:
        if SHARD not in part:
            return part
    holders = [part for part in parts if part[SHARD].stop] or parts[:1]
    entry = {key: value for key, value in holders[0].items() if key != SHARD}
    # An unknown optimizer's own tensors are whole already.
    for key in entry.keys() - {"step"} if states is not None else entry.keys() & {MASTER}:
        entry[key] = form.view(torch.cat([part[key] for part in holders]))
    return entry


def adopt(pipeline: Pipeline, buckets: Sequence[Bucket]) -> None:
    """Move what state the user's optimizers have for these buckets into them."""
    inventory = pipeline.inventory
    given = {param: entry for optimizer in inventory.optimizers for param, entry in optimizer.state.items()}
    imported = _imported(pipeline, buckets, given, inventory.groups)
    _write(pipeline, buckets, imported)
    if not inventory.cohort:
        resume(pipeline, {"update_count": _most_steps(pipeline, imported)})
    for optimizer in inventory.optimizers:
        optimizer.state.clear()


def load(pipeline: Pipeline, state_dict: Mapping[str, Any]) -> None:
    """Take a whole state dict, or this rank's own shard. Nothing changes unless all of it fits."""
    pipeline.settle()
    require_closed_window(pipeline, "load_state_dict()")
    groups = pipeline.inventory.groups
    try:
        saved, states = list(state_dict["param_groups"]), dict(state_dict["state"])
        keys = [list(group["params"]) for group in saved]
    except (KeyError, TypeError, ValueError, IndexError):
        raise CheckpointError(
            "This is not an optimizer's state dict. Pass what state_dict() returned."
        ) from None
    ours, theirs = [len(group["params"]) for group in groups], list(map(len, keys))
    if ours != theirs:
        raise CheckpointError(
            f"The state dict has groups of {theirs} parameters, and this optimizer of {ours}. {SAME_BUILD}"
        )
    given = {
        param: _overlaid(states.get(key) or {}, states.get(str(key)) or {})
        for group, names in zip(groups, keys, strict=True)
        for param, key in zip(group["params"], names, strict=True)
    }
    if added := (saved[0].get(PROGRESS) or {}).get(ADDED):
        saved = [options | group for options, group in zip(added, saved, strict=True)]
    merged = merge_groups(pipeline, saved)
    imported = _imported(pipeline, pipeline.buckets, given, merged)
    values = state_dict.get(PROGRESS)
    if not values:
        # What came in a group may be stale: a plain optimizer keeps it there, and does not count on.
        values = dict(saved[0].get(PROGRESS) or {})
        if None not in pipeline.inventory.rules or not values.get("update_count"):
            values["update_count"] = max(values.get("update_count", 0), _most_steps(pipeline, imported))
    require_same_momentum(pipeline, saved, merged, values)
    known = {form for names in keys for key in names for form in (key, str(key))}
    loose = {key: value for key, value in states.items() if key not in known}
    if loose and pipeline.twins and len(pipeline.inventory.optimizers) == 1:
        # torch.optim saves what an optimizer keeps for no parameter beside the parameters' entries.
        (counters,) = values.get("counters") or progress(pipeline)["counters"]
        values = {**values, "counters": (counters | {"state": copy.deepcopy(loose)},)}
    with pipeline.site.all_or_nothing():
        set_groups(pipeline, merged)
        _write(pipeline, pipeline.buckets, imported)
        resume(pipeline, values)


def _overlaid(entry: Entry, loaded: Entry) -> Entry:
    """`dcp.load` fills tensors in place, but puts all else under the text of an entry's number."""
    return {**entry} | {
        key: _overlaid(entry[key], value) if type(value) is type(entry.get(key)) is dict else value
        for key, value in (loaded.items() if loaded is not entry else ())
    }


def merge_groups(pipeline: Pipeline, saved: Sequence[Mapping[str, Any]]) -> list[Entry]:
    """The groups as they will be with the saved options. Raises if those do not fit."""
    inventory, merged = pipeline.inventory, []
    for index, (group, old, rule) in enumerate(zip(inventory.groups, saved, inventory.rules, strict=True)):
        options = {key: value for key, value in old.items() if key not in ("params", PROGRESS)}
        merged.append(group | copy.deepcopy(options))
        if rule is None and "step" not in old:
            merged[-1].pop("step", None)  # Some optimizers count in their groups, from their first step on.
        try:
            if rule is not None:
                rule.validate(merged[-1])
        except DistoptError as error:
            raise CheckpointError(f"Group {index} of the saved state does not fit: {error}") from None
    return merged


def _lars_scales_momentum(pipeline: Pipeline) -> bool:
    sgd = any(rule and rule.name == "sgd" for rule in pipeline.inventory.rules)
    return sgd and bool(pipeline.site.chain.job.having("lars.lr_in_momentum"))


def require_same_momentum(
    pipeline: Pipeline, saved: Sequence[Mapping[str, Any]], merged: Sequence[Entry], values: Mapping[str, Any]
) -> None:
    """LARS may keep the learning rate inside the buffer, and SGD does not. Their buffers look alike."""
    for index, (old, group, rule) in enumerate(zip(saved, merged, pipeline.inventory.rules, strict=True)):
        if rule is None or not values["update_count"] or "momentum_buffer" not in rule.state(group):
            continue
        trust = rule.trust(group)
        ours = _lars_scales_momentum(pipeline) or bool(trust and trust.lr_in_momentum)
        theirs = bool(values.get("lr_in_momentum") or old.get("lr_in_momentum"))
        if ours != theirs:
            raise CheckpointError(
                f"The saved momentum of group {index} {'includes' if theirs else 'does not include'} the "
                f"learning rate, and this optimizer's {'does' if ours else 'does not'}. Load it "
                + ("under LARS with `lr_in_momentum` true." if theirs else "with `lr_in_momentum` false.")
            )


def set_groups(pipeline: Pipeline, merged: Sequence[Entry]) -> None:
    """In place, since schedulers and the user's own optimizer share the dicts, and a tensor in them."""
    for group, values in zip(pipeline.inventory.groups, merged, strict=True):
        for key in group.keys() - values.keys():
            del group[key]
        for key, value in values.items():
            now: Any = group.get(key)
            alike = isinstance(now, Tensor) and isinstance(value, Tensor) and now.dtype == value.dtype
            group[key] = now.copy_(value) if alike and now.shape == value.shape else value


def progress(pipeline: Pipeline) -> dict[str, Any]:
    """What a run depends on besides its parameters' state and its groups."""
    values = {"update_count": pipeline.update_count, **pipeline.site.chain.state_dict()}
    if _lars_scales_momentum(pipeline):
        values["lr_in_momentum"] = True
    if pipeline.twins:
        # The numbers that unknown optimizers count in their attributes. A tuple is saved as one value.
        counters: list[Entry] = [{} for _ in pipeline.inventory.optimizers]
        for twin in pipeline.twins:
            initial = vars(twin.original)
            counters[pipeline.inventory.optimizers.index(twin.original)] = {
                name: value for name, value in twin.counters().items() if initial.get(name) != value
            }
        values["counters"] = tuple(counters)
    return values


def resume(pipeline: Pipeline, values: Mapping[str, Any]) -> None:
    pipeline.site.update_count = int(values["update_count"])
    for stage in pipeline.site.chain.stages:
        stage.load_state_dict(values)
    counters = dict(enumerate(values.get("counters", ())))
    for twin in pipeline.twins if counters else ():
        twin.load(counters.get(pipeline.inventory.optimizers.index(twin.original), {}))
    pipeline.outcome = Outcome(None, pipeline.update_count, pipeline.reported_scale())


def _most_steps(pipeline: Pipeline, imported: Mapping[Tensor, Entry]) -> int:
    """The update count of a state that does not tell it. All ranks must arrive at the same."""
    steps = [imported[p].get("step") for bucket, _, _, p in slots(pipeline.buckets) if not bucket.plan.local]
    return max(
        (
            int(step)
            for step in steps
            if isinstance(step, int | float) or (isinstance(step, Tensor) and step.numel() == 1)
        ),
        default=0,
    )


def _imported(
    pipeline: Pipeline, buckets: Sequence[Bucket], given: Mapping[Tensor, Entry], groups: Sequence[Entry]
) -> dict[Tensor, Entry]:
    rules, result = pipeline.inventory.rules, {}
    for bucket, updater, slot, param in slots(buckets):
        group = bucket.specs[slot].group
        result[param] = fit(given.get(param, {}), updater, slot, param, groups[group], rules[group])
    return result


def _write(pipeline: Pipeline, buckets: Sequence[Bucket], imported: Mapping[Tensor, Entry]) -> None:
    hyper = Hyper(pipeline.inventory.groups, pipeline.inventory.rules)
    for bucket in buckets:
        if bucket.updater is not None:
            bucket.updater.load([imported[param] for param in bucket.params], hyper)
