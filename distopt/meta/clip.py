"""Clipping by value, and by the global norm."""

from pydantic import ConfigDict, Field, model_validator

from distopt.fields import Block, Positive
from distopt.fields.values import MissingKey
from distopt.meta.stage import Gradient, Stage


class ClipBlock(Block):
    """Clip the averaged gradient, exactly, under any sharding. Give one key or both."""

    model_config = ConfigDict(json_schema_extra={"oneRequired": ["max_norm", "max_value"]})

    max_norm: Positive | None = Field(None, description="The largest global L2 norm that is left alone.")
    max_value: Positive | None = Field(
        None, description="The largest magnitude of an element. This comes before `max_norm`."
    )

    @model_validator(mode="after")
    def _has_a_limit(self) -> "ClipBlock":
        if self.max_norm is None and self.max_value is None:
            raise MissingKey("the limit is missing. Add max_norm, max_value or both.")
        return self


class Clip(Stage[ClipBlock]):
    key = "clip"
    schema = ClipBlock
    position = 70
    needs_whole_gradient = ("clip.max_norm",)

    def before_update(self, gradient: Gradient) -> None:
        max_norm, max_value = self.block.max_norm, self.block.max_value
        if max_norm is not None:
            gradient.measure()  # The norm that is reported comes before all clipping.
        if max_value is not None:
            gradient.clamp(max_value)
        if max_norm is not None:
            gradient.clip(max_norm)
