"""Python values as bytes that load without running any code."""

import argparse
import copy
import io
import pickle
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.errors import CheckpointError

# Checkpoints name these functions, so they stay here for good. None runs anything that its arguments name.


def numpy_array(data: Tensor, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Unlike NumPy's own way back, it cannot make arrays of objects."""
    return np.frombuffer(bytearray(data.numpy()), np.dtype(dtype)).reshape(shape)


def numpy_time(count: int, dtype: str) -> Any:
    return np.array(count, np.int64).view(np.dtype(dtype))[()]


def no_bytes() -> bytes:
    return b""


def path(text: str) -> Path:
    return Path(text)


def namespace(entries: dict[str, Any]) -> argparse.Namespace:
    return argparse.Namespace(**entries)


torch.serialization.add_safe_globals([numpy_array, numpy_time, no_bytes, path, namespace])


class _Call:
    """Is pickled as a call of one of those."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _loadable(value: Any) -> Any:
    """NumPy's random state, a script's arguments or a learning rate from `np.cos` should not stop a save."""
    kind = type(value)
    if kind in (dict, OrderedDict, Counter):
        result = copy.copy(value)  # Keeps the attributes of a module's state dict.
        result.clear()
        for key, item in value.items():
            result[_loadable(key)] = _loadable(item)
        return result
    if kind in (list, tuple, set):
        return kind(map(_loadable, value))
    if kind is np.ndarray and value.dtype.kind in "biufcSUmM":
        data = torch.tensor(np.frombuffer(value.tobytes(), np.uint8), device="cpu")
        return _Call(numpy_array, data, value.dtype.str, value.shape)
    if kind in (np.datetime64, np.timedelta64):
        return _Call(numpy_time, value.view(np.int64).item(), value.dtype.str)
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is bytes and not value:
        return _Call(no_bytes)
    if kind is type(Path()):
        return _Call(path, str(value))
    return _Call(namespace, _loadable(vars(value))) if kind is argparse.Namespace else value


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _refusal(what: str, error: Exception) -> CheckpointError:
    found = re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'>", str(error))
    if found and (found[1] or found[2]).startswith("upath."):
        return CheckpointError(
            f"{what} cannot hold a UPath, since its options may include credentials. Use str(path) instead."
        )
    cause = f"it holds a {found[1] or found[2]}" if found else f"{type(error).__name__}: {error!s:.200}"
    return CheckpointError(
        f"{what} cannot be loaded without running code ({cause}). Use only tensors, arrays, numbers, strings "
        "and containers of them, as a state_dict() has, or allow a class that you trust with "
        "torch.serialization.add_safe_globals()."
    )


def encode(value: Any, what: str) -> bytes:
    """Raises now for a value that would be refused when it is loaded."""
    stream = io.BytesIO()
    try:
        torch.save(_loadable(value), stream)
        _load(stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError, RecursionError) as error:
        raise _refusal(what, error) from None
    return stream.getvalue()


def decode(data: bytes, what: str) -> Any:
    try:
        return _load(data)
    except pickle.UnpicklingError as error:
        raise _refusal(what, error) from None
