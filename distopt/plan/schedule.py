"""Where the steps of a bucket's pipeline run. A schedule says nothing else."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property


class Timing(Enum):
    """When one rank updates. The values are for the plan's text."""

    BACKWARD = "during backward"
    STEP = "inside step()"
    FORWARD = "behind the next forward pass"


TOO_LATE = "with `overlap: {into: backward}`, the update was made during backward"
INSTEAD = "use `overlap: {into: forward}`"


@dataclass(frozen=True)
class Schedule:
    """Every rank packs and reduces during backward. The rest follows at each rank's `timings`."""

    timings: tuple[Timing, ...]

    @cached_property
    def _in_use(self) -> set[Timing]:
        return set(self.timings)

    @cached_property
    def fixed_in_backward(self) -> bool:
        """Some rank updates during backward. So on all ranks, what comes after the start of the window's last
        backward is `TOO_LATE` to change the update."""
        return Timing.BACKWARD in self._in_use

    @cached_property
    def staggered(self) -> bool:
        """Some ranks update during backward, and others later."""
        return self.fixed_in_backward and len(self._in_use) > 1

    @cached_property
    def gathers_in_backward(self) -> bool:
        return self._in_use == {Timing.BACKWARD}

    @cached_property
    def by_bucket(self) -> bool:
        """Some rank updates one bucket at a time, beside the model's work."""
        return self._in_use != {Timing.STEP}

    @cached_property
    def at_once(self) -> bool:
        """No rank needs the new weights of a bucket before it has updated all buckets."""
        return len(self._in_use) == 1 and Timing.FORWARD not in self._in_use
