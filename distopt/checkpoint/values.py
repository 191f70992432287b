"""Python values as bytes that load without running any code."""

import copy
import io
import pickle
import re
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.errors import CheckpointError


def numpy_array(data: Tensor, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Checkpoints name this function. Unlike NumPy's own way back, it cannot make arrays of objects."""
    return np.frombuffer(bytearray(data.numpy()), np.dtype(dtype)).reshape(shape)


torch.serialization.add_safe_globals([numpy_array])


class _Array:
    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __reduce__(self) -> tuple[Any, ...]:
        data = torch.tensor(np.frombuffer(self.array.tobytes(), np.uint8), device="cpu")
        return numpy_array, (data, self.array.dtype.str, self.array.shape)


def _without_numpy(value: Any) -> Any:
    """NumPy's random state, and a learning rate that came out of `np.cos`, should not stop a save."""
    if type(value) in (dict, OrderedDict):
        result = copy.copy(value)  # Keeps the attributes of a module's state dict.
        result.update((key, _without_numpy(item)) for key, item in value.items())
        return result
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    if type(value) is np.ndarray and value.dtype.kind in "biufcSU":
        return _Array(value)
    return value.item() if isinstance(value, np.generic) else value


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _refusal(what: str, error: Exception) -> CheckpointError:
    found = re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'>", str(error))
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
        torch.save(_without_numpy(value), stream)
        _load(stream.getvalue())
    except (pickle.PickleError, AttributeError, TypeError, RecursionError) as error:
        raise _refusal(what, error) from None
    return stream.getvalue()


def decode(data: bytes, what: str) -> Any:
    try:
        return _load(data)
    except pickle.UnpicklingError as error:
        raise _refusal(what, error) from None
