"""Which parameters are pending in this process, and the ways to wait for them.

A host can only know that a device has finished by waiting for it. So where it can, distopt lets the reader's
stream wait, and keeps the guard for a reader on another stream. On a CPU every wait lifts the guard.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from distopt._compat.storage import has_new_alias
from distopt._compat.tensors import tensors_in


class Guard(Protocol):
    def wait(self) -> None:
        """Let the current stream wait."""

    def settle(self) -> None:
        """Let the host wait, and lift the guard."""

    def release(self) -> None:
        """Let all of the model's streams wait, and lift the guard."""

    def expose(self, param: Tensor) -> Callable[[], None] | None:
        """After `wait`: make one parameter a plain one, until the result is called."""


GUARDS: dict[int, Guard] = {}
"""By the ids of their parameters."""


def _guards(tensors: Iterable[Tensor]) -> Iterator[tuple[Guard, Tensor]]:
    """Each is looked up in its turn, since a wait may lift the later ones."""
    return ((GUARDS[id(tensor)], tensor) for tensor in tensors if id(tensor) in GUARDS)


@torch.compiler.disable
def await_params(*tensors: Tensor) -> None:
    for guard, _ in _guards(tensors):
        guard.wait()


@torch.compiler.disable
def settle_params(*tensors: Tensor) -> None:
    for guard, _ in _guards(tensors):
        guard.settle()


@torch.compiler.disable
def _expose(tensors: list[Tensor]) -> list[Callable[[], None]]:
    await_params(*tensors)
    return [cover for guard, tensor in _guards(tensors) if (cover := guard.expose(tensor))]


def call_exposed(tensors: list[Tensor], call: Callable[[], Any]) -> Any:
    """Call an operator, or compiled code, which reads these on the current stream and needs plain tensors."""
    covers = _expose(tensors)
    try:
        result = call()
        # No guard would see a stream that reads such an alias.
        if covers and has_new_alias(tensors_in(result), tensors):
            settle_params(*tensors)
        return result
    finally:
        for cover in covers:
            cover()


def _for_all(way: str) -> Callable[..., None]:
    def call(*_: object) -> None:
        for guard in set(GUARDS.values()):
            with contextlib.suppress(Exception):  # The next call of the optimizer raises it.
                getattr(guard, way)()

    return call


await_all, settle_all, release_all = map(_for_all, ("wait", "settle", "release"))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=settle_all)  # The child has no worker, and would wait for ever.
