"""All ranks leave out an update whose gradient is not finite."""

import warnings
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from distopt.errors import DistoptError
from distopt.fields import Block, Count
from distopt.meta.stage import Gradient, Outcome, Stage


class SkipNonfiniteBlock(Block):
    """All ranks skip an update together if any gradient holds an inf or a NaN."""

    patience: Count = Field(10, description="This many skips in a row raise an error.")


class SkipNonfinite(Stage[SkipNonfiniteBlock]):
    key = "skip_nonfinite"
    schema = SkipNonfiniteBlock
    position = 50
    needs_whole_gradient = (key,)
    skips = 0

    def before_update(self, gradient: Gradient) -> None:
        gradient.skip_if_nonfinite()

    def learn(self, outcome: Outcome) -> None:
        if outcome.offender is None:
            self.skips = 0
            return
        self.skips += 1
        cause = f"the gradient of {outcome.offender} holds an inf or a NaN"
        if self.skips >= self.block.patience:
            raise DistoptError(
                f"{self.skips} updates in a row were skipped, the last because {cause}. Weights and state "
                "are those of the last good update. Check the data and the learning rate, or raise "
                "`skip_nonfinite.patience`."
            )
        warnings.warn(f"Skipped an update ({self.skips} in a row): {cause}.", stacklevel=2)

    def state_dict(self) -> dict[str, Any]:
        return {"skips_in_a_row": self.skips}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.skips = int(state.get("skips_in_a_row", 0))
