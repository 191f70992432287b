"""The ranks that work on a bucket together. Unless the model is split, those are all."""

from collections.abc import Sequence
from dataclasses import dataclass

from distopt.plan import Ownership
from distopt.transport import Transport


@dataclass
class Holders:
    """They have the same values of its parameters, sum their gradients, and may shard their state."""

    members: Sequence[int]
    """Their positions among all ranks."""
    rank: int
    """This rank's position among them, by which the bucket's cuts and `ownership` go."""
    ownership: Ownership
    transport: Transport
    counts: bool
    """This rank's share of the reduced gradient counts in a norm, which has each element once."""
    counts_alone: bool
    """The same for a gradient that distopt has not summed over several ranks."""
    across: Transport | None = None
    """To the ranks that have the other parts of the same tensors."""

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def position(self) -> int:
        """Which range of the bucket this rank holds. The first group's ranks stand for all that hold it."""
        return self.rank % self.ownership.owners
