"""What distopt knows of the insides of torch.distributed.checkpoint."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

_PACKAGE = "torch.distributed.checkpoint"

METADATA_GLOBALS = frozenset(
    {
        (f"{_PACKAGE}.filesystem", "_StorageInfo"),
        (f"{_PACKAGE}.metadata", "BytesStorageMetadata"),
        (f"{_PACKAGE}.metadata", "ChunkStorageMetadata"),
        (f"{_PACKAGE}.metadata", "Metadata"),
        (f"{_PACKAGE}.metadata", "MetadataIndex"),
        (f"{_PACKAGE}.metadata", "StorageMeta"),
        (f"{_PACKAGE}.metadata", "TensorProperties"),
        (f"{_PACKAGE}.metadata", "TensorStorageMetadata"),
        (f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"),
        ("torch.serialization", "_get_layout"),
    }
)
"""The names in a `.metadata` file, besides `torch.Size` and the dtypes. Only ever add to them."""

_aten = torch.ops.aten
COPIES = (_aten.detach.default, _aten.clone.default, _aten._to_copy.default, _aten.zeros_like.default)
"""The operations with which it stages a tensor."""


class Wanted(NamedTuple):
    """The options with which torch.distributed.checkpoint asks for a state dict."""

    full: bool = False
    flat: bool = False


def called_by_dcp() -> Wanted | None:
    """If `get_state_dict`, `dcp.save`, `dcp.load` or their like is among the callers, what that wants.

    This is the one place where distopt reads the stack. Those functions call plain `state_dict()` and pass no
    sign of themselves, yet they need another layout than `torch.save` does: they take plain tensors under one
    key for replicas, and fill only the keys that a fresh optimizer has. Patching them would not do, since
    users import them by name before distopt can.
    """
    frame = inspect.currentframe()
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith(_PACKAGE):
        frame = frame.f_back
    if frame is None:
        return None
    options = frame.f_locals.get("info") if frame.f_code.co_name == "_get_optim_state_dict" else None
    return Wanted(options.full_state_dict, options.flatten_optimizer_state_dict) if options else Wanted()


def metadata_of(index: Mapping[str, Any]) -> Any:
    """What a `.metadata` file holds, for the index of `checkpoint/reader.py`."""
    # Imported here, since that is slow and wrap() does not need it.
    from torch.distributed.checkpoint import filesystem, metadata

    described: dict[str, Any] = {}
    places, size, properties = {}, cache(torch.Size), cache(metadata.TensorProperties)
    for key, (chunks, dtype, shape) in index.items():
        for number, (file, position, length, offsets, _) in enumerate(chunks):
            place = (
                metadata.MetadataIndex(key, size(offsets), number) if dtype else metadata.MetadataIndex(key)
            )
            places[place] = filesystem._StorageInfo(file, position, length)
        parts = [metadata.ChunkStorageMetadata(size(chunk.offsets), size(chunk.sizes)) for chunk in chunks]
        described[key] = (
            metadata.TensorStorageMetadata(properties(dtype), size(shape), parts)
            if dtype
            else metadata.BytesStorageMetadata()
        )
    return metadata.Metadata(described, storage_data=places, version=filesystem.CURRENT_DCP_VERSION)
