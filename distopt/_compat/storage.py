"""Who else holds a tensor's memory, and how to take that memory back from them."""

import contextlib
import gc
import os
import socket
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_EVICTED = "_evicted_by_distopt"
_handle_of = torch._C._storage_address  # type: ignore[attr-defined]

use_count = torch._C._storage_Use_Count
"""Takes a storage's `handle`. It grows by one for each tensor over that storage."""


def handle(storage: UntypedStorage) -> int:
    """Valid, and with a steady `use_count`, for as long as `storage` is kept."""
    return storage._cdata


def tensors_over(storage: UntypedStorage) -> int:
    return use_count(handle(storage)) - 1


def has_new_alias(results: list[Tensor], tensors: list[Tensor]) -> bool:
    """Whether any of the results is another tensor over the storage of one of those."""
    with torch._C.DisableTorchFunctionSubclass():
        new = (one for one in results if id(one) not in map(id, tensors))
        storages = [set(map(_handle_of, filter(torch._C._has_storage, some))) for some in (new, tensors)]
    return not storages[0].isdisjoint(storages[1])


def find_aliases() -> Callable[[Tensor], list[Tensor]]:
    """Look at all of Python's objects. The result gives the other detached tensors over one's storage."""
    gc.collect()
    found = defaultdict(list)
    for one in (one for one in gc.get_objects() if type(one) is Tensor):
        if not (one.requires_grad or one.is_inference()) and torch._C._has_storage(one):
            found[_handle_of(one)].append(weakref.ref(one))

    def aliases(tensor: Tensor) -> list[Tensor]:
        alive = (reference() for reference in found.pop(_handle_of(tensor), ()))
        return [one for one in alive if one is not None and one is not tensor]

    return aliases


def part_of(whole: UntypedStorage, start: int, nbytes: int) -> UntypedStorage:
    """A storage of its own over some of that memory. It can be sent to another process like any other."""
    part = whole[start : start + nbytes]
    part._share_cuda_ = partial(_share_part, weakref.ref(part), whole, start)  # type: ignore[method-assign]
    return part


def _share_part(part: Any, whole: UntypedStorage, start: int) -> tuple[Any, ...]:
    """CUDA's allocator has handles only for the starts of its blocks."""
    if part().data_ptr() != whole.data_ptr() + start:  # It has been evicted.
        return UntypedStorage._share_cuda_(part())
    device, memory, _, offset, *rest = whole._share_cuda_()
    return device, memory, part().nbytes(), offset + start, *rest


def is_in_another_process(storage: UntypedStorage) -> bool:
    """Whether it may be, as after `share_memory_()` or a multiprocessing queue."""
    return storage.device.type == "cpu" and storage.is_shared() and not hasattr(storage, _EVICTED)


def shared_file(storage: UntypedStorage) -> tuple[str, int, int] | None:
    """What stands for the memory of `share_memory_()` in every process. A mapped checkpoint has none."""
    with contextlib.suppress(RuntimeError, OSError):
        status = os.fstat(storage._get_shared_fd())  # type: ignore[attr-defined]
        return socket.gethostname(), status.st_dev, status.st_ino
    return None


def evict(storage: UntypedStorage) -> bool:
    """Move all tensors over a storage to a copy of its memory. False if this torch cannot."""
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(storage.clone())
    elif storage.device.type == "cpu":
        storage.share_memory_()  # Before torch had the swap, only this made one.
        setattr(storage, _EVICTED, True)
    else:
        return False
    return True


def await_moves() -> None:
    """Wait for the threads, such as a multiprocessing queue's, that are moving a storage to shared memory."""
    for lock in list(torch.storage._share_memory_map.values()):
        with lock:
            pass
