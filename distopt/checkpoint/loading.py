"""`load`: the files and the fit are checked on all ranks, and only then is anything overwritten."""

import contextlib
import operator
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distopt.checkpoint import folder
from distopt.checkpoint.background import background_of, wait_for_saves_into
from distopt.checkpoint.fit import Misfits, ModelFit, StateFit, hub_sources
from distopt.checkpoint.hub_format import HubReader, find_files
from distopt.checkpoint.index import Chunk
from distopt.checkpoint.manifest import METADATA, Manifest, NoManifest, read_manifest
from distopt.checkpoint.names import Names, engines_of, require_model, require_wrapped
from distopt.checkpoint.places import Location, as_path, exists
from distopt.checkpoint.ranks import Ranks
from distopt.checkpoint.reader import Reader, open_checkpoint
from distopt.checkpoint.restoring import ModelRestorer, StateRestorer
from distopt.checkpoint.stages import without
from distopt.checkpoint.view import EXTRA, INFO, RANK_EXTRA, View, of_rank
from distopt.errors import CheckpointError
from distopt.optimizer import DistributedOptimizer
from distopt.runtime import Engine, Op, digest, plain_name


@dataclass(frozen=True)
class Loaded:
    """What `distopt.load` returns. Tensors in it are on the host."""

    extra: Any
    rank_extra: Any
    """What this rank saved as its own. None on another world size."""
    missing_keys: list[str]
    """With `strict=False`: what the model and the optimizer have, and was left as it is."""
    unexpected_keys: list[str]
    """With `strict=False`: what the files have, and was not loaded."""


def latest(root: Location) -> Path | None:
    """The newest complete checkpoint under `root`, or None. It waits for a background save into `root`.

    One with a missing or truncated file is passed over, with a warning. Only `load` finds an altered file.

    Raises:
        CheckpointError: If the disk or the store fails to answer, so that the newest is not known.
    """
    wait_for_saves_into(path := as_path(root, "root"))
    return folder.newest_intact(path)


@torch.inference_mode(False)
def load(
    path: Location, model: nn.Module, optimizer: DistributedOptimizer | None = None, *, strict: bool = True
) -> Loaded:
    """Load a checkpoint, whichever world size and strategy saved it, or a folder of safetensors.

    With an optimizer it is collective, between updates. Without, it loads only the model.

    Args:
        strict: With False, load what fits, and list the rest in the result.

    Raises:
        CheckpointError: On every rank, before anything has changed, if the files are damaged or do not fit.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(CheckpointError):  # All ranks raise that together, later.
            stack.enter_context(folder.held(as_path(path, "path")))
        if optimizer is None:
            for other in engines_of(module := require_model(model)):
                other.synchronize()
                other.state.require_closed_window("distopt.load()")
            engine, ranks = None, Ranks.alone("load", shown=not _place(module)[0])
        else:
            stack.enter_context((engine := require_wrapped(optimizer)).collective(Op.LOAD))
            ranks = Ranks(engine.context.job_control, engine.context.all_or_nothing, "load")
        stack.enter_context(ranks)
        stack.enter_context(torch.no_grad())

        def check() -> tuple[Path, Names]:
            if optimizer is not None and engine is not None:
                background_of(optimizer).finish()
                engine.state.require_closed_window("distopt.load()")
            wait_for_saves_into((given := as_path(path, "path")).parent)
            (names := Names(model, engine)).require_values()
            return given, names.take_groups() if engine else names

        (given, names), _ = ranks.run(check)
        reader, manifest = _open(given, ranks, stack)
        loaded = _load(reader, manifest, names, engine, Misfits(given, bool(strict)), ranks)
    if optimizer is not None and manifest is not None and strict:
        background_of(optimizer).own.add(manifest.checksum)
    return loaded


def _place(model: nn.Module) -> tuple[int, int]:
    """This rank and the world size."""
    for engine in engines_of(model):
        return engine.context.rank, engine.context.size
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _open(path: Path, ranks: Ranks, stack: contextlib.ExitStack) -> tuple[Reader, Manifest | None]:
    def find() -> tuple[Reader, Manifest | None]:
        try:
            manifest = read_manifest(path)
        except NoManifest as error:
            if files := find_files(path):
                return HubReader(files, ranks.meter), None
            if folder.newest(path):
                raise CheckpointError(
                    f"{path} holds checkpoints, and is none. Pass distopt.latest() of it."
                ) from None
            if not exists(path):
                raise CheckpointError(
                    f"There is no distopt checkpoint at {path}, and nothing else either. For a model of the "
                    "hub, pass the folder that huggingface_hub.snapshot_download() returns."
                ) from None
            raise error from None
        return open_checkpoint(path, manifest, ranks.meter), manifest

    (reader, manifest), found = ranks.on_disk(
        find, lambda own: (own[1].checksum if own[1] else digest(own[0].index), str(path))
    )
    stack.enter_context(reader)
    for rank, (checksum, other) in zip(ranks.control.group.ranks, found, strict=True):
        if checksum != found[0][0]:
            raise CheckpointError(
                f"The ranks were given different checkpoints: {found[0][1]} on the first, and {other} on "
                f"rank {rank}. Pass the same one, on a file system that all ranks see."
            )
    if manifest is not None and manifest.files[METADATA].sha256:
        own = [name for name in manifest.files if name != METADATA][ranks.rank :: ranks.size]
        ranks.on_disk(lambda: reader.files.check_whole(own))
    return reader, manifest


def _elsewhere(names: Names) -> set[str]:
    """The names that other stages of the model's pipeline have, and those of this rank's other stages."""
    for engine in engines_of(names.module):
        if (pipe := engine.context.pipe) is not None:
            return pipe.elsewhere.keys() | (
                set(map(plain_name, engine.model.state_dict())) - names.keys.keys()
            )
    return set()


def _view(
    reader: Reader, manifest: Manifest, names: Names, engine: Engine | None, rank: int, size: int
) -> View:
    # Replicas that have drifted can only go on apart where the same ranks make up each.
    apart = (
        engine is not None
        and engine.chain.apart(manifest.update_count)
        and reader.read(INFO).get("batches", []) == list(engine.context.split.batches)
    )
    narrow: Any = dict
    if elsewhere := _elsewhere(names):
        narrow = partial(without, elsewhere=elsewhere, groups=names.groups if engine else None)
    view = View(
        reader, manifest.world_size, rank if manifest.world_size == size else None, apart, rank, narrow
    )
    if manifest.world_size != size and view.info["unshared"]:
        raise CheckpointError(
            f"In {reader.path}, each of {manifest.world_size} ranks has its own {view.info['unshared'][0]}, "
            f"or its own state for it. Load it on {manifest.world_size} ranks, or take "
            "one rank's files from `distopt checkpoint export --rank`."
        )
    return view


def _require_same_experts(view: View, names: Names, wrapped: bool, size: int) -> None:
    for name, count in view.experts.items():
        if name in names.keys and (
            count != getattr(names.spread(name), "count", 1) if wrapped else size % count
        ):
            raise CheckpointError(
                f"{view.reader.path} has {count} different experts named {name}. Load it on a multiple of "
                f"{count} ranks, under `experts` with `ranks: {count}` and the same `match`."
            )


def _load(
    reader: Reader,
    manifest: Manifest | None,
    names: Names,
    engine: Engine | None,
    misfits: Misfits,
    ranks: Ranks,
) -> Loaded:
    rank, size = (engine.context.rank, ranks.size) if engine else _place(names.module)
    view, extras = None, []
    if manifest is not None:
        view, _ = ranks.on_disk(lambda: _view(reader, manifest, names, engine, rank, size))
        extras = [
            EXTRA,
            *[of_rank(ranks.rank if engine else rank, RANK_EXTRA)] * (manifest.world_size == size),
        ]

    def match_model() -> ModelFit:
        if view is None:
            assert isinstance(reader, HubReader)
            sources, elsewhere = hub_sources(reader, names, rank, size), _elsewhere(names)
            own = {name: source for name, source in sources.items() if name not in elsewhere}
            return ModelFit(own, {}, names, misfits, casts=True)
        _require_same_experts(view, names, engine is not None, size)
        sources = {name: view.model(name) for name in view.info["model"]}
        return ModelFit(sources, view.left_out, names, misfits, casts=not (engine and misfits.strict))

    fit, _ = ranks.run(match_model)
    if view is not None and view.left_out:
        ranks.run(fit.check_base)
    restorers: list[ModelRestorer | StateRestorer] = [ModelRestorer(fit, names)]

    def plan() -> int:
        """Returns a bit for each section that this rank needs."""
        if view is not None and engine is not None:
            restorers.append(StateRestorer(view, StateFit(view, names, engine, misfits), names, engine))
        first: list[Chunk] = [chunk for key in extras if key in reader.index for chunk in reader.chunks(key)]
        first += [chunk for restorer in restorers for chunk in restorer.value_chunks()]
        needed = set(
            reader.files.plan([*first, *(chunk for one in restorers for chunk in one.tensor_chunks())])
        )
        return int("0" + "".join("01"[one in needed] for one in reversed(reader.files.checkable())), 2)

    own, everyone = ranks.run(plan, int)

    def read_values() -> list[Any]:
        """The ranks share the work of checking what all of them need."""
        sections, common = reader.files.checkable(), reduce(operator.and_, everyone)
        alone, shared = (
            [one for one, bit in zip(sections, f"{bits:b}"[::-1], strict=False) if bit == "1"]
            for bits in (own & ~common, common)
        )
        reader.files.check([*shared[ranks.rank :: ranks.size], *alone], by_others=shared)
        values = list(map(reader.read, extras))
        for restorer in restorers:
            restorer.read_values()
        return values

    (extra, rank_extra, *_) = *ranks.on_disk(read_values)[0], None, None
    if engine is not None:
        engine.overwritten(state=view is not None)

    def overwrite() -> None:
        for restorer in restorers:
            restorer.overwrite()

    with ranks.guard():  # If the files fail now, the optimizer is of no use, and must say so.
        ranks.here(overwrite)
    return Loaded(extra, rank_extra, misfits.missing, misfits.unexpected)
