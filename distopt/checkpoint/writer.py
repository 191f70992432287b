"""Writes one rank's file, and the metadata of all, in the layout of torch.distributed.checkpoint."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from distopt._compat.checkpoint import metadata_of
from distopt.checkpoint.archives import Mould, memory
from distopt.checkpoint.files import SECTION_BYTES
from distopt.checkpoint.index import Chunk, Stored, require_whole
from distopt.checkpoint.manifest import METADATA, Checksum, File
from distopt.checkpoint.places import medium
from distopt.checkpoint.progress import Meter
from distopt.runtime import Box

Pieces = Sequence[bytes | memoryview]


class Parts:
    """What one rank writes. No other rank has any of it, so they need not compare their plans."""

    def __init__(self) -> None:
        self._items: list[tuple | None] = []
        """The key, the whole shape, the offsets and the data of each."""
        self._moulds: dict[tuple, Mould | None] = {}
        self.nbytes = 0

    def add_box(self, key: str, shape: Sequence[int], box: Box) -> None:
        self._items.append((key, tuple(shape), box.offsets, box.values))
        self.nbytes += box.values.nbytes

    def add_value(self, key: str, data: bytes | Callable[[], bytes]) -> None:
        """A function is called when its turn comes, so that large values are not all encoded at once."""
        self._items.append((key, (), (), data))

    def end_section(self) -> None:
        """Some loads want only what came before, or what comes after."""
        self._items.append(None)

    def snapshot(self) -> None:
        """Copy everything to the host, so that training can go on."""
        for index, item in enumerate(self._items):
            if item and isinstance(data := item[-1], Tensor):
                self._items[index] = (*item[:-1], data.to("cpu", copy=True))
            elif item and callable(data):
                self._items[index] = (*item[:-1], data())

    def drop(self) -> None:
        self._items = []

    def take(self, rows: list[tuple], file: str) -> Iterator[Pieces | None]:
        """The chunks of a file, for which this adds a `Report`'s rows. Memory goes as they go."""
        self._items.reverse()
        position, scalars = 0, dict[tuple, tuple[int, int]]()
        while self._items:
            if (item := self._items.pop()) is None:
                scalars.clear()
                yield None
                continue
            key, shape, offsets, data = item
            sizes: tuple[int, ...]
            if not isinstance(data, Tensor):
                dtype, sizes, pieces = None, (), [data() if callable(data) else data]
            else:
                dtype, sizes, data = data.dtype, tuple(data.shape), data.cpu()
                if not sizes and (scalar := (dtype, bytes(memory(data)))) in scalars:
                    rows.append((key, dtype, shape, file, *scalars[scalar], offsets, sizes))
                    continue
                pieces = list(self._archive(data))
            length = sum(map(len, pieces))
            if dtype and not sizes:
                scalars[scalar] = position, length
            rows.append((key, dtype, shape, file, position, length, offsets, sizes))
            position += length
            yield pieces

    def _archive(self, tensor: Tensor) -> Pieces:
        kind = (tensor.dtype, tensor.shape, tensor.stride())
        if (mould := self._moulds.get(kind)) and (pieces := mould.around(tensor)):
            return pieces
        if tensor.untyped_storage().nbytes() != tensor.nbytes:
            tensor = tensor.clone()  # torch would write the whole storage.
        torch.save(tensor, stream := io.BytesIO())
        if kind not in self._moulds:
            self._moulds[kind] = Mould.of(stream.getvalue(), tensor)
        return [stream.getbuffer()]


class Report(NamedTuple):
    """What one rank has written. Its rows are plain tuples, which travel faster than objects."""

    name: str
    file: File
    rows: list[tuple]
    """The key, dtype and shape of each chunk's tensor, and then the chunk's fields."""


def _write(path: Path, chunks: Iterable[Pieces | None], meter: Meter) -> File:
    """A section ends at a None, and where it would get too long."""
    lengths, checksums = [0], [Checksum()]
    try:
        with medium(path).create(path) as stream:
            for pieces in chunks:
                length = sum(map(len, pieces or ()))
                # Two chunks of the largest size still fit, with what is around their elements.
                if lengths[-1] and (pieces is None or lengths[-1] + length > SECTION_BYTES * 1.1):
                    lengths.append(0)
                    checksums.append(Checksum())
                for piece in pieces or ():
                    checksums[-1].update(piece)
                    stream.write(piece)
                lengths[-1] += length
                meter.add(length)
    except Exception as error:
        with contextlib.suppress(Exception):  # The save may be long over, and nobody else would remove it.
            medium(path).remove(path)
        if isinstance(error, OSError) and error.errno:
            error.filename = error.filename or str(path)
        raise
    return File(sum(lengths), [(n, one.hexdigest()) for n, one in zip(lengths, checksums, strict=True) if n])


def write_parts(path: Path, rank: int, parts: Parts, meter: Meter) -> Report:
    name, rows = f"__{rank}_0.distcp", list[tuple]()
    return Report(name, _write(path / name, parts.take(rows, name), meter), rows)


def write_metadata(
    path: Path, reports: Sequence[Report], aliases: Mapping[str, str], meter: Meter
) -> tuple[dict[str, File], dict[str, Stored]]:
    """Returns all the files of the checkpoint, and its index. Raises unless the chunks make whole tensors.

    `aliases` are keys that stand for the same chunks as another.
    """
    index: dict[str, Stored] = {}
    for key, dtype, shape, *chunk in (row for report in reports for row in report.rows):
        index.setdefault(key, Stored([], dtype, shape)).chunks.append(Chunk(*chunk))
    for key, stored in index.items():
        require_whole(key, stored)
    index |= {key: index[other] for key, other in aliases.items() if other in index}
    metadata = _write(path / METADATA, [[pickle.dumps(metadata_of(index))]], meter)
    return {METADATA: metadata} | {report.name: report.file for report in reports}, index
