"""Each element has one owner, which updates it and sends the result to the others."""

from collections.abc import Iterable

from distopt.meta.stage import Stage, Workload, label
from distopt.plan import Plan, Policy
from distopt.strategy import schema


class Sharded(Stage[schema.Sharded]):
    key = "sharded"
    per_rank = ("enabled", "share")

    def shape(self, policy: Policy) -> None:
        policy.shares = [block.share if block else 1.0 for block in self.blocks]
        policy.mirrors = {index for index, block in enumerate(self.blocks) if block is None}
        if not any(policy.shares):
            raise self.job.refusal(
                "sharded.share", "every share is 0, so nobody would hold the state. Give some rank more."
            )
        if self.block.stage == 2:
            policy.consumers.append("sharded.stage: 2")

    def describe(self, index: int) -> str | None:
        block = self.blocks[index]
        if block is None:
            return "whole state (owns a share of 1)"
        return label(self.key, {"stage": block.stage} | ({} if block.share == 1 else {"share": block.share}))

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        if workload.ddp and self.block.stage == 2:
            yield (
                "DDP keeps its own full gradient buckets, so stage 2 frees no gradient memory. "
                "Pass the plain module to wrap() to free it."
            )
