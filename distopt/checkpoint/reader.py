"""Reads any part of any tensor from its chunks, and runs no code that they name."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distopt.checkpoint import values
from distopt.checkpoint.archives import Mould, memory
from distopt.checkpoint.files import Files, open_files
from distopt.checkpoint.index import Chunk, Stored, read_index
from distopt.checkpoint.manifest import METADATA, RESTORE, Manifest
from distopt.checkpoint.progress import Meter
from distopt.errors import CheckpointError
from distopt.runtime import Box

Region = tuple[Sequence[int], Sequence[int]]
"""The offsets and the sizes of a rectangular part of a tensor."""


def copy_overlap(target: Box, source: Box) -> None:
    common = overlap(region(target), region(source))
    if common is not None:
        _part(target, common).copy_(_part(source, common))


def _part(box: Box, common: Sequence[tuple[int, int]]) -> Tensor:
    return box.values[
        tuple(slice(low - at, high - at) for (low, high), at in zip(common, box.offsets, strict=True))
    ]


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and not (tensor.is_conj() or tensor.is_neg() or tensor.requires_grad)
    )


def region(box: Box) -> Region:
    return box.offsets, box.values.shape


def overlap(one: Region, another: Region) -> list[tuple[int, int]] | None:
    sides = zip(*one, *another, strict=True)
    common = [(max(ours, theirs), min(ours + size, theirs + other)) for ours, size, theirs, other in sides]
    return common if all(low < high for low, high in common) else None


def whole_box(tensor: Tensor) -> Box:
    return Box((0,) * tensor.ndim, tensor)


def open_checkpoint(path: Path, manifest: Manifest, meter: Meter) -> "Reader":
    files = open_files(path, manifest.files, meter)
    data = files.whole(METADATA)
    try:
        return Reader(files, read_index(data, manifest.files))
    except Exception as error:
        raise CheckpointError(f"{path / METADATA} is not valid: {error}. {RESTORE}") from None


class Reader(AbstractContextManager["Reader"]):
    """With `raw`, a chunk is only its elements, in the order of their indices. Use it in a `with`."""

    def __init__(self, files: Files, index: dict[str, Stored], raw: bool = False) -> None:
        self.files, self.path, self.index, self._raw = files, files.path, index, raw
        self._moulds: dict[tuple, Mould | None] = {}
        self._scalars: dict[Chunk, Tensor] = {}
        """Equal ones share their bytes, as the step counts of most parameters do."""

    def __exit__(self, *_: object) -> None:
        self.files.close()

    def _name(self, key: str, chunk: Chunk) -> str:
        return f"`{key}` in {self.path / chunk.file}"

    def _invalid(self, key: str, chunk: Chunk) -> CheckpointError:
        return CheckpointError(f"{self._name(key, chunk)} is not valid. {RESTORE}")

    def _tensor(self, key: str, chunk: Chunk, place: Tensor | None) -> Tensor:
        """If it lay in memory as `place` does, it is read straight into that."""
        dtype, stream = self.index[key].dtype, self.files.at(chunk)
        kind = (dtype, chunk.sizes, chunk.length)
        if self._raw and kind not in self._moulds:
            self._moulds[kind] = Mould(b"", [], torch.empty(chunk.sizes, device="meta").stride())
        mould = self._moulds.get(kind)
        head = stream.read(len(mould.head)) if mould else b""
        if mould and head == mould.head:
            if (
                place is None
                or (place.dtype, place.stride()) != (dtype, mould.strides)
                or not _is_plain(place)
            ):
                place = torch.empty_strided(chunk.sizes, mould.strides, dtype=dtype, device="cpu")
            if stream.readinto(memory(place)) != place.nbytes:
                raise self._invalid(key, chunk)
            return place
        archive = head + stream.read(chunk.length - len(head))
        tensor = values.decode(archive, self._name(key, chunk))
        if type(tensor) is not Tensor or (tensor.shape, tensor.dtype) != (chunk.sizes, dtype):
            raise self._invalid(key, chunk)
        self._moulds[kind] = Mould.of(archive, tensor)
        return tensor

    def chunks(self, key: str, regions: list[Region] | None = None) -> list[Chunk]:
        """Those that reach into these parts of a tensor, or all."""
        chunks = self.index[key].chunks
        if regions is None:
            return chunks
        return [one for one in chunks if any(overlap(own, one[3:]) is not None for own in regions)]

    def read_into(self, key: str, targets: Sequence[Box]) -> None:
        """Only the chunks that reach into the targets are read, one at a time."""
        for chunk in self.index[key].chunks:
            first = targets[0] if len(targets) == 1 else None
            if first and chunk.length and (first.offsets, first.values.shape) == chunk[3:]:
                if (tensor := self._tensor(key, chunk, first.values)) is not first.values:
                    first.values.copy_(tensor)
                continue
            overlaps = [(box, overlap(region(box), chunk[3:])) for box in targets]
            if parts := [(box, common) for box, common in overlaps if common is not None]:
                whole = _part(*parts[0])
                place = whole if len(parts) == 1 and whole.shape == chunk.sizes else None
                tensor = self._tensor(key, chunk, place)
                for box, _ in parts if tensor is not place else ():
                    copy_overlap(box, Box(chunk.offsets, tensor))

    def read(self, key: str) -> Any:
        """A value, or a whole tensor on the host."""
        stored = self.index.get(key)
        if stored is None:
            raise CheckpointError(f"{self.path / METADATA} does not list `{key}`. {RESTORE}")
        if stored.dtype is None:
            chunk = stored.chunks[0]
            return values.decode(self.files.at(chunk).read(chunk.length), self._name(key, chunk))
        if not stored.shape:
            if (chunk := stored.chunks[0]) not in self._scalars:
                self._scalars[chunk] = self._tensor(key, chunk, None)
            return self._scalars[chunk].clone()
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read_into(key, [whole_box(tensor)])
        return tensor
