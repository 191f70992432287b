"""Whole weights as safetensors, in the layout of a model on the Hugging Face Hub."""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from distopt.checkpoint.files import open_files
from distopt.checkpoint.folder import is_complete
from distopt.checkpoint.index import CHUNK_BYTES, Chunk, Stored
from distopt.checkpoint.manifest import MANIFEST
from distopt.checkpoint.places import MARKER, is_file, medium
from distopt.checkpoint.progress import Meter
from distopt.checkpoint.reader import Reader, Region
from distopt.errors import CheckpointError
from distopt.runtime import tiles

FILE_BYTES = 256 << 20
"""A rank reuses one file's memory, and fresh memory is slow. A large model's files are up to 4 times this."""
SINGLE = "model.safetensors"
_INDEX = ".index.json"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}(\.\d+)?\.safetensors")
_NOTES = "distopt"
_LONGEST_HEADER = 100_000_000
_DTYPES = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F8_{kind.upper()}": getattr(torch, f"float8_{kind}") for kind in ("e5m2", "e5m2fnuz", "e4m3fnuz")},
    **{"F8_E4M3": torch.float8_e4m3fn, "BF16": torch.bfloat16, "BOOL": torch.bool, "C64": torch.complex64},
}


def require_storable(name: str, dtype: torch.dtype | None) -> None:
    """`dtype` is None for anything but a plain, dense tensor."""
    if dtype not in _DTYPES.values():
        kind = f"of {dtype}" if dtype else "not a plain, dense tensor"
        raise CheckpointError(
            f"The model's {name} is {kind}, which safetensors cannot hold. Drop or convert it in a hook of "
            "register_state_dict_post_hook(), or keep the model as a checkpoint of distopt.save()."
        )


def prepare_folder(folder: Path) -> set[str]:
    """Returns the names there that an export must not write to."""
    store = medium(folder)
    if MANIFEST in (names := store.names(folder)) and is_complete(folder):
        raise CheckpointError(f"{folder} is a checkpoint, which `keep` may remove. Pass another folder.")
    store.make_folder(folder)
    return names - {SINGLE} if SINGLE in names and store.replaces_whole(folder) else names


class Output:
    """The files for tensors of these `sizes`. An earlier export stays whole until this one is.

    So several files get other names than those that are `taken`, and the index then switches to them.
    """

    def __init__(
        self, folder: Path, sizes: Mapping[str, int], notes: dict[str, Any], taken: set[str]
    ) -> None:
        self.folder, self.total = folder, sum(sizes.values())
        notes = {key: value for key, value in notes.items() if value}
        self._metadata = {"format": "pt"} | ({_NOTES: json.dumps(notes)} if notes else {})
        limit = min(max(FILE_BYTES, self.total // 64), 4 * FILE_BYTES)
        even = self.total / max(1, math.ceil(self.total / limit))
        batches, used = [list[str]()], 0
        for key, size in sizes.items():
            if used and size and (used >= even or used + size > limit):
                batches.append([])
                used = 0
            batches[-1].append(key)
            used += size
        stems = [f"model-{number + 1:05d}-of-{len(batches):05d}" for number in range(len(batches))]
        choices = ([f"{stem}{f'.{n}' * (n > 1)}.safetensors" for stem in stems] for n in count(1))
        names = (
            [SINGLE] if len(batches) == 1 and SINGLE not in taken else next(filter(taken.isdisjoint, choices))
        )
        self.files = dict(zip(names, batches, strict=True))

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        with medium(self.folder).replacing(self.folder / name) as local:
            safetensors.torch.save_file(tensors, local, self._metadata)

    def finish(self) -> list[Path]:
        """Once all files are written. Returns them."""
        store, names = medium(self.folder), list(self.files)
        if names != [SINGLE]:
            places = {key: name for name, keys in self.files.items() for key in keys}
            with store.replacing(self.folder / (SINGLE + _INDEX)) as local:
                index = {"metadata": {"total_size": self.total}, "weight_map": places}
                local.write_bytes(json.dumps(index, indent=2).encode() + b"\n")
            names.append(SINGLE + _INDEX)
        others = store.names(self.folder) - set(names)
        markers = (name for name in others if name.startswith(MARKER))
        for name in (*others & {SINGLE, SINGLE + _INDEX}, *filter(_SHARD.fullmatch, others), *markers):
            store.remove(self.folder / name)
        return [self.folder / name for name in names]

    def abandon(self, *others: str) -> None:
        """If not all files could be written."""
        with contextlib.suppress(Exception):  # Each store's library has errors of its own.
            for name in (*self.files.keys() - {SINGLE}, *others):
                medium(self.folder).remove(self.folder / name)


def _damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged or incomplete: {cause}. Download or export it again.")


def find_files(path: Path) -> list[Path]:
    """The files of weights that `path` stands for, if any."""
    if is_file(path):
        return [path] if path.suffix == ".safetensors" else []
    names = medium(path).names(path)
    indices = sorted(name for name in names if name.endswith(".safetensors" + _INDEX))
    files = sorted(name for name in names if name.endswith(".safetensors"))
    found = [name for name in (SINGLE, SINGLE + _INDEX) if name in names][:1] or indices or files
    if len(found) > 1 or (found == files != [] and _SHARD.fullmatch(found[0])):
        raise CheckpointError(
            f"{path} has {', '.join(found[:3])}, but neither {SINGLE} nor {SINGLE + _INDEX}. If a download "
            "or an export has broken off, repeat it. Otherwise pass the one .safetensors file that you mean."
        )
    if not found or found[0] not in indices:
        return [path / name for name in found]
    try:
        listed = list(dict.fromkeys(json.loads(medium(path).read(path / found[0]))["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path / found[0], repr(error)) from None
    if not listed:
        raise _damaged(path / found[0], "it lists no weights")
    for name in (name for name in listed if name not in names):
        raise _damaged(path, f"it lacks {name}, which {found[0]} lists")
    return [path / name for name in listed]


def _read_header(path: Path, size: int) -> tuple[dict[str, Stored], dict[str, Any]]:
    """The library of that name opens only local files, and maps all of one into memory."""
    first = medium(path).read(path, 0, 8) if size else b""
    if first == b"version ":
        raise CheckpointError(f"{path} is only a pointer of Git LFS. Fetch the weights with `git lfs pull`.")
    start, index = 8 + int.from_bytes(first, "little"), {}
    if start > min(size, _LONGEST_HEADER):
        raise _damaged(path, "it does not begin with a header of safetensors")
    try:
        header = json.loads(medium(path).read(path, 8, start))
        notes = json.loads((header.pop("__metadata__", None) or {}).get(_NOTES, "{}"))
        for key, entry in header.items():
            dtype, shape = _DTYPES.get(entry["dtype"]), tuple(map(int, entry["shape"]))
            if dtype is None:
                raise CheckpointError(f"In {path}, {key} is of {entry['dtype']}, which distopt cannot read.")
            low, high = (start + int(offset) for offset in entry["data_offsets"])
            if not start <= low <= high <= size or high - low != math.prod(shape) * dtype.itemsize:
                raise _damaged(path, f"it does not hold all of {key}")
            index[key] = Stored([Chunk(path.name, low, high - low, (0,) * len(shape), shape)], dtype, shape)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path, f"its header cannot be read ({error!r})") from None
    return index, notes


class HubReader(Reader):
    """It cuts a tensor into chunks once it knows which rows are wanted."""

    def __init__(self, paths: list[Path], meter: Meter) -> None:
        folder, index = paths[0].parent, dict[str, Stored]()
        sizes = medium(folder).sizes(folder, [path.name for path in paths])
        for path in paths:
            own, self.notes = _read_header(path, sizes.get(path.name, 0))
            index |= own
            meter.add()
        super().__init__(open_files(folder, {}, meter), index, raw=True)
        self._wanted: dict[str, tuple[int, int]] = {}
        self._whole = {key: stored.chunks[0] for key, stored in index.items()}

    def chunks(self, key: str, regions: list[Region] | None = None) -> list[Chunk]:
        whole, (_, dtype, shape) = self._whole[key], self.index[key]
        assert dtype is not None
        like, size = torch.empty(shape, device="meta"), dtype.itemsize
        start, stop = 0, like.numel()
        if regions and shape:
            ((offsets, sizes),) = regions
            start, stop = (row * math.prod(shape[1:]) for row in (offsets[0], offsets[0] + sizes[0]))
        if (before := self._wanted.get(key)) is not None:  # Two weights may come from one tensor.
            start, stop = min(start, before[0]), max(stop, before[1])
        self._wanted[key] = start, stop
        self.index[key].chunks[:] = [
            Chunk(whole.file, whole.position + at * size, math.prod(sizes) * size, offsets, sizes)
            for at, offsets, sizes in tiles(start, stop, like, CHUNK_BYTES // size)
        ]
        return super().chunks(key, regions)
