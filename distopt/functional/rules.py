"""From an optimizer's parameter groups and state to what the kernels take."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from distopt.kernels.interface import (
    AdagradOptions,
    AdamOptions,
    ArgumentError,
    Options,
    RowWiseOptions,
    Scalar,
    SGDOptions,
    Trust,
    is_zero,
)
from distopt.kernels.scalars import number, snapshot

Group = Mapping[str, Any]


class Granularity(Enum):
    """What an update needs to see at one time."""

    ELEMENT = auto()
    ROW = auto()
    """Its state has one number for each row of a parameter, and not for each element."""
    MATRIX = auto()
    """Its options tell the `operations` for a shape."""


class Rule(ABC):
    """How to read the groups and the state of one class of optimizer."""

    name: str
    numeric: tuple[str, ...]
    """The keys of a group that hold one scalar each."""
    granularity = Granularity.ELEMENT

    @property
    def row_wise(self) -> bool:
        return self.granularity is Granularity.ROW

    def state_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if not self.row_wise:
            return tuple(shape)
        return tuple(shape[:1]) if all(shape) else (0,)

    @abstractmethod
    def options(self, group: Group) -> Options:
        """The group's options as they are now. Those on the host are validated."""

    @abstractmethod
    def state(self, group: Group) -> dict[str, float]:
        """The names of the state tensors, and what they are first filled with."""

    def trust(self, group: Group) -> Trust | None:
        """None, unless the optimizer is layer-wise by itself."""
        return None

    def validate(self, group: Group) -> None:
        """The check for a new group: it also reads device tensors, and refuses a negative lr."""
        for key in self.numeric:
            if key in group:
                number(key, group[key])
        self.options(group)
        self.trust(group)

    def export_state(self, entry: dict[str, Any], counted: bool = False) -> dict[str, Any]:
        """One parameter's state as `torch.optim` keeps it. If `counted`, the rounding goes by its step."""
        return dict(entry)

    def import_state(self, entry: dict[str, Any]) -> dict[str, Any]:
        """One parameter's state with a 0-dim float32 `step`. Tensors that it lacks are left to the caller."""
        entry = {key: value for key, value in entry.items() if value is not None or key not in _STATE_KEYS}
        step = entry.get("step", 0)
        if isinstance(step, Tensor):
            entry["step"] = step.detach().reshape(()).to(torch.float32, copy=True)
        else:
            entry["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
        return entry


_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "sum", "momentum_buffer")


def _lr(group: Group) -> Scalar:
    # A schedule that ends at 0 may overshoot it a little, and torch.optim lets it.
    return snapshot("lr", group["lr"], signed=True)


def _read(group: Group, key: str, default: float = 0.0) -> Scalar:
    return snapshot(key, group.get(key, default))


class AdamRule(Rule):
    name = "adam"
    numeric: tuple[str, ...] = ("lr", "eps", "weight_decay")

    def __init__(self, decoupled: bool = False) -> None:
        self.decoupled = decoupled

    def options(self, group: Group) -> AdamOptions:
        beta1, beta2 = self._betas(group)
        return AdamOptions(
            lr=_lr(group),
            beta1=snapshot("betas[0]", beta1),
            beta2=snapshot("betas[1]", beta2),
            eps=_read(group, "eps", 1e-8),
            weight_decay=_read(group, "weight_decay"),
            decoupled=self.decoupled or bool(group.get("adam_w_mode", group.get("decoupled_weight_decay"))),
            amsgrad=bool(group.get("amsgrad")),
            maximize=bool(group.get("maximize")),
            bias_correction=bool(group.get("bias_correction", True)),
        )

    def state(self, group: Group) -> dict[str, float]:
        moments = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
        return {**moments, "max_exp_avg_sq": 0.0} if group.get("amsgrad") else moments

    def validate(self, group: Group) -> None:
        super().validate(group)
        for index, beta in enumerate(self._betas(group)):
            number(f"betas[{index}]", beta)

    def _betas(self, group: Group) -> tuple[Any, Any]:
        try:
            beta1, beta2 = group["betas"]
        except (TypeError, ValueError):
            raise ArgumentError(
                f"Invalid betas: {group['betas']!r}. Use a pair, such as (0.9, 0.999)."
            ) from None
        return beta1, beta2


class AdagradRule(Rule):
    name = "adagrad"
    numeric = (
        "lr",
        "lr_decay",
        "eps",
        "weight_decay",
        "initial_accumulator_value",
        "warmup_lr_multiplier",
        "warmup_num_iters",
    )

    def options(self, group: Group) -> AdagradOptions:
        return AdagradOptions(
            lr=_lr(group),
            lr_decay=_read(group, "lr_decay"),
            eps=_read(group, "eps", 1e-10),
            weight_decay=_read(group, "weight_decay"),
            warmup_lr_multiplier=_read(group, "warmup_lr_multiplier", 1.0),
            warmup_num_iters=_read(group, "warmup_num_iters"),
            maximize=bool(group.get("maximize")),
        )

    def state(self, group: Group) -> dict[str, float]:
        return {"sum": number("initial_accumulator_value", group.get("initial_accumulator_value", 0.0))}


class RowWiseAdagradRule(AdagradRule):
    name = "rowwise_adagrad"
    granularity = Granularity.ROW

    def options(self, group: Group) -> RowWiseOptions:
        decoupled = bool(group.get("decoupled_weight_decay"))
        return RowWiseOptions(**vars(super().options(group)), decoupled=decoupled)


class MomentumRule(Rule):
    """torch keeps no count for it, and knows the first step by the missing buffer."""

    def export_state(self, entry: dict[str, Any], counted: bool = False) -> dict[str, Any]:
        buffer = entry.get("momentum_buffer")
        if buffer is not None and not isinstance(buffer, Tensor):
            return dict(entry)
        dropped = (
            ("step", "momentum_buffer", "row_variance")
            if float(entry.get("step", 1)) == 0
            else ()
            if counted
            else ("step",)
        )
        return {key: value for key, value in entry.items() if key not in dropped}

    def import_state(self, entry: dict[str, Any]) -> dict[str, Any]:
        buffer = entry.get("momentum_buffer")
        if isinstance(buffer, Tensor) and buffer.is_sparse:
            entry = {**entry, "momentum_buffer": buffer.to_dense()}
        if entry.get("step") is None:
            entry = {**entry, "step": int(buffer is not None)}
        return super().import_state(entry)


class SGDRule(MomentumRule):
    name = "sgd"
    numeric: tuple[str, ...] = ("lr", "momentum", "dampening", "weight_decay")

    def options(self, group: Group) -> SGDOptions:
        return SGDOptions(
            lr=_lr(group),
            momentum=_read(group, "momentum"),
            dampening=_read(group, "dampening"),
            weight_decay=_read(group, "weight_decay"),
            nesterov=bool(group.get("nesterov")),
            maximize=bool(group.get("maximize")),
        )

    def state(self, group: Group) -> dict[str, float]:
        momentum = group.get("momentum", 0.0)
        return {"momentum_buffer": 0.0} if isinstance(momentum, Tensor) or momentum != 0 else {}

    def validate(self, group: Group) -> None:
        super().validate(group)
        momentum, dampening = (number(key, group.get(key, 0.0)) for key in ("momentum", "dampening"))
        if group.get("nesterov") and (momentum == 0 or dampening != 0):
            raise ArgumentError(
                "Nesterov momentum requires a momentum and zero dampening. Set those, or nesterov=False."
            )


class LARSRule(SGDRule):
    numeric = (*SGDRule.numeric, "trust_coeff", "eps")

    def trust(self, group: Group) -> Trust:
        options = self.options(group)
        if isinstance(options.dampening, Tensor):  # It cannot be read now, but `validate` has read it.
            options = replace(options, dampening=0.0)
        return _group_trust(options, group, _read(group, "eps"))

    def validate(self, group: Group) -> None:
        super().validate({**group, "dampening": number("dampening", group.get("dampening", 0.0))})


class LAMBRule(AdamRule):
    numeric = (*AdamRule.numeric, "trust_coeff", "trust_eps")

    def trust(self, group: Group) -> Trust:
        return _group_trust(self.options(group), group, _read(group, "trust_eps"))


def _group_trust(options: Options, group: Group, eps: Scalar) -> Trust:
    return make_trust(
        options,
        coeff=_read(group, "trust_coeff"),
        weight_decay=None,
        eps=eps,
        always_adapt=bool(group["always_adapt"]),
        trust_clip=bool(group["trust_clip"]),
        lr_in_momentum=bool(group.get("lr_in_momentum")),
        excluded=bool(group.get("exclude")),
    )


def make_trust(
    options: Options,
    *,
    coeff: Scalar | None,
    weight_decay: Scalar | None,
    eps: Scalar,
    always_adapt: bool,
    trust_clip: bool,
    lr_in_momentum: bool,
    excluded: bool,
) -> Trust:
    """The trust ratio over `options`. None stands for the default coefficient, or the options' own decay."""
    over_sgd = isinstance(options, SGDOptions)
    if isinstance(options, SGDOptions) and lr_in_momentum and not is_zero(options.dampening):
        raise ArgumentError(
            "LARS has no dampening while the learning rate is inside the momentum. "
            "Set dampening to 0, or lr_in_momentum to false."
        )
    decay = 0.0 if excluded else options.weight_decay if weight_decay is None else weight_decay
    return Trust(
        coeff=(0.001 if over_sgd else 1.0) if coeff is None else coeff,
        weight_decay=decay,
        eps=eps,
        adapt=not excluded and (always_adapt or decay != 0),
        trust_clip=trust_clip,
        lr_in_momentum=lr_in_momentum,
    )
