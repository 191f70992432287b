"""What the stages hand over to the plan and the runtime, before any model is known."""

from dataclasses import dataclass
from typing import NamedTuple

from distopt.plan.accumulation import Accumulation
from distopt.plan.ownership import Ownership
from distopt.plan.schedule import Schedule, Timing
from distopt.plan.spread import Split
from distopt.plan.storage import Columns, Residence
from distopt.plan.wire import Wire


class Consumer(NamedTuple):
    """Something that takes the gradients out of `.grad`."""

    name: str
    dtype: str | None = None
    """It takes only those of such parameters."""


@dataclass(frozen=True)
class Policy:
    """The same on every rank. It starts as plain data parallel, and each stage replaces parts of it.

    Every part is an object with behaviour, and never a flag that says which stage is on. Tuples by rank have
    one entry per member of the process group, and ranks are positions in that group.
    """

    ownership: Ownership
    split: Split
    schedule: Schedule
    accumulations: tuple[Accumulation, ...]
    residences: tuple[Residence, ...]
    columns: Columns
    gradients: Wire
    weights: Wire
    consumers: tuple[Consumer, ...]

    @classmethod
    def plain(cls, size: int) -> "Policy":
        by_rank = Schedule((Timing.STEP,) * size), (Accumulation(),) * size, (Residence(),) * size
        return cls(Ownership(size), Split(), *by_rank, Columns(), Wire(), Wire(), ())

    def consumes(self, dtype: str) -> bool:
        return any(consumer.dtype in (None, dtype) for consumer in self.consumers)

    @property
    def consumed_by(self) -> str:
        """For messages about a `.grad` that is consumed."""
        of_all = [consumer for consumer in self.consumers if consumer.dtype is None]
        return " and ".join(consumer.name for consumer in of_all or self.consumers)

    @property
    def in_parts(self) -> bool:
        """Whether an optimizer's step sees less than all of its parameters."""
        return self.ownership.sharded or self.schedule.by_bucket or self.split.by_stage is not None
