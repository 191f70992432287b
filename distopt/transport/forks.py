"""Gives a forked child the weights as they were at the fork, although they lie in shared memory.

A private mapping of the segment would go on showing the parent's writes. So the parent copies it before the
fork, and the child maps that copy in its place. Children that are forked between two updates share one copy.
"""

import ctypes
import mmap
import os
import weakref

import numpy as np
from torch import Tensor

_MAP_FIXED = 0x10
_segments: dict[int, int] = {}
"""The size of each, by its address."""
_copies: dict[int, int] = {}
"""The descriptors of their copies."""


def protect(segment: Tensor) -> None:
    _segments[segment.data_ptr()] = segment.nbytes
    weakref.finalize(segment.untyped_storage(), _forget, segment.data_ptr()).atexit = False


def _forget(address: int) -> None:
    _segments.pop(address, None)
    drop_copies()


def drop_copies() -> None:
    """The children keep theirs."""
    while _copies:
        os.close(_copies.popitem()[1])


def _copy() -> None:
    for address, size in list(_segments.items()):
        values = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint64)
        if address in _copies:
            with mmap.mmap(_copies[address], size, prot=mmap.PROT_READ) as earlier:
                if np.array_equal(np.frombuffer(earlier, np.uint64), values):
                    continue
            os.close(_copies.pop(address))
        _copies[address] = os.memfd_create("distopt-fork")
        with open(_copies[address], "wb", closefd=False) as file:
            file.write(values.data)


def _map_copies() -> None:
    call, access = ctypes.CDLL(None).mmap, mmap.PROT_READ | mmap.PROT_WRITE
    call.restype = ctypes.c_void_p
    while _segments:
        address, size = _segments.popitem()
        place = (ctypes.c_void_p(address), ctypes.c_size_t(size), access, mmap.MAP_PRIVATE | _MAP_FIXED)
        if call(*place, _copies.get(address, -1), ctypes.c_long(0)) != address:
            os.write(
                2, b"distopt: no memory for a forked process's copy of the weights. Use `transport: p2p`.\n"
            )
            os._exit(1)  # It would write into its parent's weights.
    drop_copies()


if hasattr(os, "memfd_create"):
    # The runtime's handler, which waits for a running update, is registered later and so runs first.
    os.register_at_fork(before=_copy, after_in_child=_map_copies)
