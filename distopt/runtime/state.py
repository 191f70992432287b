"""The optimizer's state by parameter: shown, exported, gathered on one rank, and loaded."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.errors import CheckpointError, DistoptError
from distopt.functional.rules import Rule
from distopt.runtime.bucket import Bucket
from distopt.runtime.header import Op
from distopt.runtime.hyper import Hyper
from distopt.runtime.memory import Form
from distopt.runtime.pipeline import Pipeline
from distopt.runtime.shard import MASTER, SHARD
from distopt.runtime.update import Outcome
from distopt.runtime.updater import Updater

Entry = dict[str, Any]
PROGRESS = "distopt"
"""The key of a state dict that holds the update count and the stages' own state."""


def _slots(buckets: Sequence[Bucket]) -> Iterator[tuple[Bucket, Updater, int, Tensor]]:
    for bucket in buckets:
        for slot, param in enumerate(bucket.params) if bucket.updater is not None else ():
            assert bucket.updater is not None
            yield bucket, bucket.updater, slot, param


def entries(pipeline: Pipeline) -> dict[Tensor, Entry]:
    """An entry for every parameter of the optimizer, with this rank's live tensors."""
    result: dict[Tensor, Entry] = {
        param: {} for group in pipeline.inventory.groups for param in group["params"]
    }
    result.update((param, updater.entry(slot)) for _, updater, slot, param in _slots(pipeline.buckets))
    return result


def export(entry: Entry, param: Tensor, group: Mapping[str, Any], rule: Rule | None) -> Entry:
    """An entry in torch.optim's layout."""
    if rule is None or not entry:
        return dict(entry)
    entry = {**entry, "step": entry["step"].to("cpu", copy=True)}
    missing = {name: fill for name, fill in rule.state(group).items() if name not in entry}
    if missing and SHARD not in entry:
        # A frozen parameter has no state yet. torch's Adagrad expects one; the others make it when needed.
        if rule.name != "adagrad":
            return {}
        value = {name: complex(fill, fill) if param.is_complex() else fill for name, fill in missing.items()}
        entry |= {name: torch.full_like(param, fill) for name, fill in value.items()}
    return rule.export_state(entry)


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
            own = [{key: _on_host(value) for key, value in whole[param].items()} for param in bucket.params]
            parts = site.control.collect(own, root, f"the state of {bucket.label}") if gathers else [own]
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
    _write(pipeline, buckets, _imported(pipeline, buckets, given, inventory.groups))
    for optimizer in inventory.optimizers:
        optimizer.state.clear()


def load(pipeline: Pipeline, state_dict: Mapping[str, Any]) -> None:
    """Take a whole state dict, or this rank's own shard. Nothing changes unless all of it fits."""
    pipeline.settle()
    if pipeline.window.micro_batches or pipeline.window.settled:
        raise CheckpointError("An update is half done. Call step() or flush() before load_state_dict().")
    groups = pipeline.inventory.groups
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise CheckpointError("This is not an optimizer's state dict. Pass what state_dict() returned.")
    saved = state_dict["param_groups"]
    ours, theirs = ([len(group["params"]) for group in some] for some in (groups, saved))
    if ours != theirs:
        raise CheckpointError(
            f"The state dict has groups of {theirs} parameters, and this optimizer of {ours}. "
            "Build the optimizer as it was when the state was saved."
        )
    given: dict[Tensor, Entry] = {}
    merged = []
    for index, (group, old, rule) in enumerate(zip(groups, saved, pipeline.inventory.rules, strict=True)):
        given.update(
            (p, state_dict["state"].get(key, {}))
            for p, key in zip(group["params"], old["params"], strict=True)
        )
        merged.append(group | copy.deepcopy({key: value for key, value in old.items() if key != "params"}))
        try:
            if rule is not None:
                rule.validate(merged[-1])
        except DistoptError as error:
            raise CheckpointError(f"Group {index} of the state dict does not fit: {error}") from None
    imported = _imported(pipeline, pipeline.buckets, given, merged)
    with pipeline.site.all_or_nothing():
        # In place, since schedulers and the user's own optimizer share the dicts.
        for group, values in zip(groups, merged, strict=True):
            group.update(values)
        _write(pipeline, pipeline.buckets, imported)
        _resume(pipeline, state_dict.get(PROGRESS) or {"update_count": _most_steps(imported)})


def progress(pipeline: Pipeline) -> dict[str, Any]:
    return {"update_count": pipeline.update_count, **pipeline.site.chain.state_dict()}


def _most_steps(imported: Mapping[Tensor, Entry]) -> int:
    return max((int(entry["step"]) for entry in imported.values() if "step" in entry), default=0)


def _resume(pipeline: Pipeline, values: Mapping[str, Any]) -> None:
    pipeline.site.update_count = int(values["update_count"])
    for stage in pipeline.site.chain.stages:
        stage.load_state_dict(values)
    pipeline.outcome = Outcome(None, pipeline.update_count, pipeline.reported_scale())


def _imported(
    pipeline: Pipeline, buckets: Sequence[Bucket], given: Mapping[Tensor, Entry], groups: Sequence[Entry]
) -> dict[Tensor, Entry]:
    rules, result = pipeline.inventory.rules, {}
    for bucket, updater, slot, param in _slots(buckets):
        spec, entry = bucket.specs[slot], dict(given.get(param, {}))
        rule, extent = rules[spec.group], updater.extent(slot)
        if SHARD in entry and not (updater.partial and entry[SHARD] == extent):
            raise CheckpointError(
                f"The state of {spec.name} is a shard from another rank or another plan. Load each rank's own "
                "state dict under the same strategy and world size, or save after consolidate_state_dict()."
            )
        flat = {MASTER}
        if rule is not None:
            entry = rule.import_state(entry)
            flat |= rule.state(groups[spec.group]).keys()
            others = [
                key
                for key, value in entry.items()
                if isinstance(value, Tensor) and key not in (*flat, "step")
            ]
            if (
                others
                and not (flat - {MASTER}) & entry.keys()
                and others != ["momentum_buffer"] * (rule.name == "sgd")
            ):
                raise CheckpointError(
                    f"The state of {spec.name} has {', '.join(others)}, which {rule.name} does not use. "
                    "Load it into the kind of optimizer that saved it."
                )
        shape = (extent.stop - extent.start,) if SHARD in entry else spec.shape
        for key in flat & entry.keys():
            found = tuple(entry[key].shape) if isinstance(entry[key], Tensor) else type(entry[key]).__name__
            if found != shape:
                raise CheckpointError(
                    f"The {key} of {spec.name} is {found} in the state dict, and should have the shape {shape}. "
                    "Build the model and the optimizer as they were when the state was saved."
                )
        result[param] = entry
    return result


def _write(pipeline: Pipeline, buckets: Sequence[Bucket], imported: Mapping[Tensor, Entry]) -> None:
    hyper = Hyper(pipeline.inventory.groups, pipeline.inventory.rules)
    for bucket in buckets:
        if bucket.updater is not None:
            bucket.updater.load([imported[param] for param in bucket.params], hyper)
