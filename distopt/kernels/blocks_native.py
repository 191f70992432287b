"""The codec in csrc/blocks.h, for CPU tensors of fp32, bf16 and fp16."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distopt.kernels import _native
from distopt.kernels.blocks import Codec
from distopt.kernels.native import NativeKernel
from distopt.plan import BLOCK

# As in csrc/span.h.
_FORMATS = {torch.float32: 0, torch.bfloat16: 2, torch.float16: 3}
_ENCODE, _ADD_UP, _TAKE_EDITS, _ENCODE_CHANGE, _ADD_CHANGE = range(5)


class NativeCodec(Codec):
    """It is given addresses, and so relies on contiguous tensors of the sizes that blocks.py states."""

    name = "native"
    takes_ends = True

    def __init__(self, instruction_set: str | None = None) -> None:
        self._kernel = NativeKernel(instruction_set)

    def _run(
        self, task: int, count: int, values: Tensor, factors: Sequence[float] = (), **others: Tensor
    ) -> None:
        addresses = {name: tensor.data_ptr() for name, tensor in others.items()}
        how = self._kernel.how()[1:]
        _native.code(*how, task, _FORMATS[values.dtype], count, values.data_ptr(), list(factors), **addresses)

    def encode(self, values: Tensor, filled: Tensor, blocks: Tensor) -> None:
        self._run(_ENCODE, len(blocks), values, filled=filled, blocks=blocks)

    def add_up(self, terms: Tensor, factors: Sequence[float], out: Tensor) -> None:
        self._run(_ADD_UP, terms.shape[1], out, factors, blocks=terms)

    def take_edits(self, weights: Tensor, shown: Tensor, exact: Tensor) -> None:
        self._run(_TAKE_EDITS, len(weights) // BLOCK, weights, shown=shown, exact=exact)

    def encode_change(
        self, exact: Tensor, weights: Tensor, shown: Tensor, filled: Tensor, blocks: Tensor
    ) -> None:
        self._run(
            _ENCODE_CHANGE, len(blocks), weights, exact=exact, shown=shown, filled=filled, blocks=blocks
        )

    def add_change(self, weights: Tensor, filled: Tensor, blocks: Tensor) -> None:
        self._run(_ADD_CHANGE, len(blocks), weights, filled=filled, blocks=blocks)
