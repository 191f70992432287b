"""Ranks update on their own gradients, and average their weights now and then."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated

from pydantic import BeforeValidator, Field

from distopt.fields import Block, Count
from distopt.fields.values import as_whole
from distopt.meta.stage import Conflict, Outcome, Replica, Stage, Workload
from distopt.plan import Plan, Policy


class LocalSGDBlock(Block):
    """Each rank updates on its own gradients, and the weights are averaged now and then."""

    steps: Count = Field(description="Updates between two averagings.")
    begin_step: Annotated[int, Field(ge=0), BeforeValidator(as_whole)] = Field(
        1, description="Gradients are still averaged for this many updates at the start."
    )


class LocalSGD(Stage[LocalSGDBlock]):
    key = "local_sgd"
    schema = LocalSGDBlock
    position = 160
    conflicts = (
        Conflict(
            "local_sgd",
            "sharded",
            "between two averagings each rank needs a whole state of its own. Turn one of the two off.",
        ),
    )

    def shape(self, policy: Policy) -> Policy:
        if policy.split.fsdp:
            raise self.job.refusal(
                self.key, "FSDP averages the gradients in every backward. Remove this block."
            )
        return replace(policy, ownership=replace(policy.ownership, drifts=True))

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        yield (
            f"After update {self.block.begin_step}, no gradients travel; "
            f"the weights do, once in {self.block.steps} updates."
        )

    def keeps_local(self, update_count: int) -> bool:
        return update_count >= self.block.begin_step

    def after_update(self, replica: Replica, outcome: Outcome) -> None:
        since = replica.update_count - self.block.begin_step
        due = outcome.applied and since >= 0 and since % self.block.steps == 0
        if due or outcome.flushed:
            replica.average_weights()
