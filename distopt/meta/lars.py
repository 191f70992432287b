"""Layer-wise trust ratios: LARS over SGD, and its like over Adam (LAMB) and Adagrad."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from pydantic import Field

from distopt.errors import DistoptError
from distopt.fields import Block, NonNegative, Positive, Selectors, Switch
from distopt.meta.stage import Recipe, Stage, Workload, label
from distopt.plan import ParamSpec, Plan, Policy

if TYPE_CHECKING:
    from distopt.kernels.interface import Options, Trust

OTHER_MOMENTUM = (
    "SGD's leaves the learning rate out, and that of `lars` includes it. To go on from SGD's, set "
    "`lr_in_momentum: false`. Load the state of a `lars` run after wrap()."
)


class LarsBlock(Block):
    """Scale each tensor's update by a trust ratio. Works over SGD, Adagrad and Adam, where it is LAMB."""

    coeff: Positive | None = Field(None, description="Trust coefficient; if unset, 0.001 over SGD, else 1.")
    weight_decay: NonNegative | None = Field(
        None, description="Replaces the optimizer's own decay, which is used if this is not given."
    )
    eps: NonNegative = Field(0.0, description="Added to the denominator of the ratio.")
    exclude: Selectors = Field((), description="These parameters get no decay and a ratio of 1.")
    always_adapt: Switch = Field(True, description="If false, the ratio is 1 wherever the decay is 0.")
    trust_clip: Switch = Field(False, description="LARC: the ratio can only shorten a step.")
    lr_in_momentum: Switch = Field(
        True,
        description="Over SGD, multiply by the learning rate before the momentum rather than after it. "
        "The two differ under a schedule.",
    )


@dataclass(frozen=True)
class _Recipe:
    block: LarsBlock
    excluded: bool

    def __call__(self, options: "Options") -> "Trust":
        from distopt.functional.rules import make_trust

        block = self.block
        return make_trust(
            options,
            coeff=block.coeff,
            weight_decay=block.weight_decay,
            eps=block.eps,
            always_adapt=block.always_adapt,
            trust_clip=block.trust_clip,
            lr_in_momentum=block.lr_in_momentum,
            excluded=self.excluded,
        )


def _excluded(block: LarsBlock, spec: ParamSpec) -> bool:
    return any(selector.matches(spec.name, len(spec.shape)) for selector in block.exclude)


class Lars(Stage[LarsBlock]):
    key = "lars"
    schema = LarsBlock
    position = 110
    per_rank = ("enabled", *LarsBlock.model_fields)
    _over_sgd = False

    def shape(self, policy: Policy) -> Policy:
        self.dealt = len(set(self.blocks)) > 1 and not self.job.having("local_sgd")
        if not self.dealt:
            return policy
        if not self.job.having("sharded"):
            self.job.require_equal(
                self.key,
                dict(enumerate(self.blocks)),
                "The replicas would drift apart. There are three ways to vary it by rank: turn on `sharded`, "
                "so that each tensor follows its one owner; turn on `local_sgd`; or give these ranks a "
                "`process_group` of their own.",
            )
        self.job.warnings.append(
            "`lars` differs between ranks, so tensors are dealt whole and each follows its owner's chain. "
            "The result depends on the world size, the shares and the bucket size."
        )
        return replace(policy, ownership=replace(policy.ownership, whole_tensors=True))

    def check(self, workload: Workload) -> None:
        for group in workload.groups:
            rule = group.rule
            if (
                rule is None
                or rule.name not in ("sgd", "adam", "adagrad")
                or rule.trust(group.values) is not None
            ):
                raise self.job.refusal(
                    self.key,
                    f"it works over plain SGD, Adam, AdamW and Adagrad, not over {group.optimizer}. "
                    "Use one of those, or turn `lars` off.",
                )
        self._over_sgd = any(group.rule and group.rule.name == "sgd" for group in workload.groups)
        for block in dict.fromkeys(filter(None, self.blocks)):
            shapes = {spec.name: spec.shape for spec in workload.optimized}
            self.job.require_matches("lars.exclude", block.exclude, shapes)
            for spec in workload.optimized:
                if spec.sparse and not _excluded(block, spec):
                    raise self.job.refusal(
                        self.key,
                        f"{spec.name} has sparse gradients, and a trust ratio needs all of its rows. "
                        "Add it to `lars.exclude`, or make the table dense.",
                    )
            for group in workload.groups:
                assert group.rule is not None
                if group.started and group.rule.name == "sgd" and block.lr_in_momentum:
                    raise self.job.refusal(self.key, f"the optimizer has momentum already. {OTHER_MOMENTUM}")
                try:
                    _Recipe(block, False)(group.rule.options(group.values))
                except DistoptError as error:
                    raise self.job.refusal("lars.lr_in_momentum", str(error)) from None

    def describe(self, index: int) -> str | None:
        block = self.blocks[index]
        if block is None:
            return None
        options = block.model_dump(exclude_defaults=True, exclude={"exclude"})
        if block.exclude:
            options["exclude"] = f"[{', '.join(map(str, block.exclude))}]"
        return label(self.key, options)

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        for index, names in plan._owned_names().items() if self.dealt else ():
            chain = self.describe(index) or "no lars"
            yield f"{self.job.ranks([index])} applies {chain} to: {', '.join(names) or 'nothing'}"

    def recipe(self, spec: ParamSpec, owner: int) -> Recipe | None:
        block = self.blocks[owner]
        return None if block is None else _Recipe(block, _excluded(block, spec))

    def state_dict(self) -> dict[str, Any]:
        """The momentum looks like SGD's either way, so a saved state has to tell."""
        return {"lr_in_momentum": True} if self._over_sgd and self.job.having("lars.lr_in_momentum") else {}
