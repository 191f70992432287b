"""Several micro-batches to one update."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from distopt.fields import Block, Count
from distopt.fields.values import as_word
from distopt.meta.stage import Stage, Workload, label
from distopt.plan import Consumer, Policy
from distopt.plan.accumulation import Accumulation, LocalAccumulation


class AccumulateBlock(Block):
    """Call `step()` after every micro-batch; the last one of a window applies their mean."""

    steps: Count = Field(description="Micro-batches per update.")
    reduce: Annotated[Literal["auto", "last", "every"], BeforeValidator(as_word)] = Field(
        "auto",
        description="`last` reduces once per window and holds a whole local gradient. `every` reduces each "
        "micro-batch into the shard and needs equal `steps` on all ranks. `auto` is `every` where "
        "`sharded.stage: 2`, `offload` or FSDP allows it.",
    )


class Accumulate(Stage[AccumulateBlock]):
    key = "accumulate"
    schema = AccumulateBlock
    position = 20
    per_rank = ("enabled", "steps")

    def check_chain(self, stages: Sequence[Stage]) -> None:
        self._lean = any(stage.shards_gradients for stage in stages)

    def shape(self, policy: Policy) -> Policy:
        steps = [block.steps if block else 1 for block in self.blocks]
        self.equal = len(set(steps)) == 1
        if self.block.reduce == "every" and not self.equal:
            raise self.job.refusal(
                "accumulate.reduce",
                "`every` reduces after each micro-batch, so all ranks need the same number of them. "
                "Give all ranks the same `steps`, or use `reduce: last`.",
            )
        lean = self._lean or policy.split.fsdp
        self.every = self.block.reduce == "every" or (self.block.reduce == "auto" and lean and self.equal)
        kind = Accumulation if self.every or max(steps) == 1 else LocalAccumulation
        consumers = (*policy.consumers, Consumer(self.key))
        return replace(policy, accumulations=tuple(map(kind, steps)), consumers=consumers)

    def check(self, workload: Workload) -> None:
        if workload.comm_hook:
            raise self.job.refusal(
                self.key,
                "a `comm_hook` cannot reduce a window that distopt holds. "
                "Drop the hook, or drop `accumulate` and use `no_sync()`.",
            )
        if workload.ddp and not self.equal:
            raise self.job.refusal(
                "accumulate.steps",
                "DDP runs collectives of its own in forward, so every rank must run as many. "
                "Pass the plain module to wrap(), or give all ranks the same `steps`.",
            )
        for spec in workload.specs:
            if spec.optimizer is None:
                raise self.job.refusal(
                    self.key,
                    f"{spec.name} is trainable but in no optimizer, so its `.grad` could not follow the "
                    "window. Freeze it with requires_grad_(False), or pass its optimizer to wrap() too.",
                )

    def describe(self, index: int) -> str | None:
        block = self.blocks[index]
        reduce = "every" if self.every else "last"
        return label(self.key, {"steps": block.steps, "reduce": reduce}) if block else None
