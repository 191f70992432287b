"""Who owns what. Even shards, shares, empty shards and whole tensors are all just cut points."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

# A collective involves every rank, so one for each of many owners would take the square of their number.
FEW_OWNERS = 16


@dataclass(frozen=True)
class Ownership:
    """Which of some ranks update which elements. By default, each of them updates all."""

    size: int
    shares: tuple[float, ...] | None = None
    """Relative parts of the state. None: nothing is sharded, and no weights travel."""
    group_size: int | None = None
    """Every run of this many ranks shards the state in the same way. None: all ranks are one group."""
    relayed: bool = False
    """The groups may round an update differently, so all of them adopt the first group's new weights."""
    mirrors: frozenset[int] = frozenset()
    """Ranks that also keep the state that they do not own."""
    whole_tensors: bool = False
    """No tensor may be cut between owners."""
    by_compute: bool = False
    """Whole tensors are dealt by the work of multiplying them as matrices, as well as by their size."""
    drifts: bool = False
    """Each rank owns its own copy, so the weights and the state may differ between two updates."""

    @property
    def sharded(self) -> bool:
        return self.shares is not None and self.size > 1

    @property
    def owners(self) -> int:
        """Into how many parts a bucket is cut. Rank r holds the part `r % owners`."""
        return self.group_size or self.size

    @property
    def groups(self) -> int:
        return self.size // self.owners

    def among(self, ranks: Sequence[int]) -> "Ownership":
        """The same for a bucket that only these ranks reduce and update."""
        shares = self.shares and tuple(self.shares[rank] for rank in ranks)
        mirrors = frozenset(place for place, rank in enumerate(ranks) if rank in self.mirrors)
        return replace(self, size=len(ranks), shares=shares, mirrors=mirrors)


class Cuts(array):
    """Uneven cut points. A tuple would take five times the memory, for each rank and each bucket."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.tobytes())

    @classmethod
    def of(cls, lengths: np.ndarray) -> "Cuts":
        return cls("q", np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64).tobytes())


def few_owners(cuts: Sequence[int]) -> list[int] | None:
    """The ranks that have a part, unless they are many."""
    owners: list[int] = []
    position = cuts[0]
    while position < cuts[-1]:
        if len(owners) == FEW_OWNERS:
            return None
        owners.append(bisect_right(cuts, position) - 1)
        position = cuts[owners[-1] + 1]
    return owners


class Dealer:
    """Hands out elements so that the totals follow the shares, over all the buckets dealt so far."""

    def __init__(self, shares: Sequence[float]) -> None:
        self.shares = np.asarray(shares, dtype=np.float64) / max(shares)
        self.shares /= self.shares.sum()
        self.even = len(set(shares)) == 1
        self.loads = np.zeros(len(shares))

    def cut(self, units: int, unit: int) -> Cuts:
        """Cut points through `units` indivisible runs of `unit` elements."""
        behind = np.maximum(self.shares * (self.loads.sum() + units * unit) - self.loads, 0)
        bounds = np.concatenate([[0], np.cumsum(behind)])
        cuts = np.rint(bounds / (bounds[-1] or 1) * units).astype(np.int64) * unit
        self.loads += np.diff(cuts)
        return Cuts.of(np.diff(cuts))

    def deal(self, sizes: Sequence[int]) -> list[int]:
        """An owner for each whole tensor: the largest goes first, to the rank that it burdens least."""
        owners = [0] * len(sizes)
        takers = np.flatnonzero(self.shares)
        loads, shares = self.loads[takers], self.shares[takers]
        for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
            taker = np.argmin((loads + sizes[index]) / shares)
            owners[index] = int(takers[taker])
            loads[taker] += sizes[index]
        self.loads[takers] = loads
        return owners
