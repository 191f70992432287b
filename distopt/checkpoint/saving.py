"""`save`: every rank writes its part into an unfinished folder, and the first then publishes that."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import nn

from distopt.checkpoint import folder
from distopt.checkpoint.background import Background, PendingSave, background_of, wait_for_saves_into
from distopt.checkpoint.contents import Contents
from distopt.checkpoint.folder import Manifest
from distopt.checkpoint.job import Ranks, require_wrapped
from distopt.checkpoint.places import Location, as_path, exists, medium
from distopt.checkpoint.reader import Reader
from distopt.checkpoint.view import View
from distopt.checkpoint.writer import Parts, Report, write_metadata, write_parts
from distopt.errors import CheckpointError
from distopt.optimizer import DistributedOptimizer
from distopt.runtime import Engine, Op


@overload
def save(
    root: Location,
    model: nn.Module,
    optimizer: DistributedOptimizer,
    *,
    extra: Any = None,
    rank_extra: Any = None,
    keep: int | None = None,
    blocking: Literal[True] = True,
) -> Path: ...
@overload
def save(
    root: Location,
    model: nn.Module,
    optimizer: DistributedOptimizer,
    *,
    extra: Any = None,
    rank_extra: Any = None,
    keep: int | None = None,
    blocking: Literal[False],
) -> PendingSave: ...
@torch.inference_mode(False)
def save(
    root: Location,
    model: nn.Module,
    optimizer: DistributedOptimizer,
    *,
    extra: Any = None,
    rank_extra: Any = None,
    keep: int | None = None,
    blocking: bool = True,
) -> Path | PendingSave:
    """Collective, between updates. Add a checkpoint of the model and the optimizer under `root`.

    Args:
        root: The path or fsspec URL of a folder that all ranks see, and that no other job saves into.
        extra: What all ranks have alike, such as a scheduler's state. The first rank's is saved.
        rank_extra: What is this rank's own, such as its random state and its place in the data.
        keep: How many checkpoints to leave, this one included. The default is all.
        blocking: With False, return once this rank has copied its part, and write in the background.

    Returns:
        The new checkpoint's path or, with `blocking=False`, a handle whose `wait()` gives it.

    Raises:
        CheckpointError: On every rank, if any rank cannot save. Earlier checkpoints stay as they are.
    """
    engine = require_wrapped(optimizer)
    with engine.collective(Op.SAVE):
        return _save(root, model, engine, background_of(optimizer), extra, rank_extra, keep, blocking)


def _save(
    root: Any,
    model: nn.Module,
    engine: Engine,
    background: Background,
    extra: Any,
    rank_extra: Any,
    keep: int | None,
    blocking: bool,
) -> Any:
    context = engine.context
    ranks = Ranks(context.control, context.all_or_nothing, "save")

    def check() -> Contents:
        background.finish()
        wait_for_saves_into(as_path(root, "root"))
        if keep is not None and (isinstance(keep, bool) or not isinstance(keep, int) or keep < 1):
            raise CheckpointError(f"`keep` is {keep!r}. Pass a whole number from 1 up, or None to keep all.")
        _require_no_gradients(engine)
        return Contents(model, engine, extra, rank_extra)

    with torch.no_grad():
        contents, told = ranks.run(
            check, lambda own: (own.prints, own.ignored, bool(blocking), background.connected)
        )
        prints, ignored, blockings, connected = zip(*told, strict=True)
        if len(set(blockings)) > 1:
            raise CheckpointError("The ranks differ in `blocking`. Pass the same value on every rank.")
        given = as_path(root, "root")
        base = given.absolute()  # A background save must not follow a change of directory.

        def prepare() -> tuple[Parts, tuple[str, str] | None]:
            parts = contents.gather(prints, ignored)
            if not blocking:
                parts.snapshot()
            return parts, None if context.rank else folder.begin(base)

        (parts, _), ((unfinished, name), *_) = ranks.run(prepare, lambda result: result[1])
    target = _Target(base / unfinished, base / name, engine.update_count, keep)
    if blocking:
        _write(target, parts, ranks)
        return given / name
    if not all(connected):
        with context.all_or_nothing():
            background.connect(context.control.group)
    return background.start(target.path, partial(_write, target, parts))


def _require_no_gradients(engine: Engine) -> None:
    """A resumed run would lack them."""
    engine.state.require_closed_window("distopt.save()")
    engine.require_no_extras()
    if engine.state.has_gradients():
        raise CheckpointError(
            "A backward has run since the last update, and its gradients are no part of a checkpoint. Before "
            "distopt.save(), apply them with step() or flush(), or drop them with zero_grad()."
        )


@dataclass(frozen=True)
class _Target:
    unfinished: Path
    path: Path
    update_count: int
    keep: int | None


def _superseded(trained: set[Any], path: Path, manifest: Manifest) -> bool:
    """Whether the new checkpoint has all the parameters of this one. Another optimizer's must stay."""
    try:
        view = View(Reader(path, manifest.files), manifest.world_size, None, apart=False)
    except Exception:  # An altered file can raise anything, and must not fail a save that is published.
        return False
    return view.trained() <= trained


def _write(target: _Target, parts: Parts, ranks: Ranks) -> None:
    def write() -> Report:
        if not exists(target.unfinished):
            raise CheckpointError(
                f"{target.unfinished}, which the first rank has made, is not there. Give every rank the same "
                "root, on a file system that all of them see, and let no other job save into it."
            )
        return write_parts(target.unfinished, ranks.rank, parts)

    def publish() -> None:
        if reports:
            files, index = write_metadata(target.unfinished, reports)
            view = View(Reader(target.unfinished, files, index), ranks.size, None, apart=False)
            version = max(view.version(), *(report.version for report in reports))
            manifest = Manifest(ranks.size, target.update_count, files, version)
            folder.publish(target.unfinished, target.path, manifest)
            if target.keep is not None:
                folder.prune(target.path.parent, target.keep, partial(_superseded, view.trained()))

    try:
        report, _ = ranks.run(write)
        with ranks.guard():
            reports = ranks.control.collect(report, 0, "what the other ranks have written")
        ranks.run(publish)
    except Exception:
        if not ranks.rank:
            medium(target.path).abandon(target.unfinished)
        raise
