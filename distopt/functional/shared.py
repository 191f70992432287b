"""The bodies of the functional optimizers' methods, since TorchScript has no inheritance.

Scripted calls stay in ATen. Eager ones reach the kernels through a branch that TorchScript skips.
"""

from typing import Any

import torch
from torch import Tensor

from distopt.functional import scripted
from distopt.functional.rules import AdagradRule, AdamRule, Rule, SGDRule
from distopt.functional.scripted import Flags, Numbers, States
from distopt.functional.update import Update, check_implementation, complete_state
from distopt.kernels.checks import check_params
from distopt.kernels.interface import ArgumentError

_RULES: dict[str, Rule] = {rule.name: rule for rule in (AdamRule(), AdagradRule(), SGDRule())}


def start(rule: str, params: list[Tensor], numbers: Numbers, flags: Flags, allow_empty: bool) -> States:
    """Validate the arguments, and return the first state."""
    states = torch.jit.annotate(dict[Tensor, dict[str, Tensor]], {})
    if torch.jit.is_scripting():
        scripted.validate(numbers, flags)
    else:
        check_params(params)
        group = _group(numbers, flags)
        _RULES[rule].validate(group)
        check_implementation(group, "auto")
        if rule == "adagrad":  # As in torch, its sums exist from the start.
            complete_state(_RULES[rule], group, params, states)
    if len(params) == 0 and not allow_empty:
        raise ArgumentError("The optimizer got an empty parameter list. Pass at least one tensor.")
    return states


def step(
    rule: str,
    params: list[Tensor],
    grads: list[Tensor | None],
    states: States,
    numbers: Numbers,
    flags: Flags,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    if len(grads) != len(params):
        raise ArgumentError(
            f"Got {len(grads)} gradients for {len(params)} parameters. Pass one, or None, for each."
        )
    if torch.jit.is_scripting():
        scripted.step(rule, params, grads, states, numbers, flags, grad_scale, found_inf)
    else:
        update = Update(_RULES[rule], _group(numbers, flags))
        update.apply(list(params), list(grads), states, grad_scale, found_inf)


def _group(numbers: Numbers, flags: Flags) -> dict[str, Any]:
    return {**numbers, **flags, "betas": (numbers.get("beta1"), numbers.get("beta2"))}
