"""An exponential moving average of the weights, sharded and saved like the optimizer's own state."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Annotated

from pydantic import BeforeValidator, Field

from distopt.errors import DistoptError
from distopt.fields import Block, Switch
from distopt.fields.values import as_number
from distopt.meta.stage import BucketState, Replica, Stage, Update, Workload, label
from distopt.plan import ElementState, Plan

AVERAGE = "distopt_ema"
# In 16 bits, a step of a thousandth of the distance would be rounded away.
_DTYPES = {"bfloat16": "float32", "float16": "float32", "float32": "float32", "float64": "float64"}


class EmaBlock(Block):
    """Keep an exponential moving average of the weights. `optimizer.ema_weights()` puts it in the model."""

    decay: Annotated[float, Field(ge=0, lt=1), BeforeValidator(as_number)] = Field(
        0.999, description="The part of the average that each update keeps. The new weights give the rest."
    )
    warmup: Switch = Field(
        False,
        description="After update t, keep at most (1 + t) / (10 + t), so that the average soon forgets the "
        "first weights.",
    )


class Ema(Stage[EmaBlock]):
    key = "ema"
    schema = EmaBlock
    position = 170
    element_state = (ElementState(AVERAGE, _DTYPES),)

    def describe(self, index: int) -> str | None:
        return label(self.key, {"decay": self.block.decay} | self.block.model_dump(exclude_defaults=True))

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        if tables := [spec.name for spec in workload.optimized if spec.sparse]:
            yield f"The average of {tables[0]} moves in all rows at every update, not only in those used."

    def after_bucket_update(self, state: BucketState, update: Update) -> None:
        average, decay = state[AVERAGE], self.block.decay
        if self.block.warmup:
            decay = min(decay, (1 + update.step) / (10 + update.step))
        weights = state.precise_weights().to(average.dtype)
        if update.skip is None:
            average.lerp_(weights, 1 - decay)
        else:
            average.lerp_(weights, (1 - update.skip.to(average.dtype)) * (1 - decay))


def averaged_weights(stages: Iterable[Stage], replica: Replica) -> AbstractContextManager[None]:
    if not any(isinstance(stage, Ema) for stage in stages):
        raise DistoptError("No average of the weights is kept. Add `ema: {decay: 0.999}` to the strategy.")
    return replica.showing(AVERAGE, "optimizer.ema_weights()")
