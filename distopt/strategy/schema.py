"""The keys of a strategy that belong to no stage, and `Settings`, which has all keys.

The reference in docs/strategy.md is generated from these declarations and from the stages' blocks.
"""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, create_model, field_validator, model_validator

from distopt.fields import Block, Count, NonNegative, Selectors, Switch
from distopt.fields.values import BadKey, as_list, as_number, as_word, positive_unless, show
from distopt.meta import STAGES
from distopt.meta.precision import DTYPE_NAMES

Beta = Annotated[float, Field(ge=0, lt=1), BeforeValidator(as_number)]

Number = Annotated[float, BeforeValidator(as_number)]
Triple = tuple[Number, Number, Number]

_COMMON = ("lr", "weight_decay", "maximize")
OPTIMIZER_OPTIONS = {
    "adam": (*_COMMON, "betas", "eps", "amsgrad"),
    "adamw": (*_COMMON, "betas", "eps", "amsgrad"),
    "adagrad": (*_COMMON, "eps", "lr_decay", "initial_accumulator_value"),
    "rowwise_adagrad": (*_COMMON, "eps", "lr_decay", "initial_accumulator_value"),
    "sgd": (*_COMMON, "momentum", "dampening", "nesterov"),
    "muon": (
        *("lr", "weight_decay", "momentum", "nesterov", "eps", "adjust_lr_fn"),
        *("ns_steps", "ns_coefficients", "ns_dtype", "flatten", "split", "row_beta"),
    ),
}

LONGEST_WAIT_S = 1_000_000


class _Hyperparameters(Block):
    lr: NonNegative | None = Field(None, description="Learning rate.")
    weight_decay: NonNegative | None = Field(
        None, description="Decoupled for adamw and muon, else an L2 penalty."
    )
    maximize: Switch | None = Field(None, description="Climb the gradient instead of descending it.")
    betas: tuple[Beta, Beta] | None = Field(None, description="Decay rates of the two moment estimates.")
    eps: NonNegative | None = Field(None, description="Added to the denominator.")
    amsgrad: Switch | None = Field(None, description="Divide by the largest second moment so far.")
    lr_decay: NonNegative | None = Field(None, description="Decay of the learning rate per step.")
    momentum: NonNegative | None = Field(None, description="Momentum factor.")
    dampening: NonNegative | None = Field(None, description="Part of the gradient kept out of the momentum.")
    nesterov: Switch | None = Field(None, description="Nesterov momentum; needs momentum and no dampening.")
    adjust_lr_fn: Annotated[Literal["original", "match_rms_adamw"], BeforeValidator(as_word)] | None = Field(
        None, description="How the step depends on a matrix's shape."
    )
    ns_steps: Annotated[Count, Field(lt=100)] | None = Field(None, description="Newton-Schulz iterations.")
    ns_coefficients: Triple | Annotated[tuple[Triple, ...], Field(min_length=1, max_length=99)] | None = (
        Field(None, description="Three numbers, or a list with three for each iteration.")
    )
    ns_dtype: Literal["bf16", "fp16", "fp32", "fp64"] | None = Field(
        None, description="The type of the iteration. If unset, the fastest that is as accurate as bf16."
    )
    flatten: Switch | None = Field(None, description="Take a convolution's filter as one matrix.")
    split: Count | Annotated[tuple[Count, ...], Field(min_length=1)] | None = Field(
        None, description="Cut each matrix into this many blocks of rows, or into blocks of these sizes."
    )
    row_beta: Beta | None = Field(None, description="NorMuon: the decay rate of each row's variance.")

    @field_validator("ns_dtype", mode="before")
    @classmethod
    def _dtype_name(cls, value: Any) -> Any:
        name = as_word(str(value)).removeprefix("torch.")
        return (DTYPE_NAMES | {"float64": "fp64"}).get(name, name)

    @field_validator("*", mode="before")
    @classmethod
    def _is_not_empty(cls, value: Any) -> Any:
        # A template that left `lr:` blank must not train at torch's default rate.
        if value is None:
            raise ValueError("the value is empty. Fill it in or, if the key has a default, remove it.")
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


_NOT_OPTIONS = ("name", "groups", "match", "exclude", "rest")


class Group(_Hyperparameters):
    """A group takes the hyperparameters of `optimizer` too, except `initial_accumulator_value`."""

    match: Selectors = Field(min_length=1, description="The parameters of this group.")


class Rule(_Hyperparameters):
    """`rest` takes the keys of `optimizer`, except `exclude` and `rest`."""

    name: Annotated[
        Literal["adam", "adamw", "adagrad", "rowwise_adagrad", "sgd"], BeforeValidator(as_word)
    ] = Field(description="The update rule, as in `torch.optim` or `distopt.optim`.")
    initial_accumulator_value: NonNegative | None = Field(None, description="Start of the sum of squares.")
    groups: Annotated[tuple[Group, ...], BeforeValidator(as_list)] = Field(
        (), description="Parameter groups. The first match wins; the other parameters get the values above."
    )

    @model_validator(mode="after")
    def _options_fit_the_rule(self) -> "Rule":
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
            lacks_momentum = not options.get("momentum") or options.get("dampening")
            if self.name == "sgd" and options.get("nesterov") and lacks_momentum:
                raise BadKey(
                    (*path, "nesterov"),
                    "Nesterov momentum needs a momentum above 0 and no dampening. "
                    "Set those, or set nesterov to false.",
                )
        return self


class Optimizer(Rule):
    """Builds the optimizer when `wrap` is given none. Giving both is an error."""

    name: Annotated[
        Literal["adam", "adamw", "adagrad", "rowwise_adagrad", "sgd", "muon"], BeforeValidator(as_word)
    ] = Field(description="The update rule, as in `torch.optim` or `distopt.optim`.")  # type: ignore[assignment]
    exclude: Selectors = Field(
        (), description="For muon: matrices that go to `rest`, beside embeddings and a known output head."
    )
    rest: Rule | None = Field(
        None,
        description="For muon: the optimizer of all other parameters. If unset, adamw with its defaults.",
    )

    @model_validator(mode="after")
    def _only_muon_has_a_rest(self) -> "Optimizer":
        for key in ("exclude", "rest") if self.name != "muon" else ():
            if getattr(self, key):
                raise BadKey((key,), f"{self.name} takes all parameters. Remove this key, or use muon.")
        return self


BLOCKS: dict[str, type[Block]] = {"optimizer": Optimizer} | {stage.key: stage.schema for stage in STAGES}
_fields: dict[str, Any] = {key: (block | None, None) for key, block in BLOCKS.items()}
_Blocks: Any = create_model("_Blocks", __base__=Block, **_fields)


class Settings(_Blocks):
    """What one rank runs: a field for each of the `BLOCKS`, which is `None` if it is off, and these."""

    kernel: Annotated[
        Literal["auto", "native", "triton", "fused", "foreach", "reference", "script", "hpu"],
        BeforeValidator(as_word),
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
    timeout_s: Annotated[float, Field(gt=0, le=LONGEST_WAIT_S), BeforeValidator(as_number)] | None = Field(
        None,
        description="Seconds to wait for another rank before raising an error. If unset, the timeout of your "
        "process group.",
    )
    unshared: Selectors = Field(
        (), description="Parameters and buffers that stay each rank's own, as on DDP's ignore list."
    )
    sync_buffers: Switch = Field(
        True,
        description="Copy the buffers from one rank before a forward, as DDP's `broadcast_buffers` does.",
    )
    # Not a key of the file: the options of each enabled block that a user's stage registered.
    custom: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @field_validator("bucket_mb", mode="before")
    @classmethod
    def _size_or_auto(cls, value: Any) -> Any:
        return "auto" if as_word(value) == "auto" else positive_unless(value, "auto")


GENERAL_KEYS = tuple(key for key in Settings.model_fields if key not in BLOCKS and key != "custom")
