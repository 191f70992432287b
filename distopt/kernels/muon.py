"""Muon in three parts. The first and the last are element-wise, and so run on any part of a tensor."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distopt.kernels import orthogonal
from distopt.kernels.interface import ArgumentError, Scalar
from distopt.kernels.operands import store
from distopt.kernels.orthogonal import Coefficients

ROW_VARIANCE = "row_variance"


@dataclass(frozen=True)
class MuonOptions:
    lr: Scalar
    weight_decay: Scalar
    momentum: Scalar
    nesterov: bool
    coefficients: Coefficients
    eps: float
    match_rms: bool
    dtype: torch.dtype | None
    """Of the iteration. None is the fastest."""
    flatten: bool = False
    split: int | tuple[int, ...] = 1
    row_beta: float | None = None

    @property
    def carrier(self) -> torch.dtype:
        """In which a direction reaches the iteration and leaves it. It is the same in every layout."""
        return torch.float32 if self.dtype == torch.float16 else self.dtype or torch.bfloat16

    def row_dims(self, ndim: int) -> int:
        """How many of the first dimensions count rows. All but the last of those count matrices."""
        return 1 if self.flatten else ndim - 1

    def heights(self, shape: Sequence[int]) -> list[int]:
        """Of the blocks into which each matrix of such a tensor is split."""
        if len(shape) < 2 or (len(shape) > 3 and not self.flatten):
            raise ArgumentError(
                f"Muon takes matrices and stacks of them, and this has the shape {tuple(shape)}. "
                + ("Give it to AdamW." if len(shape) < 2 else "For a filter, set flatten=True in its group.")
            )
        rows, split = shape[self.row_dims(len(shape)) - 1], self.split
        heights = [rows // split] * split if isinstance(split, int) else list(split)
        if sum(heights) != rows:
            raise ArgumentError(
                f"split={split} does not divide the {rows} rows of a tensor of {tuple(shape)}. Put it in a "
                "group with another split."
            )
        return heights

    def width(self, shape: Sequence[int]) -> int:
        return math.prod(shape[self.row_dims(len(shape)) :])

    def operations(self, shape: Sequence[int]) -> int:
        each = (
            orthogonal.operations(h, self.width(shape), len(self.coefficients)) for h in self.heights(shape)
        )
        return math.prod(shape[: self.row_dims(len(shape)) - 1]) * sum(each)

    def gain(self, rows: int, columns: int) -> float:
        return 0.2 * math.sqrt(max(rows, columns)) if self.match_rms else math.sqrt(max(1, rows / columns))


def direction(options: MuonOptions, grad: Tensor, buffer: Tensor, skip: Tensor | None) -> Tensor:
    """Advance the momentum. Returns a new, contiguous tensor for `orthogonalize`."""
    momentum: Any = options.momentum
    if skip is None:
        new = buffer.lerp_(grad, 1 - momentum)
    else:
        store(buffer, new := buffer.lerp(grad, 1 - momentum), skip)
    ahead = grad.lerp(new, momentum) if options.nesterov else new
    return ahead.to(options.carrier, copy=ahead is buffer).contiguous()


class Whole(NamedTuple):
    """A whole direction and, for NorMuon, the variance of each of its rows."""

    options: MuonOptions
    direction: Tensor
    variance: Tensor | None


def _blocks(options: MuonOptions, shape: Sequence[int], matrices: Tensor) -> Sequence[Tensor]:
    """Views. `matrices` has the rows of a tensor of that shape, with any number of columns."""
    matrices = matrices.view(*shape[: options.row_dims(len(shape))], -1)
    if isinstance(options.split, int):
        return [matrices.unflatten(-2, (options.split, -1)) if options.split > 1 else matrices]
    return matrices.split(options.heights(shape), -2)


def orthogonalize(wholes: Sequence[Whole]) -> None:
    """In place. On an accelerator, the matrices of one shape go through each product together."""
    batches: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    wholes = [whole for whole in wholes if whole.direction.numel()]
    for options, own, _ in wholes:
        for block in _blocks(options, own.shape, own):
            wide = block.mT if block.shape[-2] > block.shape[-1] else block
            sides, steps = wide.shape[-2:], options.coefficients
            dtype = options.dtype or orthogonal.fastest_dtype(own.device.type, *sides, steps)
            apart = len(batches) if own.is_cpu else own.device
            batches[steps, options.eps, dtype, own.dtype, sides, apart].append(wide)
    for (steps, eps, dtype, *_), batch in batches.items():
        orthogonal.orthogonalize(batch, steps, eps, dtype)
    for options, own, variance in wholes:
        blocks = _blocks(options, own.shape, own)
        if variance is not None and options.row_beta is not None:
            for block, rows in zip(blocks, _blocks(options, own.shape, variance), strict=True):
                _even_out_rows(block, rows, options.row_beta)
        for block in blocks[1:]:  # `descend` has the gain of the first.
            if (ratio := options.gain(*block.shape[-2:]) / options.gain(*blocks[0].shape[-2:])) != 1:
                block.mul_(ratio)


def _even_out_rows(block: Tensor, variance: Tensor, beta: float) -> None:
    """NorMuon. The matrix keeps its norm."""
    squares = block.to(torch.promote_types(block.dtype, variance.dtype)).square().mean(-1, keepdim=True)
    factors = (variance.lerp_(squares.to(variance.dtype), 1 - beta).sqrt() + 1e-8).reciprocal()
    before, after = (one.sum(-2, keepdim=True) for one in (squares, squares * factors.square()))
    block.mul_(factors * (before / after.clamp(min=torch.finfo(after.dtype).tiny)).sqrt())


def descend(options: MuonOptions, shape: Sequence[int], weights: Tensor, update: Tensor) -> None:
    """In place, on any part of a tensor of that shape."""
    rate = options.lr * options.gain(options.heights(shape)[0], options.width(shape))
    if isinstance(kept := 1 - options.lr * options.weight_decay, Tensor) or kept != 1:
        weights.mul_(kept)
    if isinstance(rate, Tensor):
        weights.addcmul_(update, rate, value=-1)
    else:
        weights.add_(update, alpha=-rate)
