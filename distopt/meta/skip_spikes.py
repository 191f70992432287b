"""All ranks leave out an update whose gradient is far larger than the recent ones."""

import math
import warnings
from collections import deque
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from distopt.fields import Block, Positive
from distopt.fields.values import as_whole
from distopt.meta.job import Job
from distopt.meta.stage import Gradient, Outcome, Stage

_NORM, _RECENT = "norm_before_clipping", "recent_grad_norms"


class SkipSpikesBlock(Block):
    """All ranks skip an update if the gradient's norm is far above the recent ones, or not finite."""

    sigmas: Positive = Field(
        6.0,
        description="Skip a norm that exceeds the recent mean by more than this many standard deviations.",
    )
    window: Annotated[int, Field(ge=4, le=100_000), BeforeValidator(as_whole)] = Field(
        128, description="How many recent norms count. Skipping begins once there are half as many."
    )


class SkipSpikes(Stage[SkipSpikesBlock]):
    """The host works out the limit from earlier norms, so the device decides without being waited for."""

    key = "skip_spikes"
    schema = SkipSpikesBlock
    position = 60
    needs_whole_gradient = (key,)
    observes = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._recent: deque[float] = deque(maxlen=self.block.window)

    def _limit(self) -> float:
        count = len(self._recent)
        if 2 * count < self.block.window:
            return math.inf
        mean = math.fsum(self._recent) / count
        deviation = math.dist(self._recent, [mean] * count) / math.sqrt(count - 1)
        return mean + self.block.sigmas * deviation

    def before_update(self, gradient: Gradient) -> None:
        norm = gradient.observed_norm()
        gradient.report(_NORM, norm)
        gradient.skip_if(~norm.isfinite() | (norm > self._limit()))
        gradient.skip_if_nonfinite()  # The loop's edits come after that norm.

    def learn(self, outcome: Outcome) -> None:
        norm, limit = outcome.reported(_NORM), self._limit()
        assert norm is not None
        if math.isfinite(norm):
            # A skipped one joins too, so that a lasting change of level is accepted after a few updates.
            self._recent.append(norm)
            if norm > limit:
                warnings.warn(
                    f"Skipped an update: the gradient's norm is {norm:.4g}, and `skip_spikes` allows "
                    f"{limit:.4g}. If such norms are normal here, raise `skip_spikes.sigmas`.",
                    stacklevel=2,
                )
        if (outcome.offender or not math.isfinite(norm)) and not self.job.having("skip_nonfinite"):
            whose = f" of {outcome.offender}" if outcome.offender else ""
            warnings.warn(f"Skipped an update: the gradient{whose} held an inf or a NaN.", stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        return {_RECENT: tuple(self._recent)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent.clear()
        self._recent.extend(map(float, state.get(_RECENT, ())))
