"""`load`: the files and the fit are checked on all ranks, and only then is anything overwritten."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from distopt._compat.dtensor import local_tensor, origin
from distopt.checkpoint import folder
from distopt.checkpoint.background import Background, background_of
from distopt.checkpoint.folder import METADATA, Manifest
from distopt.checkpoint.job import Names, Ranks, require_wrapped
from distopt.checkpoint.places import Location, as_path
from distopt.checkpoint.reader import Reader
from distopt.checkpoint.view import EXTRA, INFO, RANK_EXTRA, Codes, Source, View, of_rank
from distopt.errors import CheckpointError
from distopt.optimizer import DistributedOptimizer
from distopt.plan import MASTER
from distopt.runtime import SAME_BUILD, SHARD, Box, Engine, Op, ParamState, boxes


@dataclass(frozen=True)
class Loaded:
    """What `distopt.load` returns. Tensors in it are on the host."""

    extra: Any
    rank_extra: Any
    """What this rank saved as its own. None on another world size."""


@torch.inference_mode(False)
def load(path: Location, model: nn.Module, optimizer: DistributedOptimizer) -> Loaded:
    """Collective, between updates. Load a checkpoint, whichever world size and strategy saved it.

    Raises:
        CheckpointError: On every rank, before anything has changed, if the checkpoint is damaged or does not
            fit the model and the optimizer.
    """
    engine = require_wrapped(optimizer)
    with engine.collective(Op.LOAD):
        return _load(path, model, engine, background_of(optimizer))


def _load(path: Any, model: nn.Module, engine: Engine, background: Background) -> Loaded:
    context = engine.context
    ranks = Ranks(context.control, context.all_or_nothing, "load")

    def find() -> Manifest:
        background.finish()
        engine.state.require_closed_window("distopt.load()")
        return folder.read_manifest(as_path(path, "path"))

    manifest, found = ranks.run(find, lambda manifest: (manifest.fields()["sha256"], str(path)))
    for rank, (checksum, other) in enumerate(found):
        if checksum != found[0][0]:
            raise CheckpointError(
                f"The ranks were given different checkpoints: {found[0][1]} on {context.ranks([0])}, and "
                f"{other} on {context.ranks([rank])}. Pass the same one, on a file system that all ranks see."
            )
    base = as_path(path, "path")

    def verify() -> None:
        for name in [name for name in manifest.files if name != METADATA][context.rank :: context.size]:
            folder.verify(base / name, manifest.files[name])

    ranks.run(verify)
    with torch.no_grad():
        restorer, _ = ranks.run(lambda: _Restorer(Reader(base, manifest.files), manifest, model, engine))
        engine.overwritten()
        # If the files fail now, the optimizer is of no use, and must say so.
        with context.all_or_nothing():
            ranks.run(restorer.overwrite)
    return restorer.loaded


class _Restorer:
    """Checks all that can be checked, and reads all that may be refused, when it is made."""

    def __init__(self, reader: Reader, manifest: Manifest, model: Any, engine: Engine) -> None:
        context, self.engine, self.path = engine.context, engine, reader.path
        self.names = names = Names(model, engine)
        rank = context.rank if manifest.world_size == context.size else None
        # Replicas that have drifted can only go on apart where the same ranks make up each.
        alike = reader.read(INFO).get("batches", []) == list(context.split.batches)
        apart = alike and context.chain.apart(manifest.update_count)
        self.view = View(reader, manifest.world_size, rank, apart, context.rank)
        info = self.view.info
        for name, count in self.view.experts.items():
            if name in names.keys and count != (spread.count if (spread := names.spread(name)) else 1):
                raise CheckpointError(
                    f"{self.path} has {count} different experts named {name}. Load it on a multiple of "
                    f"{count} ranks, under `experts` with `ranks: {count}` and the same `match`."
                )
        if rank is None and info["unshared"]:
            raise CheckpointError(
                f"In {self.path}, each of {manifest.world_size} ranks has its own {info['unshared'][0]}, "
                f"or its own state for it. Load it on {manifest.world_size} ranks, or take "
                "one rank's files from `distopt checkpoint export --rank`."
            )
        self._require_same("the model", list(names.keys), info["model"])
        self.values = {name: self.view.model(name).read() for name in names.keys if not self._in_place(name)}
        self._check_groups(info)
        self.groups = engine.state.merged_groups(info["groups"])
        engine.state.require_same_momentum(info["groups"], self.groups, info["progress"])
        for group, merged in zip(engine.inventory.groups, self.groups, strict=True):
            if "param_names" in group:  # The order within a group may have changed.
                merged["param_names"] = group["param_names"]
        unknown = [state.param for state in engine.state.params() if state.present and not state.known]
        self.packed = {param: self.view.packed(names.of[param]) for param in unknown}
        rank_extra = None if rank is None else reader.read(of_rank(rank, RANK_EXTRA))
        self.loaded = Loaded(reader.read(EXTRA), rank_extra)

    def _require_same(
        self, what: str, ours: Sequence[str], theirs: Sequence[str], remedy: str = SAME_BUILD
    ) -> None:
        lacks, adds = sorted(set(ours) - set(theirs)), sorted(set(theirs) - set(ours))
        problems = [
            f"{text} {_some(names)}" for text, names in (("lacks", lacks), ("also has", adds)) if names
        ]
        if problems:
            raise CheckpointError(f"{self.path} does not fit {what}: it {', and '.join(problems)}. {remedy}")

    def _in_place(self, name: str) -> bool:
        stored, value = self.view.model(name).stored, self.names.value(name)
        if stored.dtype is None or not self.names.is_tensor(name):
            return False
        if (stored.shape, stored.dtype) != (value.shape, value.dtype):
            raise CheckpointError(
                f"{name} is {stored.shape} of {stored.dtype} in {self.path}, and {tuple(value.shape)} of "
                f"{value.dtype} in the model. Build the model as it was, or convert the files that "
                "`distopt checkpoint export` makes."
            )
        return True

    def _check_groups(self, info: dict[str, Any]) -> None:
        ours, theirs = self.names.groups, [group["params"] for group in info["groups"]]
        remedy = "Build the optimizer with the same groups, those from add_param_group() too, before loading."
        self._require_same("the optimizer", list(chain(*ours)), list(chain(*theirs)), remedy)
        if len(ours) != len(theirs):
            raise CheckpointError(
                f"{self.path} has {len(theirs)} groups, and the optimizer {len(ours)}. {remedy}"
            )
        for index, (kind, saved) in enumerate(zip(self.names.kinds, info["kinds"], strict=True)):
            self._require_same(f"group {index} of the optimizer", ours[index], theirs[index], remedy)
            if kind != saved:
                raise CheckpointError(
                    f"In {self.path}, the state of {_some(ours[index]) or f'group {index}'} is that of "
                    f"{saved}, and this optimizer is {kind}. Use the same kind, or take only the weights "
                    "from `distopt checkpoint export`."
                )

    def overwrite(self) -> None:
        """In place, so that beside the model and the state no more than one bucket is in memory."""
        # A buffer that was made under inference mode can only be written under it.
        with (
            torch.inference_mode(any(map(Tensor.is_inference, self.names.module.buffers()))),
            torch.no_grad(),
        ):
            self._overwrite_model()
        self.engine.state.restore(self.groups, self._entry, self.view.info["progress"])

    def _overwrite_model(self) -> None:
        names = self.names
        for name, key in names.keys.items():
            if name in self.values:
                names.state_dict[key] = self.values[name]
            else:
                value = names.state_dict[key]
                self.view.model(name).read_into([Box(origin(value), local_tensor(value))])
        # This copies nothing that is in place already. It is for hooks and extra state. It is not strict,
        # since a model may leave things out of its state dict, such as a frozen backbone.
        outcome = names.module.load_state_dict(names.state_dict, strict=False)
        if unexpected := getattr(outcome, "unexpected_keys", None):
            raise CheckpointError(
                f"The model's load_state_dict() does not take {_some(unexpected)}, which its state_dict() "
                "gives. Add a load hook that undoes the renaming."
            )

    def _entry(self, state: ParamState) -> dict[str, Any]:
        entry = self.packed.pop(state.param, {}) | {SHARD: state.extent}
        sources = self.view.state(self.names.of[state.param])
        if MASTER in sources:
            entry = state.narrowed(entry, sources[MASTER].stored.dtype)
        for field, source in sources.items():
            entry[field] = source.read() if field == "step" else _own_range(source, state.of(field), field)
        return entry


def _own_range(source: Source, state: ParamState, field: str) -> Tensor:
    if isinstance(source, Codes) and source.order == (state.extent.shape, state.extent.strides):
        return source.read_range(state.extent.start, state.extent.stop)
    flat = state.live(field)  # Where the state is plain, it is read in place.
    if type(flat) is not Tensor or not flat.is_cpu or flat.dtype != state.dtype(field):
        flat = torch.empty(state.extent.stop - state.extent.start, dtype=state.dtype(field), device="cpu")
    parts = boxes(*state.adapter.locate(flat, state.extent.start))
    source.read_into([box.moved(state.adapter.origin) for box in parts])
    return flat


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
