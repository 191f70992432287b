"""fairscale's `OSS`, built from a strategy, for code that stays on `ShardedDataParallel`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from fairscale.optim import OSS  # type: ignore[import-untyped]
from torch import Tensor, nn

from distopt._compat import ops
from distopt.errors import CheckpointError, DistoptError, StrategyError
from distopt.functional.rules import Rule
from distopt.functional.update import Update
from distopt.integrations import _shared
from distopt.kernels import select
from distopt.meta import STAGE_STATE, Chain, Job
from distopt.meta.stage import Recipe, Workload
from distopt.optim.base import KernelOptimizer
from distopt.optimizer_block import build_optimizers
from distopt.plan import ParamSpec
from distopt.runtime import (
    PROGRESS,
    Inventory,
    Shard,
    Source,
    agree_on_strategy,
    cluster,
    layout,
    named_parameters,
    require_same_work,
    together,
    unwrap,
)
from distopt.transport import Control, Group

__all__ = ["build_oss"]

_SERVED = ("optimizer", "lars", "sharded", "kernel")
_INSTEAD = {
    "accumulate": "use ShardedDataParallel's no_sync()",
    "clip": "call the optimizer's clip_grad_norm()",
    "precision": "use autocast with fairscale's ShardedGradScaler",
    "bucket_mb": "give ShardedDataParallel a reduce_buffer_size",
    "timeout_s": "give init_process_group() a timeout",
}


def build_oss(model: nn.Module, strategy: Source, *, process_group: dist.ProcessGroup | None = None) -> OSS:
    """An `OSS` over the model's parameters that updates as `wrap` would. Call this on every rank.

    Args:
        model: The module, before it goes into `ShardedDataParallel`.
        strategy: A path, a dict or a `Strategy`. It has `optimizer` and `sharded`, and may have `lars` and
            `kernel`.
        process_group: The ranks that train together. The default is the world.

    Raises:
        StrategyError: On every rank, before anything has changed, if OSS cannot do what is asked.
    """
    if not isinstance(model, nn.Module):
        raise StrategyError(f"The first argument of build_oss() is the model, not a {type(model).__name__}.")
    module, _ = unwrap(model)
    device = next((param.device for param in module.parameters() if not param.is_meta), torch.device("cpu"))
    team = cluster.find_team(process_group, device)
    if not dist.is_initialized():
        raise StrategyError(
            "OSS needs a process group. Start the script with torchrun, or use distopt.wrap()."
        )
    control = Control(Group(team.ranks, team.index, "gloo", team.timeout_s))
    try:
        job = Job(agree_on_strategy(control, strategy, team, device)[0])
        chain, inventory = together(control, lambda: _prepare(module, job, team.index))
        require_same_work(control, inventory, "Build the same model on every rank.")
    finally:
        control.group.close()
    for warning in job.warnings if team.index == 0 else ():
        warnings.warn(warning, stacklevel=2)
    return _OSS(inventory, chain, team.index, process_group)


def _prepare(module: nn.Module, job: Job, index: int) -> tuple[Chain, Inventory]:
    _require_served(job)
    if layout.is_split(module):
        raise StrategyError(
            f"FSDP or tensor parallelism has split the model, and OSS needs it whole. {_shared.OWN_LOOP}."
        )
    if job.settings[index].optimizer.name == "rowwise_adagrad":
        raise job.refusal("optimizer", "OSS takes only torch's rules. Use distopt.wrap() for this one.")
    chain, settings = Chain(job.resolution), job.settings[index]
    assert settings.optimizer is not None
    if settings.optimizer.name == "muon":
        raise job.refusal(
            "optimizer.name", "fairscale's OSS takes one optimizer. For Muon, use distopt.wrap()."
        )
    (plain,) = build_optimizers(settings.optimizer, module, job)
    inventory = Inventory(module, [plain], chain, dry=False)
    chain.check(Workload(inventory.specs, inventory.stage_groups(), ddp=False, comm_hook=False))
    dtypes = {param.dtype for param in inventory.params if param.requires_grad}
    if len(dtypes) > 1:
        raise StrategyError(
            f"OSS keeps a rank's weights in one buffer, and the model has {sorted(map(str, dtypes))}. "
            "Cast it to one dtype, or use distopt.wrap()."
        )
    try:
        for dtype in dtypes:
            select(settings.kernel, inventory.params[0].device, dtype.to_real())
    except DistoptError as error:
        raise job.refusal("kernel", str(error), [index]) from None
    return chain, inventory


def _require_served(job: Job) -> None:
    """Whatever is not known to work is refused, so a new key cannot pass unheeded."""
    for index, settings in enumerate(job.settings):
        given = settings.model_dump(exclude_defaults=True)
        keys = [*given.pop("custom", {}), *(key for key in given if key not in _SERVED)]
        keys += [f"sharded.{key}" for key in given.get("sharded", {}) if key != "stage"]
        for key in keys:
            remedy = f"Remove it and {_INSTEAD[key]}" if key in _INSTEAD else "Remove it"
            ranks = [other for other, theirs in enumerate(job.settings) if theirs is settings]
            raise job.refusal(key, f"fairscale's OSS cannot do this. {remedy}, or use distopt.wrap().", ranks)
        if settings.sharded is not None and settings.sharded.stage == 3:
            raise job.refusal("sharded.stage", "OSS does not shard weights. Use distopt.wrap().", [index])
        if settings.optimizer is None:
            raise job.refusal(
                "optimizer", "build_oss() builds the optimizer from this block. Add it.", [index]
            )
    if whole := [index for index, settings in enumerate(job.settings) if settings.sharded is None]:
        raise job.refusal("sharded", "OSS shards on every rank. Set `sharded: true`.", whole)
    job.require_equal(
        "lars",
        {index: settings.lars for index, settings in enumerate(job.settings)},
        "OSS picks other owners than wrap() does, so the result would differ. Set it once, outside `ranks`.",
    )


class _Local(KernelOptimizer):
    """Updates the tensors that one rank owns. As under `wrap`, `lars` leaves the groups as they are."""

    def __init__(
        self, params: Any, rule: Rule, kernel: str, recipe: Callable[[Tensor], Recipe | None], **defaults: Any
    ) -> None:
        self.rule, self.recipe = rule, recipe  # type: ignore[misc]
        super().__init__(params, kernel, **defaults)

    def _step(self) -> None:
        updates = []
        for group in self.param_groups:
            alike: dict[Recipe | None, list[Tensor]] = {}
            for param in group["params"]:
                alike.setdefault(self.recipe(param), []).append(param)
            for recipe, params in alike.items():
                update = Update(self.rule, group, self.kernel)
                update.trust = recipe(update.options) if recipe else None
                updates.append((update, params))
        for update, params in updates:
            update.apply(params, [param.grad for param in params], self.state)

    _step_untraced = ops.never_compiled(_step)  # type: ignore[arg-type]


class _OSS(OSS):
    """Its state dict is that of `wrap`."""

    optim: _Local
    _all_states: list[dict[str, Any]]

    def __init__(self, inventory: Inventory, chain: Chain, index: int, group: Any) -> None:
        (plain,), rule = inventory.optimizers, inventory.rules[0]
        assert rule is not None

        names: dict[Tensor, str] = {}

        @functools.cache
        def recipe(param: Tensor) -> Recipe | None:
            if param not in names:  # At first, and for a layer that was added later.
                names.update((other, name) for name, other in named_parameters(inventory.module).items())
            return chain.recipe(ParamSpec(names.get(param, ""), tuple(param.shape), "", param.numel()), index)

        local = functools.partial(_Local, rule=rule, kernel=chain.job.settings[index].kernel, recipe=recipe)
        self._update_count = 0
        self._lr_in_momentum = rule.name == "sgd" and bool(chain.job.having("lars.lr_in_momentum"))
        super().__init__(plain.param_groups, local, group, **plain.defaults)

    def step(self, closure: Any = None) -> Any:
        self._all_states = []  # What was consolidated would now mix two steps.
        loss = super().step(closure)
        self._update_count += 1
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Always in place: `ShardedDataParallel` reduces only the gradients that stay in its buckets."""
        super().zero_grad(set_to_none=False)

    def state_dict(self, all_ranks: bool = False) -> dict[str, Any]:
        progress = {"update_count": self._update_count, "lr_in_momentum": self._lr_in_momentum}
        return {**super().state_dict(all_ranks), PROGRESS: progress}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's part of a whole state dict. Nothing changes unless all of it fits."""
        if not {"state", "param_groups"} <= set(state_dict):
            raise CheckpointError("This is not an optimizer's state dict. Pass what state_dict() returned.")
        groups, progress = state_dict["param_groups"], state_dict.get(PROGRESS, {})
        ours, theirs = ([len(group["params"]) for group in each] for each in (self.param_groups, groups))
        if ours != theirs:
            raise CheckpointError(
                f"The state dict has groups of {theirs} parameters, and this optimizer of {ours}. "
                "List the same groups under `optimizer.groups`."
            )
        keys, steps, own = {}, [0], {}
        for group, saved in zip(self.param_groups, groups, strict=True):
            for param, key in zip(group["params"], saved["params"], strict=True):
                entry = {
                    name: value
                    for name, value in state_dict["state"].get(key, {}).items()
                    if name not in STAGE_STATE
                }
                keys[param] = key
                if entry:
                    steps.append(self._check(param, entry, group | saved, progress))
                    own[key] = entry
        local_groups = [
            saved | {"params": [keys[param] for param in group["params"]]}
            for group, saved in zip(self.optim.param_groups, groups, strict=True)
        ]
        state = {key: own[key] for group in local_groups for key in group["params"] if key in own}
        self.optim.load_state_dict({"state": state, "param_groups": local_groups})
        self._sync_param_groups(self.optim.param_groups, self.param_groups)
        self._all_states, self._update_count = [], progress.get("update_count", max(steps))

    def _check(self, param: Tensor, entry: dict[str, Any], group: dict[str, Any], progress: Any) -> int:
        """Every rank checks every entry, so all reach the same verdict. Returns its step count."""
        if any(isinstance(value, Shard) for value in entry.values()):
            raise CheckpointError(
                "This state dict is one rank's shard. Save state_dict(), and not local_state_dict()."
            )
        saved = bool(progress.get("lr_in_momentum") or group.get("lr_in_momentum"))
        if entry.get("momentum_buffer") is not None and saved != self._lr_in_momentum:
            raise CheckpointError(
                f"The saved momentum {'includes' if saved else 'does not include'} the learning rate, unlike "
                f"this optimizer's. Load it under `lars` with `lr_in_momentum: {str(saved).lower()}`."
            )
        try:
            return int(self.optim._import(group, param, entry)["step"])
        except DistoptError as error:
            raise CheckpointError(str(error)) from None
