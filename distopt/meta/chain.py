"""The stages that a strategy turns on, in the library's order, and what they come to together."""

import pkgutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from distopt.meta import split
from distopt.meta.custom import custom_stages
from distopt.meta.job import Job, Resolution, lookup
from distopt.meta.sharded import allow_for_hardware, coming_split
from distopt.meta.stage import Hardware, Recipe, Stage, Workload
from distopt.plan import ParamSpec, Policy, Split, Spread


def _built_in() -> tuple[type[Stage], ...]:
    """The stages that this folder's files define, in their order."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if not module.ispkg:
            import_module(f"{__package__}.{module.name}")
    return tuple(sorted((cls for cls in Stage.__subclasses__() if "key" in vars(cls)), key=_position))


_position = attrgetter("position")
STAGES = _built_in()
STAGE_STATE = frozenset(state.name for stage in STAGES for state in stage.element_state)
"""The names under which a saved state may hold something that is not the optimizer's own."""
_SAME_EVERYWHERE = ("optimizer", "transport", "bucket_mb", "timeout_s", "unshared", "sync_buffers")


class Chain:
    """Raises `StrategyError` for what can be refused without a model. Its text lists each rank's chain.

    `arithmetic` has, for each rank, what its rounding depends on. `by_torch` says how torch has split the
    model, if it has already. After `fit`, the policy is final.
    """

    hardware: Hardware

    def __init__(
        self, resolution: Resolution, arithmetic: Sequence[Any] = (), by_torch: Split | None = None
    ) -> None:
        self.job = job = Job(resolution)
        self._require_agreement()
        built_in = (cls(job) for cls in STAGES if job.having(cls.key))
        self.stages: list[Stage] = sorted([*built_in, *custom_stages(job)], key=_position)
        policy = Policy.plain(len(job.settings))
        policy = replace(policy, split=by_torch or coming_split(job))
        for stage in self.stages:
            stage.check_chain(self.stages)
            policy = stage.shape(policy)
        self._check_kernels(policy)
        self.policy = replace(policy, ownership=allow_for_hardware(job, policy.ownership, arithmetic))
        self._unlike = len(set(map(id, job.settings))) > 1 or len(set(arithmetic)) > 1
        self.recipes = [stage.recipe for stage in self.stages if stage.recipe]
        self.transforms = [stage.transform for stage in self.stages if stage.transform]
        self.observers = [stage for stage in self.stages if stage.observes]
        self.after_update = [stage.after_update for stage in self.stages if stage.after_update]
        self.bucket_followers = [
            stage.after_bucket_update for stage in self.stages if stage.after_bucket_update
        ]

    def _require_agreement(self) -> None:
        for key, among in self._common_keys():
            self.job.require_equal(
                key,
                {index: lookup(self.job.settings[index], key) for index in among},
                "Set it once, outside `ranks`. What may differ by rank: overlap, offload, sharded on "
                "or off, sharded.share, accumulate.steps, kernel and lars.",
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
            for field in cls.schema.model_fields:
                if field not in cls.per_rank:
                    yield f"{cls.key}.{field}", having

    def _check_kernels(self, policy: Policy) -> None:
        if not policy.ownership.sharded and not policy.ownership.drifts:
            self.job.require_equal(
                "kernel",
                {index: settings.kernel for index, settings in enumerate(self.job.settings)},
                "Kernels round differently, so the replicas would drift apart. Turn on `sharded`, which "
                "gives each element one owner, or use one kernel.",
            )

    def fit(self, hardware: Hardware) -> None:
        self.hardware = hardware
        for stage in self.stages:
            self.policy = stage.fit(self.policy, hardware)

    def check_pipelined(self) -> None:
        split.require_pipelined(self.job, self.policy)

    def spread(self, name: str, ndim: int) -> Spread | None:
        return next(filter(None, (stage.spread(name, ndim) for stage in self.stages)), None)

    def check(self, workload: Workload) -> None:
        if self.policy.split or any(spec.dtensor for spec in workload.specs):
            keys = ("kernel", *(cls.key for cls in STAGES if cls.per_rank))
            split.require_served(self.job, self.policy, workload, keys)
        for stage in self.stages:
            stage.check(workload)

    def recipe(self, spec: ParamSpec, owner: int) -> Recipe | None:
        return next(filter(None, (recipe(spec, owner) for recipe in self.recipes)), None)

    def loss_scale(self) -> float | None:
        return next(filter(None, (stage.loss_scale() for stage in self.stages)), None)

    def check_unweighted(self, by_hand: bool) -> None:
        for stage in self.stages:
            stage.check_unweighted(by_hand)

    def keeps_local(self, update_count: int) -> bool:
        return any(stage.keeps_local(update_count) for stage in self.stages)

    def apart(self, update_count: int) -> bool:
        """Whether the replicas may differ. Ranks that update unlike each other part even on one gradient."""
        return self.keeps_local(update_count) or (self.policy.ownership.drifts and self._unlike)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for stage in self.stages:
            state = dict(**state, **stage.state_dict())  # Raises if two stages have one key.
        return state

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
