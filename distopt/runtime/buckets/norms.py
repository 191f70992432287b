"""Adds up the squared norms of many ranges, in a number of launches that does not grow with the buckets."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distopt._compat.tensors import norm_each
from distopt.runtime.core.tensors import widest_float
from distopt.transport import Squares


class SquaredNorms:
    """One sum for each of `count` positions."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._sums = torch.zeros(count, dtype=widest_float(device), device=device)
        self._known: list[tuple[np.ndarray, Sequence[Squares]]] = []
        self._waiting: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        self._taken: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))

    def add_known(self, positions: np.ndarray, parts: Sequence[Squares]) -> None:
        """Only on a CPU. The `parts` are read in `result`, so a pass that is still to come may add them."""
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
        for rows, parts in self._known:
            for slots, values in parts:
                np.add.at(self._sums.numpy(), rows[slots], values)
        for positions, norms in self._taken.values():
            squares = torch.stack(norms).to(self._sums.dtype).square()
            # Unlike `index_add_`, this adds in a fixed order on every device.
            self._sums.index_put_((torch.cat(positions),), squares, accumulate=True)
        return self._sums
