"""A copy for another process to read later. Written past the cache, it displaces none of backward's data."""

from collections.abc import Callable

import torch
from torch import Tensor

from distopt.kernels.builders import NativeBuilder


def _plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()


def copier() -> Callable[[Tensor, Tensor], object]:
    """A function like `Tensor.copy_`, for real tensors that do not overlap and have memory of their own."""
    if not NativeBuilder().is_compatible():
        return Tensor.copy_
    from distopt.kernels import _native

    def copy(target: Tensor, source: Tensor) -> None:
        alike = target.dtype == source.dtype and target.shape == source.shape
        # With more threads, ATen divides the copy among them.
        if alike and _plain(target) and _plain(source) and torch.get_num_threads() == 1:
            _native.stream(target.data_ptr(), source.data_ptr(), source.nbytes)
        else:
            target.copy_(source)

    return copy
