"""Every key of a strategy. The reference in docs/strategy.md is generated from these declarations."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from distopt.strategy.selectors import ParameterSelector
from distopt.strategy.values import (
    BadKey,
    Count,
    NonNegative,
    Positive,
    Switch,
    as_list,
    as_number,
    as_whole,
    as_word,
    is_off,
    parse_number,
    show,
)

Selectors = Annotated[
    tuple[Annotated[ParameterSelector, BeforeValidator(ParameterSelector.parse)], ...],
    BeforeValidator(as_list),
]
Beta = Annotated[float, Field(ge=0, lt=1), BeforeValidator(as_number)]

_COMMON = ("lr", "weight_decay", "maximize")
OPTIMIZER_OPTIONS = {
    "adam": (*_COMMON, "betas", "eps", "amsgrad"),
    "adamw": (*_COMMON, "betas", "eps", "amsgrad"),
    "adagrad": (*_COMMON, "eps", "lr_decay", "initial_accumulator_value"),
    "sgd": (*_COMMON, "momentum", "dampening", "nesterov"),
}
DTYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}


class Block(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class _Hyperparameters(Block):
    lr: NonNegative | None = Field(None, description="Learning rate.")
    weight_decay: NonNegative | None = Field(None, description="Decoupled for adamw, else an L2 penalty.")
    maximize: Switch | None = Field(None, description="Climb the gradient instead of descending it.")
    betas: tuple[Beta, Beta] | None = Field(None, description="Decay rates of the two moment estimates.")
    eps: NonNegative | None = Field(None, description="Added to the denominator.")
    amsgrad: Switch | None = Field(None, description="Divide by the largest second moment so far.")
    lr_decay: NonNegative | None = Field(None, description="Decay of the learning rate per step.")
    momentum: NonNegative | None = Field(None, description="Momentum factor.")
    dampening: NonNegative | None = Field(None, description="Part of the gradient kept out of the momentum.")
    nesterov: Switch | None = Field(None, description="Nesterov momentum; needs momentum and no dampening.")

    @field_validator("*", mode="before")
    @classmethod
    def _is_not_empty(cls, value: Any) -> Any:
        # A template that left `lr:` blank must not train at torch's default rate.
        if value is None:
            raise ValueError("the value is empty. Fill it in, or remove the key to get the default.")
        return value

    @field_validator("betas", mode="before")
    @classmethod
    def _is_a_pair(cls, value: Any) -> Any:
        if not (isinstance(value, list | tuple) and len(value) == 2):
            raise ValueError(
                f"{show(value)} is not a pair of numbers. "
                "Write it with square brackets and decimal points, as in [0.9, 0.999]."
            )
        return value

    def options(self) -> dict[str, Any]:
        """The keyword arguments for torch's optimizer that were given; the rest keep torch's defaults."""
        return {key: value for key, value in self if value is not None and key not in _NOT_OPTIONS}


_NOT_OPTIONS = ("name", "groups", "match")


class Group(_Hyperparameters):
    """A group takes the hyperparameters of `optimizer` too, except `initial_accumulator_value`."""

    match: Selectors = Field(min_length=1, description="The parameters of this group.")


class Optimizer(_Hyperparameters):
    """Builds the optimizer when `wrap` is given none. Giving both is an error."""

    name: Annotated[Literal["adam", "adamw", "adagrad", "sgd"], BeforeValidator(as_word)] = Field(
        description="The update rule, as in `torch.optim`."
    )
    initial_accumulator_value: NonNegative | None = Field(None, description="Start of the sum of squares.")
    groups: Annotated[tuple[Group, ...], BeforeValidator(as_list)] = Field(
        (), description="Parameter groups. The first match wins; the other parameters get the values above."
    )

    @model_validator(mode="after")
    def _options_fit_the_rule(self) -> "Optimizer":
        allowed = OPTIMIZER_OPTIONS[self.name]
        parts: list[tuple[tuple[str | int, ...], _Hyperparameters]] = [((), self)]
        parts += [(("groups", index), group) for index, group in enumerate(self.groups)]
        for path, part in parts:
            for key in part.options():
                if key not in allowed:
                    raise BadKey(
                        (*path, key),
                        f"{self.name} has no such option. Remove it, or use one of: {', '.join(allowed)}.",
                    )
            options = self.options() | part.options()
            if options.get("nesterov") and (not options.get("momentum") or options.get("dampening")):
                raise BadKey(
                    (*path, "nesterov"),
                    "Nesterov momentum needs a momentum above 0 and no dampening. "
                    "Set those, or set nesterov to false.",
                )
        return self


class Accumulate(Block):
    """Call `step()` after every micro-batch; the last one of a window applies their mean."""

    steps: Count = Field(description="Micro-batches per update.")
    reduce: Annotated[Literal["auto", "last", "every"], BeforeValidator(as_word)] = Field(
        "auto",
        description="`last` reduces once per window and holds a whole local gradient. `every` reduces each "
        "micro-batch into the shard and needs equal `steps` on all ranks. `auto` is `every` where "
        "`sharded.stage: 2` allows it.",
    )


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


class Precision(Block):
    """Mixed precision. A bare `precision: true` turns on `master_weights`."""

    master_weights: Switch = Field(False, description="Keep fp32 weights and state for a bf16 or fp16 model.")
    reduce_dtype: Literal["bf16", "fp16"] | None = Field(
        None, description="Send gradients in this type instead of their own."
    )
    loss_scale: LossScale | None = Field(
        None,
        description="Scales the loss for fp16; needs `optimizer.backward(loss)`. Short forms: a number for a "
        "fixed scale, or `dynamic`.",
    )

    @field_validator("reduce_dtype", mode="before")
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
        return {"init": _positive_unless(value, "dynamic"), "dynamic": False}


class SkipNonfinite(Block):
    """All ranks skip an update together if any gradient holds an inf or a NaN."""

    patience: Count = Field(10, description="This many skips in a row raise an error.")


class Clip(Block):
    """Scale the gradients down to a global L2 norm, exactly, under any sharding."""

    max_norm: Positive = Field(description="The largest norm that is left alone.")


class Lars(Block):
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


class Sharded(Block):
    """Each rank updates its own part of the weights and holds the state for that part only."""

    stage: Annotated[Literal[1, 2], BeforeValidator(as_whole)] = Field(
        1, description="1 shards the optimizer's state. 2 shards the gradients too, and consumes `.grad`."
    )
    share: NonNegative = Field(1.0, description="This rank's relative part of the state; 0 holds none.")
    group_size: Count | None = Field(
        None,
        description="Shard within each group of this many consecutive ranks, such as those of one host, and "
        "keep a copy of the state in every group. It must divide the number of ranks.",
    )


class Overlap(Block):
    """Run the update while the model computes. This consumes `.grad`."""

    into: Annotated[Literal["backward", "forward"], BeforeValidator(as_word)] = Field(
        "backward",
        description="`backward` updates a bucket as soon as its gradients are reduced. `forward` updates "
        "behind the next forward pass, and so also works with `clip`, `loss_scale` and `skip_nonfinite`.",
    )


class LocalSGD(Block):
    """Each rank updates on its own gradients, and the weights are averaged now and then."""

    steps: Count = Field(description="Updates between two averagings.")
    begin_step: Annotated[int, Field(ge=0), BeforeValidator(as_whole)] = Field(
        1, description="Gradients are still averaged for this many updates at the start."
    )


class Settings(Block):
    """What one rank runs. A block that is off is `None`."""

    optimizer: Optimizer | None = None
    accumulate: Accumulate | None = None
    precision: Precision | None = None
    skip_nonfinite: SkipNonfinite | None = None
    clip: Clip | None = None
    lars: Lars | None = None
    sharded: Sharded | None = None
    overlap: Overlap | None = None
    local_sgd: LocalSGD | None = None
    kernel: Annotated[
        Literal["auto", "native", "fused", "foreach", "reference", "script", "hpu"], BeforeValidator(as_word)
    ] = Field("auto", description="The back end for the update's arithmetic.")
    transport: Annotated[Literal["auto", "collective", "p2p", "shared_memory"], BeforeValidator(as_word)] = (
        Field(
            "auto",
            description="How gradients and weights travel. `auto` is `shared_memory` for CPU ranks on one "
            "host, `p2p` for other CPU ranks on Gloo, and else `collective`.",
        )
    )
    bucket_mb: Annotated[float, Field(gt=0)] | Literal["auto"] = Field(
        "auto", description="Size of the buckets in which gradients are reduced, in MiB."
    )
    timeout_s: Annotated[float, Field(gt=0, le=1_000_000), BeforeValidator(as_number)] = Field(
        600.0, description="Seconds to wait for another rank before raising an error."
    )
    # Not a key of the file: the options of each enabled block that a user's stage registered.
    custom: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @field_validator("bucket_mb", mode="before")
    @classmethod
    def _size_or_auto(cls, value: Any) -> Any:
        return "auto" if as_word(value) == "auto" else _positive_unless(value, "auto")


def _positive_unless(value: Any, word: str) -> float:
    """A number above 0, for a key that also takes `word`."""
    is_text = isinstance(value, str) and "," not in value and parse_number(value.strip()) is None
    if is_text or value is None or isinstance(value, bool) or as_number(value) <= 0:
        raise ValueError(f"{show(value)} is not allowed. Write `{word}` or a number above 0, without a unit.")
    return as_number(value)


BLOCKS: dict[str, type[Block]] = {
    "optimizer": Optimizer,
    "accumulate": Accumulate,
    "precision": Precision,
    "skip_nonfinite": SkipNonfinite,
    "clip": Clip,
    "lars": Lars,
    "sharded": Sharded,
    "overlap": Overlap,
    "local_sgd": LocalSGD,
}
GENERAL_KEYS = tuple(key for key in Settings.model_fields if key not in BLOCKS and key != "custom")
