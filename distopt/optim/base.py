"""What all of `distopt.optim` shares: the step, and state dicts in torch's layout."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from distopt._compat import ops
from distopt.functional.rules import Rule
from distopt.functional.update import Update, check_implementation, complete_state
from distopt.kernels.builders import require
from distopt.kernels.checks import check_params
from distopt.kernels.interface import ArgumentError


class KernelOptimizer(torch.optim.Optimizer):
    rule: ClassVar[Rule]

    def __init__(self, params: ParamsT, kernel: str, **defaults: Any) -> None:
        require(kernel)
        # Not an option of the groups: a state dict must load where this kernel cannot run.
        self.kernel = kernel
        self._validate(defaults)
        super().__init__(params, defaults)

    def _validate(self, group: dict[str, Any]) -> None:
        self.rule.validate(group)
        check_implementation(group, self.kernel)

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
        if torch.compiler.is_compiling() and not self._prepare_graph():
            self._step_untraced()
        else:
            self._step()
        return loss

    def _step(self) -> None:
        # Every group's options are validated before any weight changes.
        for update in [Update(self.rule, group, self.kernel) for group in self.param_groups]:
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
        saved = super().state_dict()
        exported = {key: self.rule.export_state(entry) for key, entry in saved["state"].items()}
        return {**saved, "state": {key: entry for key, entry in exported.items() if entry}}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "kernel": self.kernel}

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

    def _import(self, group: dict[str, Any], param: Tensor, entry: dict[str, Any]) -> dict[str, Any]:
        # Some optimizers count steps per group.
        entry = self.rule.import_state({"step": group.get("step"), **entry})
        self._check_kind(group, entry)
        for name in self.rule.state(group).keys() & entry.keys():
            value = entry[name]
            if not isinstance(value, Tensor) or value.shape != param.shape:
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
