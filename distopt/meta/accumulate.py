"""Several micro-batches to one update."""

from distopt.meta.stage import Stage, Workload, label
from distopt.plan import Policy
from distopt.strategy import schema


class Accumulate(Stage[schema.Accumulate]):
    key = "accumulate"
    per_rank = ("enabled", "steps")

    def shape(self, policy: Policy) -> None:
        policy.steps = [block.steps if block else 1 for block in self.blocks]
        policy.consumers.append("accumulate")
        self.equal = len(set(policy.steps)) == 1
        if self.block.reduce == "every" and not self.equal:
            raise self.job.refusal(
                "accumulate.reduce",
                "`every` reduces after each micro-batch, so all ranks need the same number of them. "
                "Give all ranks the same `steps`, or use `reduce: last`.",
            )
        stage_2 = any(settings.sharded and settings.sharded.stage == 2 for settings in self.job.settings)
        self.every = self.block.reduce == "every" or (self.block.reduce == "auto" and stage_2 and self.equal)
        policy.local_window = not self.every and max(policy.steps) > 1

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
