"""Who owns what. Even shards, shares, empty shards and whole tensors are all just cut points."""

from collections.abc import Sequence

import numpy as np


class Dealer:
    """Hands out elements so that the totals follow the shares, over all the buckets dealt so far."""

    def __init__(self, shares: Sequence[float]) -> None:
        self.shares = np.asarray(shares, dtype=np.float64) / max(shares)
        self.shares /= self.shares.sum()
        self.even = len(set(shares)) == 1
        self.loads = np.zeros(len(shares))

    def cut(self, units: int, unit: int) -> tuple[int, ...]:
        """Cut points through `units` indivisible runs of `unit` elements."""
        behind = np.maximum(self.shares * (self.loads.sum() + units * unit) - self.loads, 0)
        bounds = np.concatenate([[0], np.cumsum(behind)])
        cuts = np.rint(bounds / (bounds[-1] or 1) * units).astype(np.int64) * unit
        self.loads += np.diff(cuts)
        return tuple(cuts.tolist())

    def deal(self, sizes: Sequence[int]) -> list[int]:
        """An owner for each whole tensor: the largest goes first, to the rank that it burdens least."""
        owners = [0] * len(sizes)
        takers = np.flatnonzero(self.shares)
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            owner = int(takers[np.argmin((self.loads[takers] + sizes[index]) / self.shares[takers])])
            owners[index] = owner
            self.loads[owner] += sizes[index]
        return owners
