"""Adds up the squared norms of many ranges, in a number of launches that does not grow with the buckets."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distopt._compat.tensors import norm_each
from distopt.runtime.core.tensors import to_device, widest_float
from distopt.transport import Squares


class SquaredNorms:
    """One sum for each of `count` positions."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._sums = torch.zeros(count, dtype=widest_float(device), device=device)
        self._known: list[tuple[np.ndarray, Sequence[Squares]]] = []
        self._waiting: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        self._taken: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))

    def add_known(self, positions: np.ndarray, parts: Sequence[Squares]) -> None:
        """They are on the host, and are read in `result`, so a pass that is still to come may add them."""
        self._known.append((positions, parts))

    def add_tensor(self, position: int, values: Tensor) -> None:
        self._sums[position] += values.to(self._sums.dtype).square().sum()

    def add_ranges(self, positions: Tensor, ranges: list[Tensor]) -> None:
        """They have one dtype, and are measured in the next `take`. `positions` is on their device."""
        if ranges:
            all_positions, all_ranges = self._waiting[ranges[0].dtype]
            all_positions.append(positions)
            all_ranges.extend(ranges)

    def add_norms(self, positions: Tensor, norms: Sequence[Tensor]) -> None:
        """They have one dtype, and no dimensions."""
        if norms:
            self._taken[norms[0].dtype][0].append(positions)
            self._taken[norms[0].dtype][1].extend(norms)

    def take(self) -> None:
        """Measure the ranges, which may be overwritten afterwards."""
        while self._waiting:
            dtype, (positions, ranges) = self._waiting.popitem()
            wide = torch.promote_types(dtype, torch.float32)
            self._taken[wide][0].extend(positions)
            self._taken[wide][1].extend(norm_each(ranges, wide))

    def result(self) -> Tensor:
        self.take()
        if known := [(rows[slots], values) for rows, parts in self._known for slots, values in parts]:
            positions_known, squares = map(np.concatenate, zip(*known, strict=True))
            sums = np.bincount(positions_known, squares, len(self._sums))
            self._sums += to_device(sums, self._sums.dtype, self._sums.device)
        for positions, norms in self._taken.values():
            # A device adds in no fixed order. But there, each position has one norm at most.
            self._sums.index_add_(0, torch.cat(positions), torch.stack(norms).to(self._sums.dtype).square())
        return self._sums
