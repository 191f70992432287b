"""Memory that the ranks of one host share.

A segment is a Linux `memfd`. It has no name in any file system, so only the same user's processes can open
it, through /proc, and it is gone with the last process that maps it, however that process ends.
"""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from distopt.transport.control import Control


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
        except OSError as error:
            problem = problem or f"rank {group.ranks[group.rank]} cannot open a segment ({error})"
        return mapped, next(filter(None, control.exchange(problem, what)), None)
