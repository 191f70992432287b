"""Master weights, narrow gradients on the link, and loss scaling."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from distopt.errors import DistoptError
from distopt.meta.stage import Job, Outcome, Stage, Update, Workload
from distopt.plan import Plan, Policy
from distopt.strategy import schema

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", None: None}
# Beyond these, a scale turns every fp16 gradient into 0, or every fp32 loss into inf.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**100


class Precision(Stage[schema.Precision]):
    key = "precision"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.scale = self.block.loss_scale.init if self.block.loss_scale else 1.0
        self.clean_updates = 0

    def shape(self, policy: Policy) -> None:
        policy.masters = self.block.master_weights
        policy.reduce_dtype = _DTYPES[self.block.reduce_dtype]
        policy.loss_scaled = self.block.loss_scale is not None

    def check(self, workload: Workload) -> None:
        if workload.comm_hook and self.block.reduce_dtype:
            raise self.job.refusal(
                "precision.reduce_dtype", "the `comm_hook` does the reducing. Drop one of the two."
            )
        for spec in workload.specs if self.block.loss_scale else ():
            if spec.dtype == "float16" and (spec.optimizer is None or not self.block.master_weights):
                raise self.job.refusal(
                    "precision.loss_scale",
                    f"the gradient of {spec.name} would underflow again when it is unscaled in fp16. "
                    "Set `master_weights: true`, and put the parameter in the optimizer or freeze it.",
                )

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        narrow = sorted({b.wire_dtype for b in plan._buckets} & {"bfloat16", "float16"})
        if narrow:
            sums = "float32" if plan._setting.direct else "that type too"
            yield f"Gradients travel as {' and '.join(narrow)}, and are summed in {sums}."
        if self.block.master_weights and all(b.state_dtype == b.dtype for b in plan._buckets):
            yield "No parameter is bf16 or fp16, so the weights are their own masters."

    def loss_scale(self) -> float:
        return self.scale

    def before_update(self, update: Update) -> None:
        if self.block.loss_scale:
            update.skip_if_nonfinite()

    def learn(self, outcome: Outcome) -> None:
        scaling = self.block.loss_scale
        if scaling is None:
            return
        if not scaling.dynamic:
            if outcome.offender is not None and not self.job.having("skip_nonfinite"):
                warnings.warn(
                    f"Skipped an update: the gradient of {outcome.offender} is not finite at the fixed "
                    f"loss scale {self.scale:g}. If this goes on, lower it or use `loss_scale: dynamic`.",
                    stacklevel=2,
                )
        elif outcome.offender is not None:
            self.clean_updates = 0
            if self.scale * scaling.backoff_factor < _SMALLEST:
                raise DistoptError(
                    f"The gradient of {outcome.offender} is not finite even at a loss scale of "
                    f"{self.scale:g}, so overflow is not the cause. Look for a NaN in the data or the loss."
                )
            self.scale *= scaling.backoff_factor
        else:
            self.clean_updates += 1
            if self.clean_updates >= scaling.growth_interval:
                self.scale, self.clean_updates = min(self.scale * scaling.growth_factor, _LARGEST), 0

    def _dynamic(self) -> bool:
        return self.block.loss_scale is not None and self.block.loss_scale.dynamic

    def state_dict(self) -> dict[str, Any]:
        return {"loss_scale": self.scale, "clean_updates": self.clean_updates} if self._dynamic() else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._dynamic() and "loss_scale" in state:
            self.scale, self.clean_updates = float(state["loss_scale"]), int(state["clean_updates"])
