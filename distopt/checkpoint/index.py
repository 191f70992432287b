"""Where each part of each tensor lies in the files. Reading that from `.metadata` runs no code."""

import io
import math
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from distopt._compat.checkpoint import METADATA_GLOBALS
from distopt.checkpoint.manifest import File

# Loading holds one chunk at a time, and reads all of a chunk to get any of it.
CHUNK_BYTES = 4 << 20


class _Record:
    """Takes the place of any of torch's classes in the metadata. It only holds data."""

    state: Any

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in METADATA_GLOBALS:
            # A class of its own each time, since a pickle can set attributes on whatever it names.
            return type(name, (_Record,), {})
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")


class Chunk(NamedTuple):
    file: str
    position: int
    length: int
    offsets: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()


class Stored(NamedTuple):
    """A tensor in chunks or, without a dtype, a Python value in one."""

    chunks: list[Chunk]
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.dtype else 0


def require_whole(key: str, stored: Stored) -> None:
    chunks, shape = stored.chunks, stored.shape
    if len(chunks) == 1 and chunks[0].sizes == shape and not any(chunks[0].offsets):
        return
    inside = all(
        0 <= low <= low + size <= whole
        for chunk in chunks
        for low, size, whole in zip(chunk.offsets, chunk.sizes, shape, strict=True)
    )
    distinct = {chunk.offsets: chunk.sizes for chunk in chunks}
    if (
        not inside
        or len(distinct) < len(chunks)
        or sum(map(math.prod, distinct.values())) != math.prod(shape)
    ):
        raise ValueError(f"the parts of {key} do not add up to the whole")


def read_index(data: bytes, files: Mapping[str, File]) -> dict[str, Stored]:
    """An altered file can make this raise anything."""
    metadata, places = _Unpickler(io.BytesIO(data)).load().state, {}
    for index, info in metadata["storage_data"].items():
        name, position, length = (info.state[field] for field in ("relative_path", "offset", "length"))
        if name not in files or not 0 <= position <= position + length <= files[name].bytes:
            raise ValueError(f"{index.state['fqn']} lies outside the checkpoint's files")
        places[index.state["fqn"], index.state.get("offset")] = (name, position, length)
    result = {}
    for key, record in metadata["state_dict_metadata"].items():
        if type(record).__name__ == "BytesStorageMetadata":
            result[key] = Stored([Chunk(*places[key, None])])
            continue
        shape, parts = record.state["size"], [chunk.state for chunk in record.state["chunks"]]
        chunks = [Chunk(*places[key, part["offsets"]], part["offsets"], part["sizes"]) for part in parts]
        result[key] = Stored(chunks, record.state["properties"].state[0], shape)
        require_whole(key, result[key])
    return result
