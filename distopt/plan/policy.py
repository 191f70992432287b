"""What the stages ask of the pipeline, before any model is known."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

Timing = Literal["step", "backward", "forward"]


@dataclass
class Policy:
    """The same on every rank. It starts as plain data parallel, and each stage amends it.

    Lists have one entry per member of the process group, and ranks are positions in that group.
    """

    timing: list[Timing]
    """When each rank updates."""
    steps: list[int]
    """Micro-batches per update."""
    shares: list[float] | None = None
    """Relative parts of the state. None: nothing is sharded, and no weights travel."""
    group_size: int | None = None
    """Every run of this many ranks shards the state in the same way. None: all ranks are one group."""
    relayed: bool = False
    """The groups may round an update differently, so all of them adopt the first group's new weights."""
    mirrors: set[int] = field(default_factory=set)
    """Ranks that also keep the state that they do not own."""
    whole_tensors: bool = False
    """No tensor may be cut between owners."""
    layerwise: bool = False
    """Every update needs the norms of whole tensors."""
    consumers: list[str] = field(default_factory=list)
    """The keys that take the gradients out of `.grad`."""
    local_window: bool = False
    """Micro-batches add up on each rank, and are reduced once."""
    masters: bool = False
    reduce_dtype: str | None = None
    loss_scaled: bool = False

    @classmethod
    def plain(cls, size: int) -> "Policy":
        return cls(timing=["step"] * size, steps=[1] * size)

    @property
    def size(self) -> int:
        return len(self.steps)

    @property
    def owners(self) -> int:
        """Into how many parts a bucket is cut. Rank r holds the part `r % owners`."""
        return self.group_size or self.size

    @property
    def groups(self) -> int:
        return self.size // self.owners

    @property
    def sharded(self) -> bool:
        return self.shares is not None and self.size > 1

    @cached_property
    def early(self) -> bool:
        """Some rank updates during backward, so the update is settled for all when backward starts."""
        return "backward" in self.timing

    @cached_property
    def gathers_early(self) -> bool:
        """Weights travel during backward only if every rank has them ready then."""
        return set(self.timing) == {"backward"}

    def mirror_everywhere(self) -> None:
        """Keep the whole state on every rank, but let one owner's result stand for each element."""
        self.shares = [1.0] * self.size
        self.mirrors = set(range(self.size))
