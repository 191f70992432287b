"""Checkpoints as numbered folders under a root: how one is begun, published and removed, on any store.

A checkpoint is written under its final name, and its manifest comes last. Whoever writes or removes one
first puts a marker of a new name into the folder, and then looks at what else is there. So of two jobs that
meet, at least one sees the other, and gives way. A failed save leaves its marker, so that its number is not
given out again while a slow rank may still be writing.
"""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from distopt.checkpoint.manifest import MANIFEST, Manifest, NewerFormat, read_manifest, require_files
from distopt.checkpoint.places import MARKER, MISSING, Unreachable, exists, is_file, medium, new_marker
from distopt.errors import CheckpointError

Result = TypeVar("Result")
_PREFIX = "checkpoint-"
_NUMBERED = re.compile(_PREFIX + "([0-9]{6,})")
_being_loaded: list[str] = []


def another_job(root: Path) -> CheckpointError:
    return CheckpointError(
        f"Another job is saving into {root}, and has got in the way of this save. Give each job a root of "
        "its own, and save again."
    )


def _markers(names: Iterable[str]) -> set[str]:
    return {name for name in names if name.startswith(MARKER)}


def is_complete(path: Path) -> bool:
    try:
        read_manifest(path)
    except Unreachable:
        raise
    except CheckpointError as error:
        return isinstance(error, NewerFormat)
    return True


def _survey(root: Path) -> list[tuple[int, Path, bool]]:
    """The number and the path of each checkpoint, newest first, and whether it is unfinished."""
    found = []
    for name, files in medium(root).survey(root, _PREFIX).items():
        if match := _NUMBERED.fullmatch(name):
            marked = files is not None and (not files or bool(_markers(files)))
            unfinished = marked and not (MANIFEST in (files or ()) and is_complete(root / name))
            found.append((int(match[1]), root / name, unfinished))
    return sorted(found, key=lambda entry: -entry[0])


def _published(root: Path) -> list[Path]:
    return [path for _, path, unfinished in _survey(root) if not unfinished]


def newest(root: Path) -> Path | None:
    """Whether it is damaged or not."""
    return next(iter(_published(root)), None)


def newest_intact(root: Path) -> Path | None:
    if exists(root / MANIFEST) or is_file(root):
        raise CheckpointError(
            f"{root} is no folder of checkpoints. Pass the root that distopt.save() was given."
        )
    for path in _published(root):
        try:
            read_manifest(path)
        except Unreachable:
            raise
        except NewerFormat:
            pass  # To go back to an older one would lose its progress; let `load` say so.
        except CheckpointError as error:
            warnings.warn(f"Passing over an incomplete checkpoint: {error}", stacklevel=3)
            continue
        return path
    return None


def begin(root: Path) -> tuple[str, str]:
    """Take the next number. Returns the names of the folder and of its marker."""
    if exists(root / MANIFEST):
        raise CheckpointError(f"{root} is a checkpoint itself. Pass the folder that holds the checkpoints.")
    earlier, store, marker = _survey(root), medium(root), new_marker()
    path = root / f"{_PREFIX}{earlier[0][0] + 1 if earlier else 1:06d}"
    store.make_folder(path)
    store.put(path / marker, b"")
    if store.names(path) != {marker}:
        store.remove(path / marker)
        raise another_job(root)
    for _, other, unfinished in earlier:
        if unfinished:
            discard(other)  # What a failed save or a killed job has left.
    return path.name, marker


def sees(marker: Path) -> bool:
    """Whether this rank sees the marker that the first has made."""
    # NFS remembers for a minute that a folder was missing, unless it is asked to make that.
    medium(marker).make_folder(marker.parent)
    if not (found := exists(marker)):
        medium(marker).remove_if_empty(marker.parent)
    return found


def unless_taken(marker: Path, work: Callable[[], Result]) -> Callable[[], Result]:
    """For work in a checkpoint's folder, which fails in many ways if another job removes that."""

    def explained() -> Result:
        try:
            return work()
        except MISSING:
            if exists(marker):
                raise
            raise another_job(marker.parent.parent) from None

    return explained


def publish(marker: Path, manifest: Manifest) -> None:
    """All other files are durable by now."""
    path, store = marker.parent, medium(marker)
    store.sync(path)
    store.put(path / MANIFEST, manifest.encoded())
    store.sync(path)
    if _markers(store.names(path)) != {marker.name}:
        raise another_job(path.parent)
    require_files(path, manifest)
    with contextlib.suppress(Exception):  # Beside a manifest it does no harm.
        store.remove(marker)


def discard(path: Path, keep_number: bool = False) -> None:
    """Remove a checkpoint unless it is complete after all. What fails now is left to the next save."""
    store = medium(path)
    with contextlib.suppress(Exception):  # Each store's library has errors of its own.
        store.put(marker := path / new_marker(), b"")
        if is_complete(path):
            store.remove(marker)
        else:
            _empty(marker, keep_number)


def _empty(marker: Path, keep_number: bool = False) -> None:
    """In this order, whatever is left after an error is unfinished."""
    path, store = marker.parent, medium(marker)
    for name in sorted(store.names(path) - {marker.name}, key=lambda name: name != MANIFEST):
        store.remove(path / name)
    if not keep_number:
        store.remove(marker)
        store.remove_if_empty(path)


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Meanwhile, no save of this process removes that checkpoint."""
    _being_loaded.append(name := str(path.resolve()))
    try:
        yield
    finally:
        _being_loaded.remove(name)


def prune(root: Path, keep: int, ours: Callable[[Path, Manifest], bool]) -> None:
    """Remove all but the newest complete checkpoints that are `ours`. All else is left alone.

    A failure only warns, since the new checkpoint is published, and the next save tries again.
    """
    try:
        paths = _published(root)
    except Unreachable as error:
        warnings.warn(f"Old checkpoints could not be removed: {error}", stacklevel=2)
        return
    for path in paths:
        try:
            if not ours(path, read_manifest(path)):
                continue
            keep -= 1
            if keep >= 0 or str(path.resolve()) in _being_loaded:
                continue
            if path.is_symlink():
                medium(root).remove(path)
            else:
                medium(root).put(marker := path / new_marker(), b"")
                _empty(marker)
        except MISSING:
            pass
        except Exception as error:  # Each store's library has errors of its own.
            damaged = isinstance(error, CheckpointError) and not isinstance(error, Unreachable)
            if not damaged:
                warnings.warn(f"`keep` has passed over {path}, and left it there: {error}", stacklevel=2)
