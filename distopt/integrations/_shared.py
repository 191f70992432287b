"""What means the same under every framework: refusals, accumulation, and a framework's kind of backward."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt._compat.distributed import IGNORE_LIST, ignore_list
from distopt.errors import DistoptError, StrategyError
from distopt.meta import Chain
from distopt.optimizer import DistributedOptimizer, engine_of
from distopt.runtime import layout, weight_sharding
from distopt.strategy import Resolution, Strategy, resolve_world

OWN_LOOP = "Use distopt.wrap() in a loop of your own: see docs/large-models.md"


def require_release(package: ModuleType, tested: tuple[str, str], owner: object, *members: str) -> None:
    """Refuse a `package` that is older than the `tested` range, or whose `owner` lacks one of the `members`.

    An adapter overrides these, and the override of a name that has gone would never be called.
    """
    name, (oldest, newest) = package.__name__, tested
    if _release(package.__version__) < _release(oldest):
        cause = "it is too old"
    elif missing := [member for member in members if not hasattr(owner, member)]:
        cause = f"it lacks `{missing[0]}`"
    else:
        return
    raise DistoptError(
        f"distopt cannot work with {name} {package.__version__} because {cause}, so install a release "
        f"that it supports: pip install '{name}>={oldest},<={newest}'"
    )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def foresee(strategy: Strategy) -> Resolution:
    """All ranks' settings before `wrap`. This does not communicate, so it only guesses at the nodes."""
    size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return resolve_world(strategy, size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))


def chain_of(optimizer: DistributedOptimizer) -> Chain:
    return engine_of(optimizer).chain


def parameters(*optimizers: Optimizer) -> list[Tensor]:
    for optimizer in optimizers:
        weight_sharding.rebind(optimizer)
    return [param for one in optimizers for group in one.param_groups for param in group["params"]]


def model_of(optimizers: Sequence[Optimizer], prepared: Iterable[nn.Module], call: str) -> nn.Module:
    """The `prepared` models that hold the optimizers' parameters, as one module. `call` prepares a model."""
    models, missing = [], set(parameters(*optimizers))
    for model in prepared:
        layout.is_split(model)  # FSDP may be showing the weights that it has gathered.
        if held := missing.intersection(model.parameters()):
            models.append(model)
            missing -= held
    if missing or not models:
        raise StrategyError(
            f"The optimizer has a parameter that is in no prepared model. Pass its module to {call} "
            "too, no later than the optimizer; put a lone parameter in an nn.ParameterList."
        )
    if len(models) == 1:
        return models[0]
    whole = nn.ModuleList(models)
    ignored = [f"{index}.{name}" for index, model in enumerate(models) for name in ignore_list(model)]
    setattr(whole, IGNORE_LIST, ignored)
    return whole


def foreign(module: nn.Module, optimizers: Sequence[Optimizer]) -> list[set[Tensor]]:
    """For each optimizer, the parameters that another one averages. The first takes those of none."""
    others = [set(parameters(optimizer)) for optimizer in optimizers[1:]]
    return [set().union(*others), *(set[Tensor](module.parameters()) - params for params in others)]


@contextlib.contextmanager
def frozen(params: set[Tensor]) -> Iterator[None]:
    """`wrap` leaves alone what is frozen and outside its optimizer."""
    with contextlib.ExitStack() as stack:
        for param in params:
            stack.callback(param.requires_grad_, param.requires_grad)
            param.requires_grad_(False)
        yield


def require_disjoint(module: nn.Module, optimizers: Sequence[Optimizer], origin: str) -> None:
    owned = [set(parameters(optimizer)) for optimizer in optimizers]
    for name, param in module.named_parameters():
        if sum(param in params for params in owned) > 1:
            raise StrategyError(
                f"{name} is in several of the optimizers {origin}. Give each parameter to one."
            )


def require_fit(chain: Chain, accumulation: str, has_scaler: bool) -> None:
    """Refuse the stages that no framework can run. `accumulation` says how to accumulate `{steps}` there."""
    job, policy = chain.job, chain.policy
    if job.having("accumulate"):
        steps = max(own.steps for own in policy.accumulations)
        raise job.refusal(
            "accumulate",
            "the framework's loop counts the micro-batches, for its scheduler and checkpoints too. Remove "
            f"this block, and {accumulation.format(steps=steps)}.",
        )
    if job.having("experts"):
        raise job.refusal("experts", f"the framework saves the first rank's experts for all. {OWN_LOOP}.")
    if job.having("local_sgd"):
        raise job.refusal(
            "local_sgd",
            "the ranks would differ, and the framework saves the first one's weights and state for all. "
            "Remove this block, or use distopt.wrap() and distopt.save() in a loop of your own.",
        )
    if has_scaler and policy.schedule.fixed_in_backward:
        raise job.refusal(
            "overlap",
            "the GradScaler of fp16 has to check the whole gradient, and with `into: backward` the first "
            "buckets are updated by then. Use `overlap: {into: auto}`, or bf16.",
        )


def require_clipping_fits(chain: Chain, setting: str, max_norm: float | None) -> None:
    """For a Trainer whose argument `setting` clips by norm."""
    if max_norm is None or max_norm <= 0:
        return
    job = chain.job
    if chain.policy.schedule.fixed_in_backward:
        raise job.refusal(
            "overlap",
            f"the Trainer clips at {setting}={max_norm}, which needs the whole gradient, and with "
            "`into: backward` the first buckets are updated by then. Use `overlap: {into: auto}`, "
            f"or set {setting}=0.",
        )
    if (clip := job.settings[0].clip) and clip.max_norm not in (None, max_norm):
        raise job.refusal(
            "clip",
            f"this clips at {clip.max_norm}, and the Trainer at {setting}={max_norm}. "
            f"Remove `max_norm`, or set {setting}={clip.max_norm}.",
        )


@contextlib.contextmanager
def accumulating(optimizers: Iterable[DistributedOptimizer]) -> Iterator[None]:
    """Around each micro-batch but the last. Stage 2 reduces them if it can, to hold no whole gradient."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            chain = chain_of(optimizer)
            lean = any(stage.shards_gradients for stage in chain.stages) and not chain.policy.split.fsdp
            if chain.policy.schedule.fixed_in_backward or not lean:
                stack.enter_context(optimizer.no_sync())
        yield


def scaled_backward(optimizer: DistributedOptimizer, loss: Tensor, /, *args: Any, **kwargs: Any) -> None:
    """`loss.backward(...)` under `precision.loss_scale`.

    A framework divides each loss itself, so its passes must add up; `optimizer.backward` would average them.
    """
    with engine_of(optimizer).scaled_pass() as scale:
        (loss * scale).backward(*args, **kwargs)
