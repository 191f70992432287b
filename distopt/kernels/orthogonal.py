"""The Newton-Schulz iteration, which takes matrices near to orthogonal ones, on torch's matrix products."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from distopt._compat.ops import has_fast_bfloat16

Coefficients = tuple[tuple[float, float, float], ...]
"""A triple for each iteration."""
QUINTIC = (3.4445, -4.7750, 2.0315)
# From this ratio of the sides on, the Gram form takes fewer operations.
_GRAM_RATIO = 1.5
# A CPU gains by leaving out the lower blocks of a symmetric product, if the strips have this many rows.
_STRIP_ROWS, _MOST_STRIPS = 128, 4


def operations(rows: int, columns: int, iterations: int) -> int:
    short, long = sorted((rows, columns))
    return iterations * short * short * (4 * long + 2 * short)


@cache
def fastest_dtype(device: str, rows: int, columns: int, coefficients: Coefficients) -> torch.dtype:
    """Of those that come as close to the exact result as bf16 does."""
    if device == "cpu":
        return torch.bfloat16 if has_fast_bfloat16() else torch.float32
    wide = max(rows, columns) > _GRAM_RATIO * min(rows, columns)
    return torch.float16 if device == "cuda" and wide and set(coefficients) == {QUINTIC} else torch.bfloat16


def _product(first: Tensor, second: Tensor, term: Tensor | None = None, **factors: Any) -> Tensor:
    if term is None:
        return first @ second
    return (torch.addmm if first.ndim == 2 else torch.baddbmm)(term, first, second, **factors)


def _symmetric(first: Tensor, second: Tensor, term: Tensor | None = None, **factors: Any) -> Tensor:
    """A `_product` that is known to be symmetric."""
    size = first.shape[-2]
    strips = min(size // _STRIP_ROWS, _MOST_STRIPS) if first.is_cpu else 1
    if strips < 2:
        return _product(first, second, term, **factors)
    result = first.new_empty((*first.shape[:-1], size))
    for start, stop in pairwise([size * strip // strips // 16 * 16 for strip in range(strips)] + [size]):
        own = None if term is None else term[..., start:stop, start:]
        strip = _product(first[..., start:stop, :], second[..., start:], own, **factors)
        result[..., start:stop, start:] = strip
        result[..., stop:, start:stop] = strip[..., stop - start :].mT
    return result


def _plain(x: Tensor, coefficients: Coefficients) -> Tensor:
    for a, b, c in coefficients:
        gram = _symmetric(x, x.mT)
        x = _product(_symmetric(gram, gram, gram, beta=b, alpha=c), x, x, beta=a)
    return x


def _on_gram(x: Tensor, coefficients: Coefficients) -> Tensor:
    """The same on square matrices. Rounding errors grow there, so it starts anew every few iterations."""
    for start, stop in pairwise([0, *range(2, len(coefficients), 3), len(coefficients)]):
        gram, factor = _symmetric(x, x.mT), None
        for number, (a, b, c) in enumerate(coefficients[start:stop], start + 1):
            rest = _symmetric(gram, gram, gram, beta=b, alpha=c)
            if factor is None:
                (factor := rest.clone()).diagonal(0, -2, -1).add_(a)
            else:
                factor = _symmetric(factor, rest, factor, beta=a)
            if number < stop:
                half = _symmetric(gram, rest, gram, beta=a)
                gram = _symmetric(rest, half, half, beta=a)
        x = x if factor is None else factor @ x
    return x


def orthogonalize(wide: Sequence[Tensor], coefficients: Coefficients, eps: float, dtype: torch.dtype) -> None:
    """In place. These are matrices of one shape, or stacks of them, with no more rows than columns."""
    rows, columns = wide[0].shape[-2:]
    stacks = [one.reshape(-1, rows, columns) for one in wide]
    x = torch.cat(stacks) if len(stacks) > 1 else stacks[0]
    x = x[0] if len(x) == 1 else x
    if dtype != x.dtype:  # A norm may be beyond fp16.
        x = x.to(torch.promote_types(torch.promote_types(x.dtype, dtype), torch.float32))
    x = (x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp_(min=eps)).to(dtype)
    on_gram = dtype != torch.bfloat16 and columns > _GRAM_RATIO * rows
    x = (_on_gram if on_gram else _plain)(x, coefficients).reshape(-1, rows, columns)
    for target, result in zip(wide, x.split(list(map(len, stacks))), strict=True):
        target.copy_(result.reshape(target.shape))
