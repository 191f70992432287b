"""Paths and URLs, and the few things that checkpoints ask of a disk or a store. Renaming is not one."""

import contextlib
import errno
import inspect
import os
import re
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from distopt.errors import CheckpointError

Location = str | os.PathLike[str]
MARKER = ".unfinished"
"""How the names of files begin which say that their folder is being written or removed."""
MISSING = (FileNotFoundError, NotADirectoryError)
_CANNOT = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


class Unreachable(CheckpointError):
    """The disk or the store has failed to answer, which says nothing about the checkpoint."""


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """An error that says that something is missing passes through. Any other becomes `Unreachable`."""
    try:
        yield
    except (*MISSING, CheckpointError):
        raise
    except Exception as error:  # Each store's library has errors of its own.
        raise Unreachable(
            f"{path} cannot be read ({type(error).__name__}: {error}). Check the permissions and the "
            "connection, and try again."
        ) from error


def new_marker() -> str:
    return f"{MARKER}-{uuid.uuid4().hex}"


def exists(path: Path) -> bool:
    """Unlike the method of that name, this never takes a failed request for a no."""
    return medium(path).status(path) is not None


def is_file(path: Path) -> bool:
    status = medium(path).status(path)
    return status is not None and stat.S_ISREG(status.st_mode)


def as_path(location: Any, role: str) -> Path:
    """For a URL, this is a `UPath`, which has the same methods."""
    is_path = isinstance(location, str | os.PathLike) or hasattr(location, "storage_options")
    if not is_path or not str(location):
        hint = " distopt.latest() gives None while there is no checkpoint; test for that." * (
            location is None
        )
        raise CheckpointError(
            f"The {role} is {location!r:.80}.{hint} Pass the path or URL of a folder that all ranks see."
        )
    if "://" not in str(location):
        if _was_url(path := Path(location)):
            raise CheckpointError(
                f"The {role} {location} looks like a URL that has lost a slash, as in a pathlib.Path "
                "or after os.path.abspath. Pass the URL as a string, such as 's3://bucket/run'."
            )
        return path.expanduser()
    from upath import UPath

    try:
        url: Any = UPath(location)
        return Path(url.path) if "file" in url.fs.protocol else url
    except (ImportError, ValueError) as error:
        raise CheckpointError(
            f"The {role} {location} cannot be opened ({error}). Check the URL, and install fsspec's package "
            "for it, such as s3fs or gcsfs."
        ) from None


def _was_url(path: Path) -> bool:
    """`Path("s3://bucket")` is s3:/bucket on the local disk, and may have been made absolute since."""
    if re.match(r"[A-Za-z][\w+.:-]+:/", path.as_posix()):  # One letter would be a drive.
        return True
    from fsspec import available_protocols  # type: ignore[import-untyped]

    return any(part.endswith(":") and part[:-1] in available_protocols() for part in path.parts)


class Disk:
    """Any plain path. It may be a bucket that is mounted as a folder, where a file is written only once."""

    def status(self, path: Path) -> os.stat_result | None:
        with contextlib.suppress(*MISSING), self._asking(path):
            return path.stat()
        return None

    def _asking(self, path: Path) -> contextlib.AbstractContextManager[None]:
        return reaching(path)

    def names(self, folder: Path) -> set[str]:
        with contextlib.suppress(*MISSING), reaching(folder):
            return set(os.listdir(folder))
        return set()

    def sizes(self, folder: Path, names: Iterable[str]) -> dict[str, int]:
        """Of those of these files that are there."""
        found = ((name, self.status(folder / name)) for name in names)
        return {name: one.st_size for name, one in found if one and stat.S_ISREG(one.st_mode)}

    def survey(self, root: Path, prefix: str) -> dict[str, set[str] | None]:
        """What each folder of such a name holds. None stands for a file or a link."""
        paths = (root / name for name in self.names(root) if name.startswith(prefix))
        return {path.name: None if path.is_symlink() or is_file(path) else self.names(path) for path in paths}

    def read(self, path: Path, start: int | None = None, stop: int | None = None) -> bytes:
        with reaching(path), path.open("rb") as stream:
            stream.seek(start or 0)
            return stream.read(None if stop is None else stop - (start or 0))

    def make_folder(self, path: Path) -> None:
        new = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        for folder in new:
            self.sync(folder.parent)

    @contextlib.contextmanager
    def create(self, path: Path) -> Iterator[IO[bytes]]:
        """The file is durable once this has ended."""
        with open(path, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def put(self, path: Path, data: bytes) -> None:
        with self.create(path) as stream:
            stream.write(data)

    def sync(self, path: Path) -> None:
        """Make a file, or the names in a folder, durable."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT:
                raise
        finally:
            os.close(descriptor)

    def remove(self, path: Path) -> None:
        """A link goes, and what it points to stays."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def remove_if_empty(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            folder.rmdir()

    @contextlib.contextmanager
    def replacing(self, path: Path) -> Iterator[Path]:
        """A local file to write, which then takes the place of `path` as a whole."""
        beside = self._renames(path.parent)
        with tempfile.TemporaryDirectory(prefix=f"{MARKER}-", dir=path.parent if beside else None) as folder:
            yield (local := Path(folder, path.name))
            if beside:
                (ordinary := Path(folder, "mode")).touch()
                shutil.copymode(ordinary, local)  # safetensors makes files that only their owner can read.
                self.sync(local)
                local.replace(path)
                self.sync(path.parent)
            else:
                self._upload(local, path)

    def replaces_whole(self, folder: Path) -> bool:
        """Whether a file there stays as it is if `replacing` fails."""
        return self._renames(folder)

    def _renames(self, folder: Path) -> bool:
        first, second = folder / new_marker(), folder / new_marker()
        self.put(first, b"")
        try:
            self.remove(first.rename(second))
        except OSError:
            self.remove(first)
            return False
        return True

    def _upload(self, local: Path, path: Path) -> None:
        with local.open("rb") as source, self.create(path) as stream:
            shutil.copyfileobj(source, stream)


class ObjectStore(Disk):
    """Any URL. An object appears whole or not at all."""

    @contextlib.contextmanager
    def _asking(self, path: Any) -> Iterator[None]:
        """Other ranks write there too, so a listing that fsspec remembers is out of date at once."""
        path.fs.invalidate_cache()
        try:
            with reaching(path):
                yield
        finally:
            path.fs.invalidate_cache()

    def _listing(self, folder: Any) -> dict[str, dict[str, Any]]:
        with contextlib.suppress(*MISSING), self._asking(folder):
            entries = (one for one in folder.fs.ls(folder.path, detail=True) if _below(folder, one["name"]))
            return {PurePosixPath(entry["name"]).name: entry for entry in entries}
        return {}

    def names(self, folder: Path) -> set[str]:
        return set(self._listing(folder))

    def sizes(self, folder: Path, names: Iterable[str]) -> dict[str, int]:
        files = {name: one["size"] for name, one in self._listing(folder).items() if one["type"] == "file"}
        return {name: files[name] for name in names if name in files}

    def survey(self, root: Any, prefix: str) -> dict[str, set[str] | None]:
        if "prefix" not in inspect.signature(root.fs.find).parameters:
            return super().survey(root, prefix)  # Here `find` would go folder by folder too, and hide errors.
        contents: dict[str, Any] = {}
        with contextlib.suppress(*MISSING), self._asking(root):
            for key in root.fs.find(root.path, prefix=prefix):
                name, *inside = _below(root, key)
                contents[name] = {*(contents.get(name) or ()), inside[0]} if inside else contents.get(name)
        return contents

    def read(self, path: Any, start: int | None = None, stop: int | None = None) -> bytes:
        with reaching(path):
            return bytes(path.fs.cat_file(path.path, start=start or 0, end=stop))

    def make_folder(self, path: Any) -> None:
        """A store with buckets has no folders, and would make a bucket by a mistyped name."""
        if not hasattr(path.fs, "split_path"):
            path.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def create(self, path: Path) -> Iterator[IO[bytes]]:
        with path.open("wb") as stream:
            yield stream

    def put(self, path: Any, data: bytes) -> None:
        """In one request. A stream that is interrupted would still upload what it has so far."""
        path.fs.pipe_file(path.path, data)

    def sync(self, path: Path) -> None:
        pass

    def remove(self, path: Any) -> None:
        """`unlink` would read a name with brackets as a pattern, and remove whatever matches that."""
        with contextlib.suppress(FileNotFoundError):
            path.fs.rm_file(path.path)

    def remove_if_empty(self, folder: Any) -> None:
        if not hasattr(folder.fs, "split_path"):
            with contextlib.suppress(OSError):
                folder.fs.rmdir(folder.path)

    def replaces_whole(self, folder: Path) -> bool:
        return True

    def _renames(self, folder: Path) -> bool:
        return False

    def _upload(self, local: Path, path: Any) -> None:
        path.fs.put_file(str(local), path.path)


def is_url(path: Path) -> bool:
    return hasattr(path, "storage_options")


def medium(path: Path) -> Disk:
    return ObjectStore() if is_url(path) else Disk()


def _below(folder: Any, key: str) -> tuple[str, ...]:
    return PurePosixPath("/", key).relative_to(PurePosixPath("/", folder.path)).parts
