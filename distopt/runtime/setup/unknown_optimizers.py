"""Whether a strategy can serve an optimizer that distopt does not know, and what the plan says of it."""

import inspect
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch.optim import Optimizer

from distopt.errors import StrategyError
from distopt.plan import ParamSpec, Policy
from distopt.runtime.buckets.optimizer_clone import Habits

VOUCHED = "distopt_independent"
_WHOLE = "Use a strategy without `sharded` and `overlap`, in which its step() sees all parameters"


def _either(one: Any, other: Any) -> Any:
    return one | other if isinstance(one, frozenset) and other is not None else one or other


def merge(everyone: Sequence[Habits]) -> Habits:
    """What any rank has found. It runs on parts only if it can on every rank."""
    merged = Habits._make(reduce(_either, findings) for findings in zip(*everyone, strict=True))
    return merged._replace(by_element=None) if any(own.by_element is None for own in everyone) else merged


def _required_arguments(optimizer: Optimizer) -> list[str]:
    parameters = list(inspect.signature(type(optimizer).step).parameters.values())[1:]
    named = (one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
    return [one.name for one in named if one.default is one.empty]


def require_wrappable(optimizer: Optimizer, policy: Policy) -> None:
    """What can be told without running it."""
    required = _required_arguments(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        why = "it searches along a line through all parameters at once. Use another optimizer"
    elif any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        why = (
            "it steps another optimizer, out of distopt's sight. Wrap the inner one, and build this one "
            "around what wrap() returns, if it takes an instance and keeps its state apart. Otherwise do "
            "its work in your loop"
        )
    elif "closure" in required:
        why = "its step() has to run the closure itself. Use another optimizer"
    elif required and policy.schedule.fixed_in_backward:
        why = f"its step() needs `{required[0]}`, which backward lacks. Use `overlap: {{into: forward}}`"
    else:
        return
    raise _refusal(optimizer, why)


def require_served(
    optimizer: Optimizer,
    habits: Habits,
    specs: Sequence[ParamSpec],
    policy: Policy,
    in_parts: bool,
    threaded: bool,
) -> None:
    """`threaded` says that under `overlap`, the update has a thread of its own."""
    whole = _WHOLE
    if (spread := policy.split.by_stage) is not None:
        whole = whole.replace("`sharded`", f"{spread.cause.value}, `sharded`")
    if joint := next((spec.name for spec in specs if spec.joint or spec.piecewise), None):
        whole = f"Keep its parameters whole, which {joint} is not. {whole}"
    if policy.ownership.sharded and len(policy.ownership.mirrors) == policy.ownership.size:
        whole += ", on ranks with one kind of processor, thread count and torch version"
    coupling = "its update of one tensor depends on the other tensors that it sees"
    clips = any(group.get("max_grad_norm") for group in optimizer.param_groups)
    if clips and in_parts and (habits.coupled or habits.unchecked):
        why = "`max_grad_norm` is a norm of all gradients at once. Set it to None, and use `clip`"
        why += ", with `overlap: {into: forward}`" if policy.schedule.fixed_in_backward else ""
    elif habits.communicates and in_parts and policy.ownership.size > 1:
        why = (
            f"it shares out its own work, over torch.distributed. Use its variant for one device. Or: {whole}"
        )
    elif habits.coupled and in_parts:
        why = f"{coupling}, and this strategy would show it only some at a time. {whole}"
    elif habits.in_groups and (policy.ownership.sharded or joint):
        why = f"its groups hold values from the tensors that it sees, which would differ by rank. {whole}"
    elif habits.in_groups and policy.ownership.drifts and policy.ownership.size > 1:
        why = "its groups hold values from the gradients, which would differ by rank. Remove `local_sgd`"
    elif habits.coupled and policy.ownership.size > 1 and len({spec.local for spec in specs}) > 1:
        why = f"{coupling}, and some are each rank's own. Give those another optimizer, and pass a list"
    elif habits.looks_up and policy.schedule.by_bucket:
        why = (
            "it looks its parameters up on the model, which this strategy uses meanwhile. Put their options "
            "into parameter groups, or use a strategy without `overlap` and `offload`"
        )
    elif habits.draws_unseen and policy.schedule.by_bucket and threaded:
        sources = " and ".join(sorted(habits.draws))
        why = (
            f"it draws from the global generator of {sources}, in a way that would race with the model's "
            "own draws. Use a strategy without `overlap`"
        )
    elif in_parts and (habits.unchecked or habits.in_groups) and not getattr(optimizer, VOUCHED, False):
        doubt = habits.unchecked or "its groups hold values from the tensors that it sees"
        why = (
            "this strategy is only right if it treats each parameter by itself, and that could not be "
            f"checked, because {doubt}. If you know that it does, set `{VOUCHED} = True` on it or on its "
            f"class. Or: {whole}"
        )
    else:
        return
    raise _refusal(optimizer, why)


def _refusal(optimizer: Optimizer, why: str) -> StrategyError:
    return StrategyError(f"{type(optimizer).__name__} cannot be wrapped like this: {why}.")


def note(optimizer: Optimizer, habits: Habits, policy: Policy, in_parts: bool) -> str:
    assumptions = ["needs no closure"]
    if habits.unchecked:
        assumptions.insert(0, "treats each parameter by itself" if in_parts else "is the same on all ranks")
    where = "whole tensors" if habits.by_element is None else "each rank's part of the tensors"
    text = (
        f"distopt does not know {type(optimizer).__name__}, so it runs that optimizer's own step() on "
        f"{where}, and assumes that it {', and '.join(assumptions)}. "
    )
    if habits.unchecked:
        text += f"That could not be checked, because {habits.unchecked}. "
    if habits.draws and (in_parts or policy.ownership.drifts):
        text += "Its noise depends on the sharding and the bucket size. "
    return text + "Its own state is not in the figures above."
