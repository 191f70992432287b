"""Ranks update on their own gradients, and average their weights now and then."""

from collections.abc import Iterable

from distopt.meta.stage import Conflict, Outcome, Replica, Stage, Workload
from distopt.plan import Plan
from distopt.strategy import schema


class LocalSGD(Stage[schema.LocalSGD]):
    key = "local_sgd"
    conflicts = (
        Conflict(
            "local_sgd",
            "sharded",
            "between two averagings each rank needs a whole state of its own. Turn one of the two off.",
        ),
    )
    follows_update = True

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
