"""A checkpoint in one process, without its model: what it holds, and the same as plain files."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distopt.checkpoint import folder
from distopt.checkpoint.hub_format import Output, prepare_folder, require_storable
from distopt.checkpoint.index import Stored
from distopt.checkpoint.manifest import MANIFEST, read_manifest
from distopt.checkpoint.places import Location, as_path, exists, medium
from distopt.checkpoint.progress import Meter
from distopt.checkpoint.reader import open_checkpoint
from distopt.checkpoint.view import Source, View
from distopt.errors import CheckpointError
from distopt.functional.known import RULES
from distopt.runtime import PROGRESS, loose_state, whole_entry


class Opened(AbstractContextManager["Opened"]):
    """`location` is a checkpoint, or a root of which the newest is meant. Use it in a `with`."""

    def __init__(self, location: Location, rank: int | None = None, meter: Meter | None = None) -> None:
        path = as_path(location, "path")
        self.path = path if exists(path / MANIFEST) else folder.newest(path) or path
        self.manifest, self.rank, self.verified = read_manifest(self.path), rank, False
        size = self.manifest.world_size
        if rank is not None and rank >= size:
            raise CheckpointError(f"{self.path} has no rank {rank}. Pass one from 0 to {size - 1}.")
        self.reader = open_checkpoint(self.path, self.manifest, meter or Meter())

    def __exit__(self, *_: object) -> None:
        self.reader.files.close()

    @cached_property
    def view(self) -> View:
        return View(self.reader, self.manifest.world_size, self.rank, apart=True)

    def verify(self) -> None:
        self.reader.files.check_whole(self.manifest.files)
        self.reader.files.check(self.reader.files.checkable())
        self.verified = True

    def describe(self, tensors: bool) -> Iterator[str]:
        info, files = self.view.info, self.manifest.files
        stored = {name: self.view.model(name).stored for name in info["model"]}
        elements = sum(math.prod(one.shape) for one in stored.values() if one.dtype)
        checked = "checksums verified" if self.verified else "checksums not verified"
        yield str(self.path)
        yield f"format:     {self.manifest.version}"
        yield f"world size: {self.manifest.world_size}"
        yield f"updates:    {self.manifest.update_count}"
        yield f"files:      {len(files)}, of {sum(file.bytes for file in files.values()):,} bytes; {checked}"
        yield f"model:      {len(stored)} entries, of {elements:,} elements"
        if self.view.left_out:
            yield f"left out:   {len(self.view.left_out)} frozen entries"
        for index, (group, kind) in enumerate(zip(info["groups"], info["kinds"], strict=True)):
            options = (f"{key}={value}" for key, value in group.items() if _worth_showing(key, value))
            yield f"group {index}:    {kind}, {len(group['params'])} parameters; {', '.join(options)}"
        if "loss_scale" in info["progress"]:
            yield f"loss scale: {info['progress']['loss_scale']:g}"
        if info["drifted"] or info["unshared"]:
            yield f"per rank:   {len(info['drifted']) + len(info['unshared'])} parameters"
        if experts := self.view.experts:
            yield f"experts:    {len(experts)} entries, in sets of {max(experts.values())} ranks"
        for name, one in stored.items() if tensors else ():
            state = [*self.view.state(name), *["packed"] * bool(self.view.packed(name))]
            yield f"  {name}: {_describe(one)}" + f"; state: {', '.join(sorted(state))}" * bool(state)

    def _require_one_rank(self) -> None:
        if self.rank is None and (own := [*self.view.info["unshared"], *self.view.experts]):
            raise CheckpointError(f"Each rank has its own {own[0]}. Choose one with --rank.")

    def export_weights(self, location: Location, average: str | None) -> list[Path]:
        """As safetensors, one file at a time. With `average`, a weight is that field of its state."""
        self.reader.files.check_whole(self.manifest.files)
        self._require_one_rank()
        view, out, firsts = self.view, as_path(location, "output folder"), dict[Any, str]()
        sources, ties, averages = dict[str, Source](), {}, dict[str, Source]()
        for name in view.info["model"]:
            source = view.model(name)
            require_storable(name, source.stored.dtype)
            # Equal scalars share their chunk too, without being one weight.
            if source.stored.shape and (first := firsts.setdefault(source.stored.chunks[0], name)) != name:
                ties[name] = first
                continue
            sources[name] = source
            if average in (state := view.state(name)):
                averages[name] = state[average]
        if average and not averages:
            raise CheckpointError(f"{self.path} has no average of the weights. Leave out --ema.")
        in_order = (own for name, one in sources.items() for own in (one, averages.get(name)) if own)
        self.reader.files.plan([chunk for source in in_order for chunk in source.chunks()])

        def weight(name: str) -> Tensor:
            own = sources[name].read()
            mean = averages[name].read() if name in averages else None
            return own if mean is None else torch.where(mean.isnan(), own, mean.to(own.dtype))

        sizes = {name: one.stored.nbytes for name, one in sources.items()}
        if view.left_out and any(name.endswith(".safetensors") for name in medium(out).names(out)):
            raise CheckpointError(
                f"{self.path} was saved with frozen=False, so its export would replace the weights in {out} "
                "with only the trained ones. Pass an empty folder."
            )
        output = Output(out, sizes, {"ties": ties}, prepare_folder(out))
        try:
            for file, names in output.files.items():
                output.write(file, {name: weight(name) for name in names})
        except BaseException:
            output.abandon()
            raise
        return output.finish()

    def export(self, location: Location) -> list[Path]:
        """One file for the model, and one for each optimizer that was wrapped."""
        self.verify()
        self._require_one_rank()
        info, out = self.view.info, as_path(location, "output folder")
        owners = sorted(set(info["owners"]))
        names = ["optimizer.pt"] if len(owners) == 1 else [f"optimizer-{owner}.pt" for owner in owners]
        paths = [out / name for name in ("model.pt", *names)]
        for path in filter(exists, paths):
            raise CheckpointError(f"{path} exists. Remove it, or export to another folder.")
        medium(out).make_folder(out)
        model = OrderedDict((name, self.view.model(name).read()) for name in info["model"])
        _save(model, paths[0])
        for owner, path in zip(owners, paths[1:], strict=True):
            _save(self._optimizer(owner, model), path)
        return paths

    def _optimizer(self, owner: int, model: dict[str, Any]) -> dict[str, Any]:
        info, rules = self.view.info, {rule.name: rule for rule in reversed(RULES.values())}
        state: dict[int, Any] = {}
        groups, count = [], 0
        for group, kind, other in zip(info["groups"], info["kinds"], info["owners"], strict=True):
            if other != owner:
                continue
            keys = list(range(count, count := count + len(group["params"])))
            groups.append(group | {"params": keys})
            for key, name in zip(keys, group["params"], strict=True):
                entry = {field: source.read() for field, source in self.view.state(name).items()}
                rule = rules[kind] if "step" in entry else None
                param, counted = model.get(name, torch.empty(0)), info.get("counted", False)
                entry = (packed.read() if (packed := self.view.packed(name)) else {}) | entry
                if entry := whole_entry(entry, param, group, rule, counted):
                    state[key] = entry
        progress = dict(info["progress"])
        if "counters" in progress:
            progress["counters"] = progress["counters"][owner : owner + 1]
        return {"state": loose_state(progress) | state, "param_groups": groups, PROGRESS: progress}


def _worth_showing(key: str, value: Any) -> bool:
    return key not in ("params", "param_names") and value is not None and value is not False


def _describe(stored: Stored) -> str:
    return f"{list(stored.shape)} {str(stored.dtype).removeprefix('torch.')}" if stored.dtype else "a value"


def _save(value: Any, path: Path) -> None:
    try:
        with medium(path).replacing(path) as local, local.open("wb") as stream:
            torch.save(value, stream)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CheckpointError(
            f"{path} cannot be written ({cause}). Free some space, or use another folder."
        ) from None
