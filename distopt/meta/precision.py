"""Master weights, narrow gradients on the link, and loss scaling."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from distopt.errors import DistoptError
from distopt.fields import Block, Count, Positive, Switch
from distopt.fields.values import BadKey, as_number, as_switch, as_word, is_off, positive_unless, show
from distopt.meta.job import Job
from distopt.meta.stage import Gradient, Outcome, Stage, Workload
from distopt.plan import MASTER, Consumer, ElementState, Plan, Policy, Wire

DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}
DTYPES = {"bf16": "bfloat16", "fp16": "float16", None: None}
# Beyond these, a scale turns every fp16 gradient into 0, or every fp32 loss into inf.
_SMALLEST, _LARGEST = 2.0**-24, 2.0**100
# An fp16 `.grad` can hold neither the scaled gradient, which would mislead, nor the unscaled one.
_SCALED_FP16 = Consumer("precision.loss_scale, for fp16 parameters", "float16")


class LossScale(Block):
    """The long form of `precision.loss_scale`."""

    init: Positive = Field(65536.0, description="The scale at the first step.")
    dynamic: Switch = Field(True, description="Adapt the scale to overflows; if false it stays at `init`.")
    growth_factor: Annotated[float, Field(gt=1), BeforeValidator(as_number)] = Field(
        2.0, description="Multiplies the scale after `growth_interval` updates without an overflow."
    )
    backoff_factor: Annotated[float, Field(gt=0, lt=1), BeforeValidator(as_number)] = Field(
        0.5, description="Multiplies the scale after an overflow."
    )
    growth_interval: Count = Field(2000, description="Updates without an overflow before the scale grows.")

    @model_validator(mode="after")
    def _fixed_scale_does_not_grow(self) -> "LossScale":
        for key in ("growth_factor", "backoff_factor", "growth_interval"):
            if not self.dynamic and getattr(self, key) != LossScale.model_fields[key].default:
                raise BadKey((key,), "a fixed scale never changes. Remove this key, or set dynamic to true.")
        return self


class PrecisionBlock(Block):
    """Mixed precision. A bare `precision: true` turns on `master_weights`."""

    master_weights: Switch | Literal["packed"] = Field(
        False,
        description="Keep fp32 weights and state for a bf16 or fp16 model. For bf16, `packed` keeps only "
        "the 16 bits that a weight lacks.",
    )
    state: Literal["fp32", "bf16", "int8"] | None = Field(
        None, description="How to store the optimizer's state. If unset, as the masters or else the weights."
    )
    reduce_dtype: Literal["bf16", "fp16"] | None = Field(
        None, description="Send gradients in this type instead of their own."
    )
    loss_scale: LossScale | None = Field(
        None,
        description="Scales the loss for fp16; needs `optimizer.backward(loss)`. Short forms: a number for a "
        "fixed scale, or `dynamic`.",
    )

    @field_validator("master_weights", mode="before")
    @classmethod
    def _packed_or_switch(cls, value: Any) -> Any:
        if as_word(value) == "packed":
            return "packed"
        try:
            return as_switch(value)
        except ValueError:
            raise ValueError(f"{show(value)} is not a choice here. Write true, false or packed.") from None

    @field_validator("reduce_dtype", "state", mode="before")
    @classmethod
    def _dtype_name(cls, value: Any) -> Any:
        if is_off(value):
            return None
        name = as_word(str(value)).removeprefix("torch.")
        return DTYPE_NAMES.get(name, name)

    @field_validator("loss_scale", mode="before")
    @classmethod
    def _long_form(cls, value: Any) -> Any:
        if is_off(value):
            return None
        if isinstance(value, dict | LossScale):
            return value
        if as_word(value) == "dynamic":
            return {}
        return {"init": positive_unless(value, "dynamic"), "dynamic": False}


class Precision(Stage[PrecisionBlock]):
    key = "precision"
    schema = PrecisionBlock
    position = 30
    needs_whole_gradient = ("precision.loss_scale",)
    element_state = (ElementState(MASTER, {"bfloat16": "float32", "float16": "float32"}),)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.scale = self.block.loss_scale.init if self.block.loss_scale else 1.0
        self.clean_updates = 0

    def shape(self, policy: Policy) -> Policy:
        if policy.split.fsdp and DTYPES[self.block.reduce_dtype] not in (None, policy.split.fsdp_dtype):
            raise self.job.refusal(
                "precision.reduce_dtype",
                "FSDP sends the gradients. Remove this key, and set reduce_dtype in its "
                "MixedPrecisionPolicy.",
            )
        if self.block.master_weights:
            policy = super().shape(policy)
        if self.block.loss_scale:
            policy = replace(policy, consumers=(*policy.consumers, _SCALED_FP16))
        packed = self.block.master_weights == "packed"
        columns = replace(policy.columns, state_format=self.block.state, packed=packed)
        return replace(policy, columns=columns, gradients=Wire(DTYPES[self.block.reduce_dtype]))

    def check(self, workload: Workload) -> None:
        if workload.comm_hook and self.block.reduce_dtype:
            raise self.job.refusal(
                "precision.reduce_dtype", "the `comm_hook` does the reducing. Drop one of the two."
            )
        self._check_storage(workload)
        for spec in workload.specs if self.block.loss_scale else ():
            if spec.dtype == "float16" and (spec.optimizer is None or not self.block.master_weights):
                raise self.job.refusal(
                    "precision.loss_scale",
                    f"the gradient of {spec.name} would underflow again when it is unscaled in fp16. "
                    "Set `master_weights: true`, and put the parameter in the optimizer or freeze it.",
                )

    def _check_storage(self, workload: Workload) -> None:
        state, packed = self.block.state, self.block.master_weights == "packed"
        key = "precision.state" if state else "precision.master_weights"
        for group in workload.groups if state or packed else ():
            if not any(one.rule for one in workload.groups):
                raise self.job.refusal(
                    key,
                    f"distopt does not know {group.optimizer}, which keeps its state and reads its weights "
                    "in its own way. Use SGD, Adam, AdamW, Adagrad, Muon or a class of distopt.optim. Or "
                    + (
                        "remove this key: an 8-bit optimizer works as it is."
                        if state
                        else "set this to true."
                    ),
                )
            if state and group.state_format not in (None, state):
                raise self.job.refusal(
                    key,
                    f"{group.optimizer} was built with state={group.state_format!r}. Say it in one place.",
                )
        for spec in workload.optimized:
            if packed and spec.dtype == "float16":
                raise self.job.refusal(
                    "precision.master_weights",
                    f"{spec.name} is fp16, and only a bf16 weight is the upper half of its master. "
                    "Set this to true.",
                )
            if state and spec.dtype == "float64":
                raise self.job.refusal(
                    key, f"{spec.name} is float64, and such state is worked on in fp32. Remove this key."
                )

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        narrow = sorted(
            {b.wire_dtype for b in plan._buckets if not b.gradients.to_owners} & {"bfloat16", "float16"}
        )
        if narrow:
            sums = "float32" if plan._setting.direct else "that type too"
            yield f"Gradients travel as {' and '.join(narrow)}, and are summed in {sums}."
        for name in workload.unknown if self.block.state else ():
            yield f"`precision.state` does not apply to {name}, which keeps its state in its own way."
        for name in workload.unknown if self.block.master_weights == "packed" else ():
            yield f"The masters of {name} are not packed, since it reads its weights in its own way."
        if self.block.master_weights and all(b.state_dtype == b.dtype for b in plan._buckets):
            yield "No parameter is bf16 or fp16, so the weights are their own masters."

    def loss_scale(self) -> float | None:
        return self.scale if self.block.loss_scale else None

    def check_unweighted(self, by_hand: bool) -> None:
        if self.block.loss_scale:
            problem = "a `.grad` was set without it" if by_hand else "loss.backward() does not scale the loss"
            raise DistoptError(
                f"`precision.loss_scale` is on, but {problem}. Call optimizer.backward(loss) once for each "
                "micro-batch, with all terms of its loss added up. If you divide the loss by a number of "
                "micro-batches, stop doing so: optimizer.backward() takes their mean. In a pipeline, train "
                "only with the schedule that was passed to wrap()."
            )

    def before_update(self, gradient: Gradient) -> None:
        if self.block.loss_scale:
            gradient.skip_if_nonfinite()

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
