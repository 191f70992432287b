"""Parameters of which the ranks have different parts: under FSDP, tensor parallelism or `experts`."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum
from functools import cached_property


class Cause(Enum):
    FSDP = "FSDP"
    TENSOR = "tensor parallelism"
    EXPERTS = "`experts`"


@dataclass(frozen=True)
class Spread:
    """The *holders* of a part are the ranks that have the same values. Every part has equally many."""

    cause: Cause
    parts: tuple[int, ...]
    """For each rank, the first of the holders of its part."""

    @property
    def cut(self) -> bool:
        """The parts make up one tensor. Experts are tensors of their own, which only share a name."""
        return self.cause is not Cause.EXPERTS

    @property
    def averaged(self) -> bool:
        """The gradient is the holders' mean already when distopt gets it."""
        return self.cause is Cause.FSDP

    @cached_property
    def count(self) -> int:
        return len(set(self.parts))

    @cached_property
    def places(self) -> tuple[int, ...]:
        """Each rank's position among the holders of its part."""
        seen: Counter[int] = Counter()
        places = []
        for part in self.parts:
            places.append(seen[part])
            seen[part] += 1
        return tuple(places)

    def holders(self, rank: int) -> list[int]:
        return [other for other, part in enumerate(self.parts) if part == self.parts[rank]]

    def reducers(self, rank: int) -> list[int]:
        """Those among whom distopt sums the gradient, and may shard the state."""
        return [rank] if self.averaged else self.holders(rank)

    def across(self, rank: int) -> list[int]:
        """One holder of each part, this rank among them."""
        return [other for other, place in enumerate(self.places) if place == self.places[rank]]

    @property
    def gain(self) -> int:
        """All ranks' sample weights, over those that the reducers' sum is to be divided by.

        An expert's gradient has terms from the losses of all ranks, so its divisor is the whole weight.
        """
        return len(self.parts) if self.averaged else self.count if self.cut else 1


@dataclass(frozen=True)
class Split:
    """How the model is divided between the ranks. It is false if every rank has all of it."""

    fsdp: int = 0
    """Among how many ranks FSDP shards some parameters, whose gradients it averages."""
    batches: tuple[int, ...] = ()
    """Under tensor parallelism: for each rank, the first of those that work on the same batch."""
    by_stage: Spread | None = None
    """Of the tensors that a stage lets differ between the ranks."""
    fsdp_dtype: str | None = None
    """In which FSDP sends all gradients, if it has been told one."""

    def __bool__(self) -> bool:
        return bool(self.mixes or self.batches)

    @property
    def mixes(self) -> bool:
        """Whether the model's own backward adds up the gradients of different batches."""
        return bool(self.fsdp) or self.by_stage is not None

    @property
    def by_torch(self) -> bool:
        """Scripts for such a model expect each `.grad` to be a DTensor."""
        return bool(self.fsdp or self.batches)

    @property
    def ranks_per_batch(self) -> int:
        return self.batches.count(0) or 1
