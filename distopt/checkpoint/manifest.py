"""The manifest, which makes a folder a checkpoint, and has the checksums of its files."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from distopt.checkpoint.places import MISSING, medium
from distopt.errors import CheckpointError

FORMAT, VERSION = "distopt-checkpoint", 5
MANIFEST, METADATA = "manifest.json", ".metadata"
RESTORE = "Restore the checkpoint from a copy, or load an older one."
Checksum = xxhash.xxh3_64


class NewerFormat(CheckpointError):
    pass


class NoManifest(CheckpointError):
    pass


def altered(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} was altered: it does not match its checksum. {RESTORE}")


@dataclass(frozen=True)
class File:
    bytes: int
    sections: list[tuple[int, str]]
    """The length and the checksum of each part of it. No chunk lies in two."""
    sha256: str | None = None
    """Of the whole file, which is what formats 1 to 3 have in place of sections."""


@dataclass(frozen=True)
class Manifest:
    world_size: int
    update_count: int
    files: dict[str, File]
    version: int
    checksum: str
    """Of all else in it, so it tells this checkpoint from others."""

    @classmethod
    def of(cls, world_size: int, update_count: int, files: dict[str, File]) -> "Manifest":
        unsigned = cls(world_size, update_count, files, VERSION, "")
        return replace(unsigned, checksum=Checksum(_canonical(unsigned._fields())).hexdigest())

    def _fields(self) -> dict[str, Any]:
        files = {name: {"bytes": file.bytes, "sections": file.sections} for name, file in self.files.items()}
        sizes = {"world_size": self.world_size, "update_count": self.update_count}
        return {"format": FORMAT, "version": VERSION, **sizes, "files": files}

    def encoded(self) -> bytes:
        return json.dumps(self._fields() | {"xxh3": self.checksum}).encode() + b"\n"


def _canonical(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()


def _parsed(fields: dict[str, Any]) -> Manifest:
    old, files = fields["version"] < 5, {}
    checksum = fields.pop("sha256" if old else "xxh3")
    intact = checksum == (hashlib.sha256 if old else Checksum)(_canonical(fields)).hexdigest()
    for name, entry in fields["files"].items():
        sections = [] if old else [(int(length), str(own)) for length, own in entry["sections"]]
        files[name] = File(int(entry["bytes"]), sections, str(entry["sha256"]) if old else None)
        intact &= Path(name).name == name and (old or sum(n for n, _ in sections) == entry["bytes"])
    if not intact or METADATA not in files:
        raise ValueError
    return Manifest(
        int(fields["world_size"]), int(fields["update_count"]), files, fields["version"], checksum
    )


def read_manifest(path: Path) -> Manifest:
    """Also makes sure that every file is there, and has its size."""
    source = path / MANIFEST
    try:
        fields = json.loads(medium(path).read(source))
    except MISSING:
        raise NoManifest(
            f"There is no distopt checkpoint at {path}: {source} is missing. Pass a folder that "
            "distopt.save() made, or one of safetensors. For a file from torch.save, use load_state_dict()."
        ) from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{source} cannot be read ({error}). {RESTORE}") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise NoManifest(f"{source} is not distopt's. Pass a folder that distopt.save() made.")
    if isinstance(version := fields.get("version"), int) and version > VERSION:
        raise NewerFormat(
            f"{source} is of format {version}, and this distopt reads up to {VERSION}. Upgrade distopt."
        )
    try:
        manifest = _parsed(fields)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise altered(source) from None
    require_files(path, manifest)
    return manifest


def require_files(path: Path, manifest: Manifest) -> None:
    sizes = medium(path).sizes(path, manifest.files)
    for name, file in manifest.files.items():
        if name not in sizes:
            raise CheckpointError(f"{path / name} is missing. {RESTORE}")
        if sizes[name] != file.bytes:
            raise CheckpointError(
                f"{path / name} has {sizes[name]} bytes, and was saved with {file.bytes}. {RESTORE}"
            )
