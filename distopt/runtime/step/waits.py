"""Which parameters are pending in this process, and how to wait for each."""

import contextlib
import os
from collections.abc import Callable

import torch
from torch import Tensor

WAITS: dict[int, Callable[[], None]] = {}
"""By their ids. It holds neither a parameter nor an optimizer alive."""


@torch.compiler.disable
def await_params(*tensors: Tensor) -> None:
    for tensor in tensors:
        if id(tensor) in WAITS:
            WAITS[id(tensor)]()


def await_all(*_: object) -> None:
    for wait in set(WAITS.values()):
        with contextlib.suppress(Exception):  # The next call of the optimizer raises it.
            wait()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=await_all)  # The child has no worker, and would wait for ever.
