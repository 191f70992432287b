"""What of a checkpoint, or of a folder of weights, fits this model and this optimizer."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from distopt.checkpoint.digests import digests, has_digest
from distopt.checkpoint.hub_format import HubReader
from distopt.checkpoint.names import Names
from distopt.checkpoint.view import STATE, Source, View, of_rank
from distopt.errors import CheckpointError
from distopt.runtime import SAME_BUILD, Engine

_GROUPS = "optimizer.param_groups."
_SAME_GROUPS = "Build the optimizer with the same groups, those from add_param_group() too, before loading."


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


class Misfits:
    """Lists what does not fit. If it is `strict`, that raises."""

    def __init__(self, path: Path, strict: bool) -> None:
        self.path, self.strict = path, strict
        self.missing: list[str] = []
        self.unexpected: list[str] = []

    def refuse(self, message: str) -> None:
        if self.strict:
            raise CheckpointError(f"{message} To load only what fits, pass strict=False.")

    def require_same(self, what: str, lacks: Iterable[str], adds: Iterable[str], remedy: str) -> None:
        pairs = (("lacks", sorted(lacks)), ("also has", sorted(adds)))
        if problems := [f"{text} {some(names)}" for text, names in pairs if names]:
            self.refuse(f"{self.path} does not fit {what}: it {', and '.join(problems)}. {remedy}")


def hub_sources(reader: HubReader, names: Names, rank: int, size: int) -> dict[str, Source]:
    """By the model's names. These follow transformers, which saves a model with its head or without."""
    periods, keys = reader.notes.get("periods", {}), {key: key for key in reader.index}
    for name, period in periods.items():
        if size % period and name in names.keys:
            raise CheckpointError(
                f"In {reader.path}, {period} ranks have each their own {name}. "
                f"Load it on a multiple of {period} ranks."
            )
        own = {position: keys.pop(of_rank(position, name), name) for position in range(period)}
        keys[name] = own[rank % period]
    keys |= {name: keys[other] for name, other in reader.notes.get("ties", {}).items() if name in names.keys}
    choices = [keys]
    if prefix := getattr(names.module, "base_model_prefix", None):
        choices.append({f"{prefix}.{name}": key for name, key in keys.items()})
        choices.append({name.removeprefix(f"{prefix}."): key for name, key in keys.items()})
    keys = max(choices, key=lambda choice: len(choice.keys() & names.keys))
    # Older files have buffers that models now make themselves.
    spare = [*(getattr(names.module, "_keys_to_ignore_on_load_unexpected", None) or ())]
    buffers = {name for name, _ in names.module.named_buffers(remove_duplicate=False)}
    return {
        name: Source(reader, [key])
        for name, key in keys.items()
        if name in names.keys or not (name in buffers or any(re.search(pattern, name) for pattern in spare))
    }


def _converts(saved: torch.dtype, ours: torch.dtype) -> bool:
    """Without a scale, which the bytes of a quantized weight would need."""
    kinds = [(one.is_floating_point, one.is_complex, one.itemsize > 1) for one in (saved, ours)]
    return kinds[0] == kinds[1] and saved.itemsize > 1


def _remedy(names: Names, lacks: Sequence[str], of_hub: bool) -> str:
    if lacks and set(lacks) <= set(getattr(names.module, "_tied_weights_keys", None) or ()):
        return (
            "If those are tied in the files, call model.tie_weights() right after you build the model, since "
            "to_empty() and init_empty_weights() untie them."
        )
    if not of_hub:
        return SAME_BUILD
    return (
        "Build the model that these weights are for, and load them before you add adapters. If transformers "
        "renames this model's weights, use its from_pretrained()."
    )


class ModelFit:
    """`left_out` has the digests of the frozen weights that the checkpoint relies on."""

    def __init__(
        self,
        sources: dict[str, Source],
        left_out: dict[str, str],
        names: Names,
        misfits: Misfits,
        casts: bool,
    ) -> None:
        self._names, self._misfits = names, misfits
        self.in_place: dict[str, Source] = {}
        self.values: dict[str, Source] = {}
        self.twins: dict[str, tuple[Source, Source]] = {}
        """Where the files have two tensors for one weight, by its second name."""
        self.base = {name: digest for name, digest in left_out.items() if name in names.keys}
        saved = sources.keys() | left_out.keys()
        present = {names.ties.get(name, name) for name in saved}
        lacks = [name for name in names.keys if names.ties.get(name, name) not in present]
        adds = [name for name in (*sources, *left_out) if name not in names.keys]
        remedy = _remedy(
            names, lacks, of_hub=any(isinstance(one.reader, HubReader) for one in sources.values())
        )
        misfits.require_same("the model", lacks, adds, remedy)
        misfits.missing += lacks
        misfits.unexpected += adds
        for name, source in ((name, sources[name]) for name in names.keys if name in sources):
            stored, value = source.stored, names.value(name)
            if stored.dtype is None or not names.is_tensor(name):
                self.values[name] = source
            elif stored.shape != value.shape or (
                stored.dtype != value.dtype and not (casts and _converts(stored.dtype, value.dtype))
            ):
                misfits.refuse(
                    f"{name} is {stored.shape} of {stored.dtype} in {misfits.path}, and {tuple(value.shape)} "
                    f"of {value.dtype} in the model. Build the model as it was."
                )
                misfits.missing.append(name)
                misfits.unexpected.append(name)
            elif (first := self.in_place.get(names.ties.get(name, ""))) is None:
                self.in_place[name] = source
            elif first.stored != stored:
                self.twins[name] = first, source
        if not (self.in_place or self.values or self.base):
            raise CheckpointError(
                f"Nothing in {misfits.path} fits the model: it has {some(list(sources))}. {remedy}"
            )

    def check_twins(self) -> None:
        for name, pair in self.twins.items():
            if len(set(digests({str(n): source.read() for n, source in enumerate(pair)}).values())) > 1:
                self._misfits.refuse(
                    f"The model ties {name} to {self._names.ties[name]}, and in {self._misfits.path} they "
                    "differ. Build the model without that tie."
                )
                self._misfits.unexpected.append(name)

    def check_base(self) -> None:
        """Collective if the model has DTensors."""
        values = {name: self._names.value(name) for name in self.base}
        ours = digests({name: value for name, value in values.items() if has_digest(value)})
        if other := [name for name, digest in self.base.items() if ours.get(name) != digest]:
            self._misfits.refuse(
                f"{self._misfits.path} was saved with frozen=False, beside other values of {some(other)} "
                "than this model has. First load the same base, with the same dtype and quantization."
            )
            self._misfits.missing += other


class StateFit:
    """A parameter takes its saved state if its weight fits, and the same kind of optimizer has made that.

    A group takes the options of the saved one with the same members, of those that both optimizers have.
    """

    def __init__(self, view: View, names: Names, engine: Engine, misfits: Misfits) -> None:
        info, own_groups = view.info, engine.inventory.groups
        saved: list[dict[str, Any]] = info["groups"]
        if "muon" in names.kinds:  # Or this is a class of the user's that has the same name and options.
            info = info | {"kinds": view.kinds}
        if misfits.strict:
            _require_same_groups(names, info, misfits)
        source = {name: index for index, group in enumerate(saved) for name in group["params"]}
        unfit = set(misfits.missing)
        self.takes = {
            name
            for members, kind in zip(names.groups, names.kinds, strict=True)
            for name in members
            if name in source and info["kinds"][source[name]] == kind and name not in unfit
        }
        misfits.missing += [STATE + name for own in names.groups for name in own if name not in self.takes]
        misfits.unexpected += [STATE + name for name in source if name not in self.takes]
        both = source.keys() & {name for members in names.groups for name in members}
        by_members = {frozenset(group["params"]) & both: index for index, group in enumerate(saved)}
        options, origins, unused = [], [], set(range(len(saved)))
        for index, (members, own) in enumerate(zip(names.groups, own_groups, strict=True)):
            common = frozenset(members) & both
            empty = not members and index < len(saved) and not saved[index]["params"]
            match = index if empty else by_members.get(common) if common else None
            if match is None or info["kinds"][match] != names.kinds[index]:
                misfits.missing.append(f"{_GROUPS}{index}")
                options.append({"step": own["step"]} if "step" in own else {})
            else:
                options.append(saved[match])
                unused.discard(match)
            origins.append(next((saved[source[name]] for name in members if name in self.takes), None))
        misfits.unexpected += [f"{_GROUPS}{index}" for index in sorted(unused)]
        self.groups = engine.state.merged_groups(options)
        self.progress = info["progress"] if self.takes else engine.state.progress()
        if (info["kinds"], info["owners"]) != (names.kinds, engine.inventory.owners):
            self.progress = {key: value for key, value in self.progress.items() if key != "counters"}
        engine.state.require_same_momentum(origins, self.groups, self.progress)
        for group, merged in zip(own_groups, self.groups, strict=True):
            merged.pop("param_names", None)
            if "param_names" in group:  # The order within a group may have changed.
                merged["param_names"] = group["param_names"]


def _require_same_groups(names: Names, info: dict[str, Any], misfits: Misfits) -> None:
    ours, theirs = list(map(set, names.groups)), [set(group["params"]) for group in info["groups"]]
    all_ours, all_theirs, path = set().union(*ours), set().union(*theirs), misfits.path
    misfits.require_same("the optimizer", all_ours - all_theirs, all_theirs - all_ours, _SAME_GROUPS)
    if len(ours) != len(theirs):
        misfits.refuse(f"{path} has {len(theirs)} groups, and the optimizer {len(ours)}. {_SAME_GROUPS}")
    for index, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        misfits.require_same(f"group {index} of the optimizer", own - other, other - own, _SAME_GROUPS)
        if (kind := names.kinds[index]) != (saved := info["kinds"][index]):
            misfits.refuse(
                f"In {path}, the state of {some(names.groups[index]) or f'group {index}'} is that of "
                f"{saved}, and this optimizer is {kind}. Use the same kind, or pass no optimizer to load "
                "only the weights."
            )


def signature(view: View) -> tuple[Any, ...]:
    """A run that can load one of two checkpoints can load the other, if they agree in this."""
    info = view.info
    groups = [(set(group["params"]), bool(group.get("lr_in_momentum"))) for group in info["groups"]]
    return (
        {name: view.model(name).stored[1:] for name in info["model"]},
        (view.left_out, view.experts, groups, view.kinds, bool(info["progress"].get("lr_in_momentum"))),
    )
