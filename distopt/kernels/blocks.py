"""The 8-bit blocks in which `compress` sends numbers, as plain tensor code. Every codec has these bits.

`blocks` is int8 with a row for each block: `BLOCK` codes, and then the bytes of one fp32 scale. `filled` is
int16, and says how many of each block's first elements count. The others are never read or written, and
their codes are 0. All other tensors are flat, and have `BLOCK` elements for each block.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from distopt.plan import BLOCK, BLOCK_BYTES

SMALLEST_SCALE = 2.0**-126
"""With this, nothing that is decoded is subnormal, which some processors would flush to zero."""
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def new_blocks(count: int, device: torch.device) -> Tensor:
    return torch.empty((count, BLOCK_BYTES), dtype=torch.int8, device=device)


def filled_blocks(spans: Iterable[tuple[int, int]], size: int, device: torch.device) -> Tensor:
    """For a buffer in which only these spans count. Each begins a block."""
    filled = np.zeros(size // BLOCK, np.int16)
    for start, stop in spans:
        filled[start // BLOCK : stop // BLOCK] = BLOCK
        if stop % BLOCK:
            filled[stop // BLOCK] = stop % BLOCK
    return torch.from_numpy(filled).to(device, non_blocking=True)


def _rows(flat: Tensor) -> Tensor:
    return flat.view(-1, BLOCK)


def _counted(filled: Tensor) -> Tensor:
    return torch.arange(BLOCK, dtype=filled.dtype, device=filled.device) < filled[:, None]


def scales_of(blocks: Tensor) -> Tensor:
    return blocks[:, BLOCK:].view(torch.float32)


def _wide(flat: Tensor) -> Tensor:
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


class Codec:
    """For any device and dtype. It takes several passes over memory, where the others take one."""

    name = "reference"
    takes_ends = False
    """Whether the `values` to encode may end with their last element that counts."""

    def encode(self, values: Tensor, filled: Tensor, blocks: Tensor) -> None:
        """A block with an inf or a NaN gets such a scale, and codes of 0. So all of it decodes to NaN."""
        rows = torch.where(_counted(filled), _rows(values).float(), 0)
        largest = rows.abs().amax(1, keepdim=True)
        # On a GPU, ATen would divide by a Python number as a product with its inverse.
        scales = (largest / torch.full_like(largest, 127)).clamp(min=SMALLEST_SCALE)
        blocks[:, :BLOCK] = torch.where(scales.isfinite(), (rows * scales.reciprocal()).round(), 0)
        scales_of(blocks).copy_(scales)

    def add_up(self, terms: Tensor, factors: Sequence[float], out: Tensor) -> None:
        """Write the weighted sum of the `terms`, which are all ranks' blocks, taken in fp32 in their order.

        A term whose factor is 0 may hold anything. Every element of `out` is written.
        """
        total = torch.zeros(_rows(out).shape, dtype=torch.float32, device=out.device)
        for blocks, factor in zip(terms, factors, strict=True):
            if factor:
                total += blocks[:, :BLOCK] * (scales_of(blocks) * factor)
        _rows(out).copy_(total)

    def take_edits(self, weights: Tensor, shown: Tensor, exact: Tensor) -> None:
        """Each block in which `weights` have other bits than `shown` replaces both that and `exact`.

        An element alone cannot tell: if its last change was rounded to 0, a rollback leaves its bits alone.
        """
        integers = _INTEGERS[weights.dtype.itemsize]
        edited = _rows(weights.view(integers) != shown.view(integers)).any(1, keepdim=True)
        torch.where(edited, _rows(weights), _rows(exact), out=_rows(exact))
        shown.copy_(weights)

    def encode_change(
        self, exact: Tensor, weights: Tensor, shown: Tensor, filled: Tensor, blocks: Tensor
    ) -> None:
        """Encode how far `exact` is from `weights`, and move both those and `shown`, their equal, by that."""
        # An infinite weight that stays so must not spoil its block.
        self.encode(torch.where(exact == weights, 0, _wide(exact) - _wide(weights)), filled, blocks)
        self.add_change(weights, filled, blocks)
        shown.copy_(weights)

    def add_change(self, weights: Tensor, filled: Tensor, blocks: Tensor) -> None:
        rows = _rows(weights)
        moved = _wide(rows) + blocks[:, :BLOCK] * scales_of(blocks)
        torch.where(_counted(filled), moved.to(rows.dtype), rows, out=rows)
