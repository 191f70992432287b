"""`load`: the files and the fit are checked on all ranks, and only then is anything overwritten."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from distopt.checkpoint import folder
from distopt.checkpoint.background import background_of
from distopt.checkpoint.folder import METADATA, Location, Manifest
from distopt.checkpoint.job import Names, Ranks, pipeline_of
from distopt.checkpoint.reader import Reader, whole_box
from distopt.checkpoint.view import EXTRA, RANK_EXTRA, Source, View, of_rank
from distopt.errors import CheckpointError
from distopt.runtime import state
from distopt.runtime.header import Op
from distopt.runtime.hyper import Hyper
from distopt.runtime.imports import SAME_BUILD, Entry, narrowed
from distopt.runtime.optimizer import DistributedOptimizer
from distopt.runtime.pipeline import Pipeline
from distopt.runtime.shard import MASTER, SHARD, boxes
from distopt.runtime.updater import Updater


@dataclass(frozen=True)
class Loaded:
    """What `distopt.load` returns. Tensors in it are on the host."""

    extra: Any
    rank_extra: Any
    """What this rank saved as its own. None on another world size."""


def load(path: Location, model: nn.Module, optimizer: DistributedOptimizer) -> Loaded:
    """Collective, between updates. Load a checkpoint, whichever world size and strategy saved it.

    Raises:
        CheckpointError: On every rank, before anything has changed, if the checkpoint is damaged or does not
            fit the model and the optimizer.
    """
    pipeline = pipeline_of(optimizer)
    pipeline.meet(Op.LOAD)
    site = pipeline.site
    ranks = Ranks(site.control, site.all_or_nothing, "load")

    def find() -> Manifest:
        background_of(optimizer).finish()
        state.require_closed_window(pipeline, "distopt.load()")
        return folder.read_manifest(folder.as_path(path, "path"))

    manifest, found = ranks.run(find, lambda manifest: (manifest.fields()["sha256"], str(path)))
    for rank, (checksum, other) in enumerate(found):
        if checksum != found[0][0]:
            raise CheckpointError(
                f"The ranks were given different checkpoints: {found[0][1]} on {site.ranks([0])}, and "
                f"{other} on {site.ranks([rank])}. Pass the same one, on a file system that all ranks see."
            )
    base = folder.as_path(path, "path")

    def verify() -> None:
        for name in [name for name in manifest.files if name != METADATA][site.rank :: site.size]:
            folder.verify(base / name, manifest.files[name])

    ranks.run(verify)
    with torch.no_grad():
        restorer, _ = ranks.run(lambda: _Restorer(Reader(base, manifest.files), manifest, model, pipeline))
        optimizer._view.whole = None
        # If the files fail now, the optimizer is of no use, and must say so.
        with site.all_or_nothing():
            ranks.run(restorer.overwrite)
    return restorer.loaded


class _Restorer:
    """Checks all that can be checked, and reads all that may be refused, when it is made."""

    def __init__(self, reader: Reader, manifest: Manifest, model: Any, pipeline: Pipeline) -> None:
        site, self.pipeline, self.path = pipeline.site, pipeline, reader.path
        self.names = names = Names(model, pipeline)
        rank = site.rank if manifest.world_size == site.size else None
        self.view = View(reader, manifest.world_size, rank, site.chain.keeps_local(manifest.update_count))
        info = self.view.info
        if rank is None and info["unshared"]:
            raise CheckpointError(
                f"In {self.path}, each of {manifest.world_size} ranks has its own {info['unshared'][0]}, "
                f"which DDP ignored or wrap() was not given. Load it on {manifest.world_size} ranks, or take "
                "one rank's files from `distopt checkpoint export --rank`."
            )
        self._require_same("the model", list(names.keys), info["model"])
        self.values = {name: self.view.model(name).read() for name in names.keys if not self._in_place(name)}
        self._check_groups(info)
        self.groups = state.merge_groups(pipeline, info["groups"])
        state.require_same_momentum(pipeline, info["groups"], self.groups, info["progress"])
        for group, merged in zip(pipeline.inventory.groups, self.groups, strict=True):
            if "param_names" in group:  # The order within a group may have changed.
                merged["param_names"] = group["param_names"]
        self.packed: dict[Tensor, Entry] = {}
        for bucket, updater, slot, param in state.slots(pipeline.buckets):
            if bucket.specs[slot].states is None and (updater.extent(slot).stop or not updater.partial):
                self.packed[param] = self.view.packed(names.of[param])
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
        names, pipeline = self.names, self.pipeline
        for name, key in names.keys.items():
            if name in self.values:
                names.state_dict[key] = self.values[name]
            else:
                self.view.model(name).read_into([whole_box(names.state_dict[key])])
        # This copies nothing that is in place already. It is for hooks and extra state. It is not strict,
        # since a model may leave things out of its state dict, such as a frozen backbone.
        outcome = names.module.load_state_dict(names.state_dict, strict=False)
        if unexpected := getattr(outcome, "unexpected_keys", None):
            raise CheckpointError(
                f"The model's load_state_dict() does not take {_some(unexpected)}, which its state_dict() "
                "gives. Add a load hook that undoes the renaming."
            )
        state.set_groups(pipeline, self.groups)
        hyper = Hyper(pipeline.inventory.groups, pipeline.inventory.rules)
        for bucket in pipeline.window.optimized:
            assert bucket.updater is not None
            entries = [self._entry(bucket.updater, slot, param) for slot, param in enumerate(bucket.params)]
            bucket.updater.load(entries, hyper)
        state.resume(pipeline, self.view.info["progress"])

    def _entry(self, updater: Updater, slot: int, param: Tensor) -> Entry:
        entry = self.packed.pop(param, {}) | {SHARD: updater.extent(slot)}
        sources = self.view.state(self.names.of[param])
        if MASTER in sources:
            entry = narrowed(entry, sources[MASTER].stored.dtype, updater, param)
        for field, source in sources.items():
            entry[field] = source.read() if field == "step" else _own_range(source, updater, slot, param)
        return entry


def _own_range(source: Source, updater: Updater, slot: int, param: Tensor) -> Tensor:
    extent = updater.extent(slot)
    flat = torch.empty(extent.stop - extent.start, dtype=updater.dtype, device="cpu")
    source.read_into(list(boxes(*state.elements(flat, extent.start, param))))
    return flat


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
