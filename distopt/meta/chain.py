"""The stages that a strategy turns on, in the library's order, and what they come to together."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from distopt.meta.accumulate import Accumulate
from distopt.meta.clip import Clip
from distopt.meta.custom import custom_stages
from distopt.meta.lars import Lars
from distopt.meta.local_sgd import LocalSGD
from distopt.meta.overlap import Overlap
from distopt.meta.precision import Precision
from distopt.meta.sharded import Sharded
from distopt.meta.skip_nonfinite import SkipNonfinite
from distopt.meta.stage import Job, Recipe, Stage, Workload, lookup
from distopt.plan import ParamSpec, Policy
from distopt.strategy import Resolution

_ON_GRADIENTS: tuple[type[Stage], ...] = (Accumulate, Precision, SkipNonfinite, Clip)
_ON_UPDATES: tuple[type[Stage], ...] = (Lars, Sharded, Overlap, LocalSGD)
STAGES = _ON_GRADIENTS + _ON_UPDATES
_SAME_EVERYWHERE = ("optimizer", "transport", "bucket_mb", "timeout_s")


class Chain:
    """Raises `StrategyError` for what can be refused without a model. Its text lists each rank's chain."""

    def __init__(self, resolution: Resolution) -> None:
        self.job = job = Job(resolution)
        self._require_agreement()
        self.stages: list[Stage] = [
            *(cls(job) for cls in _ON_GRADIENTS if job.having(cls.key)),
            *custom_stages(job),
            *(cls(job) for cls in _ON_UPDATES if job.having(cls.key)),
        ]
        self.policy = Policy.plain(len(job.settings))
        for stage in self.stages:
            for mine, other, why in stage.conflicts:
                if job.having(other) and stage.active(mine):
                    where = resolution.where(job.having(stage.key)[0], stage.key)
                    raise job.refusal(other, f"this cannot run with {mine} ({where}): {why}")
            stage.shape(self.policy)
        self._check_kernels()
        self.transforms = [stage.transform for stage in self.stages if stage.transform is not None]

    def _require_agreement(self) -> None:
        for key, among in self._common_keys():
            self.job.require_equal(
                key,
                {index: lookup(self.job.settings[index], key) for index in among},
                "Set it once, outside `ranks`. What may differ by rank: overlap, sharded on or off, "
                "sharded.share, accumulate.steps, kernel and lars.",
            )

    def _common_keys(self) -> Iterator[tuple[str, list[int]]]:
        everyone = list(range(len(self.job.settings)))
        for key in _SAME_EVERYWHERE:
            yield key, everyone
        for cls in STAGES:
            having = self.job.having(cls.key)
            if not having:
                continue
            if "enabled" not in cls.per_rank and having != everyone:
                yield cls.key, everyone
            for field in type(lookup(self.job.settings[having[0]], cls.key)).model_fields:
                if field not in cls.per_rank:
                    yield f"{cls.key}.{field}", having

    def _check_kernels(self) -> None:
        if not self.policy.sharded and not self.job.having("local_sgd"):
            self.job.require_equal(
                "kernel",
                {index: settings.kernel for index, settings in enumerate(self.job.settings)},
                "Kernels round differently, so the replicas would drift apart. Turn on `sharded`, which "
                "gives each element one owner, or use one kernel.",
            )

    def check(self, workload: Workload) -> None:
        for stage in self.stages:
            stage.check(workload)

    def recipe(self, spec: ParamSpec, owner: int) -> Recipe | None:
        return next(filter(None, (stage.recipe(spec, owner) for stage in self.stages)), None)

    def loss_scale(self) -> float:
        return math.prod(stage.loss_scale() for stage in self.stages)

    def keeps_local(self, update_count: int) -> bool:
        return any(stage.keeps_local(update_count) for stage in self.stages)

    def state_dict(self) -> dict[str, Any]:
        return {key: value for stage in self.stages for key, value in stage.state_dict().items()}

    def lines(self, optimizer: str | None = None) -> list[str]:
        ranks_by_chain: dict[str, list[int]] = defaultdict(list)
        chains: dict[int, str] = {}
        for index, settings in enumerate(self.job.settings):
            if id(settings) not in chains:
                rule = optimizer or (settings.optimizer.name if settings.optimizer else "your optimizer")
                links = [*filter(None, (stage.describe(index) for stage in self.stages))] or ["data parallel"]
                kernel = "" if settings.kernel == "auto" else f" on the {settings.kernel} kernel"
                chains[id(settings)] = " -> ".join([*links, rule + kernel])
            ranks_by_chain[chains[id(settings)]].append(index)
        lines = [f"{self.job.ranks(indices)}: {chain}" for chain, indices in ranks_by_chain.items()]
        return lines + [f"warning: {warning}" for warning in self.job.warnings]

    def __str__(self) -> str:
        return "\n".join(self.lines())
