"""Parameters that differ between the ranks, as the experts of a mixture do."""

from dataclasses import replace

from pydantic import Field

from distopt.fields import Block, Count, Selectors
from distopt.meta.stage import Conflict, Stage, Workload, label
from distopt.plan import Cause, Consumer, Policy, Spread


class ExpertsBlock(Block):
    """Parameters that differ between ranks. Each is averaged over, and sharded among, the ranks that have it.
    This consumes `.grad`."""

    match: Selectors = Field(min_length=1, description="The experts' parameters and buffers.")
    ranks: Count = Field(
        description="Every run of this many consecutive ranks holds one set of different experts. It must "
        "divide the number of ranks."
    )


class Experts(Stage[ExpertsBlock]):
    key = "experts"
    schema = ExpertsBlock
    position = 10
    conflicts = (
        Conflict(
            "experts",
            "local_sgd",
            "an expert's gradient has terms from other ranks' batches. Turn one of the two off.",
        ),
        Conflict(
            "experts",
            "sharded.group_size",
            "an expert's state is sharded among all ranks that have it. Remove `group_size`.",
        ),
    )

    def shape(self, policy: Policy) -> Policy:
        ranks, size = self.block.ranks, policy.ownership.size
        if size % ranks:
            raise self.job.refusal(
                "experts.ranks",
                f"{size} ranks do not divide into sets of {ranks}. Start a multiple of {ranks}.",
            )
        if policy.split.batches:
            raise self.job.refusal(
                self.key, "tensor parallelism gives several ranks one batch. Use one of the two."
            )
        self._spread = Spread(Cause.EXPERTS, tuple(rank % ranks for rank in range(size)))
        consumers = (*policy.consumers, Consumer(self.key))
        return replace(policy, split=replace(policy.split, by_stage=self._spread), consumers=consumers)

    def spread(self, name: str, ndim: int) -> Spread | None:
        return self._spread if any(one.matches(name, ndim) for one in self.block.match) else None

    def check(self, workload: Workload) -> None:
        among = "the model's parameters and buffers"
        self.job.require_matches("experts.match", self.block.match, workload.shapes(), among)

    def describe(self, index: int) -> str | None:
        return label(self.key, {"ranks": self.block.ranks, "copies": len(self.blocks) // self.block.ranks})
