"""Small tools for tensors: scratch buffers, copies between host and device, and digests."""

import hashlib
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from distopt._compat.storage import part_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def with_own_storage(dense: Tensor) -> Tensor:
    """The same memory as a view without gaps, but to `torch.save` and safetensors a tensor by itself."""
    if not dense.numel():
        return dense.new_empty(dense.shape)
    start = int(dense.storage_offset()) * dense.element_size()
    storage = part_of(dense.untyped_storage(), start, dense.nbytes)
    return dense.new_empty(0).set_(storage, 0, dense.shape, dense.stride())


def as_integers(flat: Tensor) -> Tensor:
    return flat.view(_INTEGERS.get(flat.element_size(), torch.int64))


def words(dense: Tensor) -> Tensor:
    """The memory of a tensor without gaps, as a row of integers."""
    return as_integers(as_real(dense.as_strided([dense.numel()], [1])).view(-1))


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Of two tensors without gaps, and with one layout."""
    return torch.equal(words(first), words(second))


def digest(value: Any) -> int:
    """64 bits that stand for bytes, or for the text of a value, and are the same in every process."""
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that a subclass such as torchao's 8-bit state consists of, or else the tensor itself."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    if flatten is None:
        return [tensor]
    inner = (getattr(tensor, name) for name in flatten()[0])
    return [part for value in inner if isinstance(value, Tensor) for part in plain_parts(value)]


def fingerprint(tensor: Tensor) -> bytes:
    """Stands for a tensor's bits."""
    if hasattr(tensor, "__tensor_flatten__"):
        return hashlib.blake2b(b"".join(map(fingerprint, plain_parts(tensor))), digest_size=8).digest()
    dense = tensor.detach().to_dense().resolve_conj().to("cpu").contiguous()
    data = dense.view(-1).view(torch.uint8).numpy().data if dense.numel() else b""
    return hashlib.blake2b(data, digest_size=8).digest()


def caches_memory(device: torch.device) -> bool:
    """On a CPU, freed pages go back to the system, and fresh ones cost much time."""
    return device.type != "cpu"


class Scratch:
    """Buffers that all buckets use in turn. Each is allocated once, for the largest, so views stay valid.

    Buckets that are under way at one time take them from different lanes.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.fresh_is_cheap = device, caches_memory(device)
        self._sizes: dict[tuple[str, torch.dtype], int] = defaultdict(int)
        self._views: dict[tuple[str, torch.dtype], dict[tuple[int, int], Tensor]] = defaultdict(dict)

    def reserve(self, purpose: str, dtype: torch.dtype, numel: int) -> None:
        if numel > self._sizes[purpose, dtype]:
            self._sizes[purpose, dtype] = numel
            self._views[purpose, dtype].clear()

    def release(self) -> None:
        self._views.clear()

    def get(self, purpose: str, dtype: torch.dtype, numel: int, lane: int = 0) -> Tensor:
        views = self._views[purpose, dtype]
        if (lane, numel) not in views:
            self.reserve(purpose, dtype, numel)
            size = self._sizes[purpose, dtype]
            if (lane, size) not in views:
                views[lane, size] = torch.empty(size, dtype=dtype, device=self.device)
            views[lane, numel] = views[lane, size][:numel]
        return views[lane, numel]


class Readback:
    """Tensors on their way to the host. Reading them waits once, for the work queued before the copies."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.detach().to("cpu", non_blocking=True) for tensor in tensors]
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        self._event = None if device is None else torch.accelerator.current_stream(device).record_event()

    def arrived(self) -> bool:
        if self._event is not None and self._event.query():
            self._event = None
        return self._event is None

    def _on_host(self, index: int) -> Tensor:
        if self._event is not None:
            self._event.synchronize()
            self._event = None
        return self._copies[index]

    def value(self, index: int = 0) -> Any:
        return self._on_host(index).tolist()

    def to_bytes(self) -> bytes:
        return self._on_host(0).numpy().tobytes()


def pinned(numel: int, dtype: torch.dtype) -> Tensor:
    """Host memory to and from which an accelerator copies without the host's help."""
    return torch.zeros(numel, dtype=dtype, device="cpu", pin_memory=True)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in ("mps", "hpu") else torch.float64


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A few numbers, sent without waiting for the device."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
