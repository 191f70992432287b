"""`save`: every rank writes its part into an unfinished folder, and the first then publishes that."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import nn

from distopt.checkpoint import folder
from distopt.checkpoint.background import Background, PendingSave, background_of, wait_for_saves_into
from distopt.checkpoint.contents import Contents
from distopt.checkpoint.files import open_files
from distopt.checkpoint.fit import signature
from distopt.checkpoint.index import Stored
from distopt.checkpoint.manifest import Manifest
from distopt.checkpoint.names import require_wrapped
from distopt.checkpoint.places import Location, Unreachable, as_path
from distopt.checkpoint.progress import Meter
from distopt.checkpoint.ranks import Ranks
from distopt.checkpoint.reader import Reader, open_checkpoint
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
    frozen: bool = True,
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
    frozen: bool = True,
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
    frozen: bool = True,
    blocking: bool = True,
) -> Path | PendingSave:
    """Collective, between updates. Add a checkpoint of the model and the optimizer under `root`.

    Args:
        root: The path or fsspec URL of a folder that all ranks see, and that no other job saves into.
        extra: What all ranks have alike, such as a scheduler's state. The first rank's is saved.
        rank_extra: What is this rank's own, such as its random state and its place in the data.
        keep: How many checkpoints to leave, this one included. The default is all.
        frozen: With False, leave out the frozen parameters that training has not changed. A load then needs a
            model that has them.
        blocking: With False, return once this rank has copied its part, and write in the background.

    Returns:
        The new checkpoint's path or, with `blocking=False`, a handle whose `wait()` gives it.

    Raises:
        CheckpointError: On every rank, if any rank cannot save. Earlier checkpoints stay as they are.
    """
    engine = require_wrapped(optimizer)
    background, context = background_of(optimizer), engine.context

    def check() -> Contents:
        background.finish()
        wait_for_saves_into(as_path(root, "root"))
        if keep is not None and (isinstance(keep, bool) or not isinstance(keep, int) or keep < 1):
            raise CheckpointError(f"`keep` is {keep!r}. Pass a whole number from 1 up, or None to keep all.")
        _require_no_gradients(engine)
        return Contents(model, engine, extra, rank_extra)

    with engine.collective(Op.SAVE), Ranks(context.job_control, context.all_or_nothing, "save") as ranks:
        with torch.no_grad():
            options = {"blocking": bool(blocking), "frozen": bool(frozen)}
            contents, told = ranks.run(check, lambda own: (options, background.connected, own.base))
            for name, value in options.items():
                if any(theirs[name] != value for theirs, _, _ in told):
                    raise CheckpointError(f"The ranks differ in `{name}`. Pass the same value on every rank.")
            bases = (set(base) for *_, base in _of_stage(engine, told))
            parts = _gather(contents, set.intersection(*bases), options, ranks)
        given = as_path(root, "root")
        base = given.absolute()  # A background save must not follow a change of directory.
        name, marker = ranks.on_first(partial(folder.begin, base))
        target = _Target(base / name / marker, engine.update_count, keep, contents.aliases(), background)
        if blocking:
            _write(target, parts, ranks)
            return given / name
        if not all(connected for _, connected, _ in told):
            with context.all_or_nothing():
                background.connect(context.job_control.group)
        return background.start(base / name, partial(_write, target, parts))


def _of_stage(engine: Engine, everyones: list[Any]) -> list[Any]:
    return everyones if engine.context.pipe is None else engine.context.pipe.of_members(everyones)


def _gather(contents: Contents, base: set[str], options: dict[str, bool], ranks: Ranks) -> Parts:
    engine, left_out = contents.engine, {}
    if not options["frozen"]:
        own, everyone = ranks.run(lambda: contents.digests_of(base), dict)
        everyone = _of_stage(engine, everyone)
        left_out = {name: one for name, one in own.items() if all(x.get(name) == one for x in everyone)}
    _, told = ranks.run(lambda: contents.look(base, left_out), lambda _: (contents.prints, contents.ignored))

    def gather() -> Parts:
        parts, device = contents.gather(*zip(*_of_stage(engine, told), strict=True)), engine.context.device
        if not options["blocking"]:
            parts.snapshot()
        elif device.type != "cpu":  # Another thread is going to read the tensors, on another stream.
            torch.accelerator.current_stream(device).synchronize()
        return parts

    parts, stages = ranks.run(gather, lambda _: contents.of_stage)
    if any(stages):
        ranks.run(lambda: contents.join_stages(list(filter(None, stages))))
    return parts


def _require_no_gradients(engine: Engine) -> None:
    """A resumed run would lack them."""
    engine.state.require_closed_window("distopt.save()")
    engine.require_no_extras()
    if engine.state.has_gradients() and not engine.saves_beside_gradients:
        raise CheckpointError(
            "A backward has run since the last update, and its gradients are no part of a checkpoint. Before "
            "distopt.save(), apply them with step() or flush(), or drop them with zero_grad()."
        )


@dataclass(frozen=True)
class _Target:
    marker: Path
    update_count: int
    keep: int | None
    aliases: dict[str, str]
    background: Background


def _prune(target: _Target, manifest: Manifest, index: dict[str, Stored], meter: Meter) -> None:
    """`keep` counts and removes what this run could load, and what it has saved itself."""
    path = target.marker.parent

    @cache
    def newest() -> View:
        with Reader(open_files(path, manifest.files, meter), index) as reader:
            return View(reader, manifest.world_size, None, apart=False)

    def is_ours(other: Path, theirs: Manifest) -> bool:
        if theirs.checksum == manifest.checksum:
            return True
        new = newest()
        if theirs.checksum in target.background.own and not new.left_out:
            return True
        try:
            with open_checkpoint(other, theirs, meter) as reader:
                old = View(reader, theirs.world_size, None, apart=False)
            if theirs.checksum in target.background.own:
                return (
                    new.left_out.items() <= old.left_out.items()
                )  # Or it may be the only one with the base.
            anywhere = not old.info["unshared"] or theirs.world_size == manifest.world_size
            return anywhere and signature(old) == signature(new)
        except Unreachable:
            raise
        except Exception:  # An altered file can raise anything, and must not fail a save that is published.
            return False

    assert target.keep is not None
    folder.prune(path.parent, target.keep, is_ours)


def _write(target: _Target, parts: Parts, ranks: Ranks) -> None:
    path, meter = target.marker.parent, ranks.meter
    meter.total = parts.nbytes

    def write() -> Report:
        if not folder.sees(target.marker):
            raise CheckpointError(
                f"{path}, which the first rank has made, is not there. Give every rank the same root, on a "
                "file system that all of them see, and let no other job save into it."
            )
        return write_parts(path, ranks.rank, parts, meter)

    def publish() -> None:
        if reports:
            files, index = write_metadata(path, reports, target.aliases, meter)
            manifest = Manifest.of(ranks.size, target.update_count, files)
            folder.publish(target.marker, manifest)
            target.background.own.add(manifest.checksum)
            meter.add()
            if target.keep is not None:
                _prune(target, manifest, index, meter)

    try:
        with ranks:
            report, _ = ranks.on_disk(folder.unless_taken(target.marker, write))
            with ranks.guard():
                reports = ranks.control.collect(report, 0, "what the other ranks have written")
            ranks.on_disk(folder.unless_taken(target.marker, publish))
    except Exception:
        parts.drop()
        ranks.clean_up(partial(folder.discard, path, keep_number=True))
        raise
