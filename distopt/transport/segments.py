"""Memory that the ranks of one host share.

A segment is a Linux `memfd`. It has no name in any file system, so only the same user's processes can open
it, through /proc, and it is gone with the last process that maps it, however that process ends.
"""

import contextlib
import ctypes
import mmap
import os
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from distopt.transport.control import Control

_MAP_FIXED = 0x10
_own: dict[int, tuple[int, int]] = {}
"""The address and size of each segment that this process has made and still maps, by its descriptor."""


class _Address(NamedTuple):
    path: str
    name: str


def neighbourhood() -> str:
    """Equal for processes of one user that share a kernel, their process ids and their network."""
    try:
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")]
        return repr((Path("/proc/sys/kernel/random/boot_id").read_text(), spaces, os.geteuid()))
    except OSError:
        return ""


@contextlib.contextmanager
def _created(size: int) -> Iterator[_Address]:
    """The ranks can open the segment until this context ends."""
    if not hasattr(os, "memfd_create"):
        raise OSError("this system has no memfd_create, which is Linux's")
    name = f"distopt-{uuid.uuid4().hex}"
    descriptor = os.memfd_create(name)
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        yield _Address(f"/proc/{os.getpid()}/fd/{descriptor}", name)
    finally:
        os.close(descriptor)


def _open(address: _Address, size: int) -> Tensor:
    if address.name not in os.readlink(address.path):
        raise OSError(f"{address.path} belongs to another process")
    try:
        return torch.from_file(address.path, shared=True, size=size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise OSError(str(error).splitlines()[0]) from error


def _remember(address: _Address, segment: Tensor) -> None:
    descriptor = os.open(address.path, os.O_RDWR)
    _own[descriptor] = (segment.data_ptr(), len(segment))
    weakref.finalize(segment.untyped_storage(), _forget, descriptor).atexit = False


def _forget(descriptor: int) -> None:
    del _own[descriptor]
    os.close(descriptor)


def _keep_writes_private() -> None:
    """What a forked child writes must not reach its parent's weights."""
    for descriptor, (start, size) in list(_own.items()):
        access = mmap.PROT_READ | mmap.PROT_WRITE
        place = (ctypes.c_void_p(start), ctypes.c_size_t(size))
        ctypes.CDLL(None).mmap(*place, access, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, ctypes.c_long(0))


if hasattr(os, "memfd_create"):
    os.register_at_fork(after_in_child=_keep_writes_private)


def share(control: Control, size: int, peers: list[int]) -> tuple[dict[int, Tensor], str | None]:
    """Collective. A new segment of this rank's and those of `peers`, and the first problem of any rank."""
    group, what = control.group, "the other ranks' shared memory"
    mapped, address, problem = {}, None, None
    with contextlib.ExitStack() as stack:
        try:
            address = stack.enter_context(_created(size))
        except OSError as error:
            problem = f"rank {group.ranks[group.rank]} cannot create a segment ({error})"
        addresses = control.exchange(address, what)
        try:
            mapped = {rank: _open(addresses[rank], size) for rank in (group.rank, *peers) if addresses[rank]}
            if address is not None:
                _remember(address, mapped[group.rank])
        except OSError as error:
            problem = problem or f"rank {group.ranks[group.rank]} cannot open a segment ({error})"
        return mapped, next(filter(None, control.exchange(problem, what)), None)
