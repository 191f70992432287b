"""Lets the next block's weights travel while this one computes. On a GPU, FSDP's streams do that."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn


class Prefetch:
    """Only inside the root's forward. What that has not used is dropped, or it would outlive an update."""

    def __init__(self, root: nn.Module, blocks: Sequence[nn.Module]) -> None:
        self._following = dict(pairwise([root, *blocks]))
        self._root, self._active = root, False
        self._waiting: dict[Any, Any] = {}
        for module in (root, *blocks):
            module.register_forward_pre_hook(partial(Prefetch._begin, self))
        root.register_forward_hook(partial(Prefetch._end, self), always_call=True)

    @torch.compiler.disable
    def _begin(self, module: nn.Module, _: object) -> None:
        """After FSDP's own hook, which has waited for this module's weights."""
        self._active |= module is self._root
        self._waiting.pop(module, None)
        following: Any = self._following.get(module)
        if self._active and following is not None and following not in self._waiting:
            self._waiting[following] = following.unshard(async_op=True)

    @torch.compiler.disable
    def _end(self, *_: object) -> None:
        self._active = False
        while self._waiting:
            block, arrival = self._waiting.popitem()
            arrival.wait()
            block.reshard()
