"""What all of `distopt.optim` shares: the step, and state dicts in torch's layout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from distopt._compat import ops
from distopt.functional.compact_update import CompactUpdate
from distopt.functional.rowwise_update import RowWiseUpdate
from distopt.functional.rules import Rule
from distopt.functional.update import Update, check_implementation, complete_state
from distopt.kernels.builders import require
from distopt.kernels.checks import check_params
from distopt.kernels.coded import plain
from distopt.kernels.compact import NOISY, STATE_FORMATS
from distopt.kernels.interface import ArgumentError

_TENSORS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "sum", "momentum_buffer")


@dataclass
class _Uncast:
    """Takes a tensor past torch's `load_state_dict`, which would round it to its parameter's dtype."""

    tensor: Tensor


def _uncast(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    return {name: _Uncast(x) if type(x) is Tensor and name in _TENSORS else x for name, x in entry.items()}


def arguments(scope: dict[str, Any], *without: str) -> dict[str, Any]:
    """A constructor's arguments by name, from its `locals()` before it has any other variables."""
    # `super()` and debuggers add names that begin with an underscore.
    return {name: x for name, x in scope.items() if name not in ("self", *without) and name[0] != "_"}


class KernelOptimizer(torch.optim.Optimizer):
    rule: ClassVar[Rule]

    state_format: str | None = None

    @ops.never_compiled  # The compiler loses the attributes that are set on an optimizer.
    def __init__(self, params: ParamsT, kernel: str, state: str | None = None, **defaults: Any) -> None:
        require(kernel)
        if state not in (None, *STATE_FORMATS):
            raise ArgumentError(
                f"Invalid state: {state!r}. Use one of: None, {', '.join(map(repr, STATE_FORMATS))}."
            )
        # Neither is an option of the groups: a state dict loads under any kernel, and in any format.
        self.kernel, self.state_format = kernel, state
        self._validate(defaults)
        super().__init__(params, defaults)

    def _validate(self, group: dict[str, Any]) -> None:
        self.rule.validate(group)
        check_implementation(group, self.kernel)
        if group.get("differentiable") and not self.has_plain_state:
            raise ArgumentError("`state` does not support `differentiable`. Drop one of them.")

    @property
    def has_plain_state(self) -> bool:
        """Whether each tensor of the state is like its parameter."""
        return self.state_format is None and not self.rule.row_wise

    def update_of(self, group: dict[str, Any]) -> Update:
        if self.state_format is None:
            return (RowWiseUpdate if self.rule.row_wise else Update)(self.rule, group, self.kernel)
        params = (param for one in self.param_groups for param in one["params"])
        positions = {id(param): position for position, param in enumerate(params)}
        return CompactUpdate(self.rule, group, self.kernel, self.state_format, positions)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._validate({**self.defaults, **param_group})
        super().add_param_group(param_group)
        try:
            check_params(param_group["params"])  # A list by now. torch only warns of duplicates in it.
        except ArgumentError:
            self.param_groups.pop()
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling() and not (self.has_plain_state and self._prepare_graph()):
            self._step_untraced()
        else:
            self._step()
        return loss

    def _step(self) -> None:
        # Every group's options are validated before any weight changes.
        for update in [self.update_of(group) for group in self.param_groups]:
            params = update.group["params"]
            update.apply(params, [param.grad for param in params], self.state)

    _step_untraced = ops.never_compiled(_step)

    @ops.never_compiled
    def _prepare_graph(self) -> bool:
        """Create the state, so that the first step needs no graph of its own. False for sparse gradients."""
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            if any(param.grad.layout != torch.strided for param in params):
                return False
            complete_state(self.rule, group, params, self.state)
        return True

    def state_dict(self) -> dict[str, Any]:
        saved, counted = super().state_dict(), self.state_format in NOISY
        exported = {key: self.rule.export_state(entry, counted) for key, entry in saved["state"].items()}
        entries = {key: {name: plain(x) for name, x in entry.items()} for key, entry in exported.items()}
        return {**saved, "state": {key: entry for key, entry in entries.items() if entry}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self.has_plain_state and isinstance(state_dict.get("state"), dict):
            state_dict = {
                **state_dict,
                "state": {key: _uncast(one) for key, one in state_dict["state"].items()},
            }
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "kernel": self.kernel, "state_format": self.state_format}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickling and `load_state_dict` end here. Nothing is taken over unless all of it fits."""
        groups = state["param_groups"]
        for group, current in zip(groups, getattr(self, "param_groups", groups), strict=True):
            for key in state.get("defaults") or self.defaults:
                if key in current:
                    group.setdefault(key, current[key])
            self.rule.options(group)
            for param in group["params"]:
                if state["state"].get(param):
                    state["state"][param] = self._import(group, param, state["state"][param])
        super().__setstate__(state)
        for group in () if self.has_plain_state else self.param_groups:
            with torch.no_grad():
                started = [param for param in group["params"] if self.state.get(param)]
                self.update_of(group).complete(started, self.state)

    def _import(self, group: dict[str, Any], param: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
        entry = {name: x.tensor if isinstance(x, _Uncast) else x for name, x in entry.items()}
        # Some optimizers count steps per group.
        entry = self.rule.import_state({"step": group.get("step"), **entry})
        self._check_kind(group, entry)
        for name in self.rule.state(group).keys() & entry.keys():
            value = entry[name]
            if not isinstance(value, Tensor) or value.shape != self.rule.state_shape(param.shape):
                found = (
                    f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
                )
                raise ArgumentError(
                    f"The saved {name} ({found}) does not fit a parameter of shape {tuple(param.shape)}. "
                    "Load the whole state of the same model, with its parameters in the same order."
                )
        return {**entry, "step": entry["step"].to(param.device)}

    def _check_kind(self, group: dict[str, Any], entry: dict[str, Any]) -> None:
        """Another optimizer's state would leave zeros here, under a step count that says otherwise."""
        found = entry.keys() - {"step"}
        needed = self.rule.state(group).keys() - {"max_exp_avg_sq", "momentum_buffer"}
        if (found and not needed <= found) or found & ({"exp_avg", "sum"} - needed):
            raise ArgumentError(
                f"The saved state has {', '.join(sorted(found))}, which is not what {type(self).__name__} "
                "keeps. Load it into the kind of optimizer that saved it."
            )
