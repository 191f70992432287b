"""Flat buffers, the views that give their ranges a parameter's shape, and copies to the host."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class Form:
    """A parameter's shape and memory order. A flat range holds its elements in that order, as reals."""

    def __init__(self, param: Tensor) -> None:
        # `empty_like` keeps the strides of a dense tensor, such as a channels-last one.
        like = as_real(torch.empty_like(param, device="meta"))
        self.shape, self.strides, self.complex = like.shape, like.stride(), param.is_complex()

    def real(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides)

    def view(self, flat: Tensor) -> Tensor:
        return torch.view_as_complex(self.real(flat)) if self.complex else self.real(flat)


def with_own_storage(flat: Tensor, start: int, stop: int) -> Tensor:
    """The same memory as `flat[start:stop]`, but to `torch.save` and safetensors a tensor by itself."""
    if start == stop:
        return flat.new_empty(0)
    storage = flat.untyped_storage()[start * flat.element_size() : stop * flat.element_size()]
    return flat.new_empty(0).set_(storage)


class Scratch:
    """Buffers that all buckets use in turn. Each is allocated once, for the largest, so views stay valid."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._sizes: dict[tuple[str, torch.dtype], int] = defaultdict(int)
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def reserve(self, purpose: str, dtype: torch.dtype, numel: int) -> None:
        if numel > self._sizes[purpose, dtype]:
            self._sizes[purpose, dtype] = numel
            self._buffers.pop((purpose, dtype), None)

    def get(self, purpose: str, dtype: torch.dtype, numel: int) -> Tensor:
        self.reserve(purpose, dtype, numel)
        if (purpose, dtype) not in self._buffers:
            size = self._sizes[purpose, dtype]
            self._buffers[purpose, dtype] = torch.empty(size, dtype=dtype, device=self.device)
        return self._buffers[purpose, dtype][:numel]


class Recent(dict):
    """A cache of the last few entries, for views that are the same from step to step."""

    def put(self, key: Any, value: Any) -> None:
        if len(self) >= 4:
            del self[next(iter(self))]
        self[key] = value


class Readback:
    """A tensor on its way to the host. Only `value` waits, and only for the work queued before the copy."""

    def __init__(self, tensor: Tensor) -> None:
        self._event = None
        self._copy = tensor.detach()
        if tensor.device.type != "cpu":
            self._copy = self._copy.to("cpu", non_blocking=True)
            self._event = torch.accelerator.current_stream(tensor.device).record_event()

    def value(self) -> Any:
        if self._event is not None:
            self._event.synchronize()
        return self._copy.tolist()


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in ("mps", "hpu") else torch.float64


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A few numbers, sent without waiting for the device."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
