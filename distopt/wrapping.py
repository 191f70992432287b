"""`wrap`: checks everything on all ranks, and only then touches the model and the optimizer."""

import contextlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from distopt._compat.distributed import bypasses_comm_hook
from distopt._compat.names import IN_USE, require_names
from distopt.errors import Caller, StrategyError
from distopt.functional.known import rule_for
from distopt.functional.wrapping import Functional, as_optimizer
from distopt.meta import Chain, Job
from distopt.meta.sharded import shards_weights
from distopt.optimizer import DistributedOptimizer, is_retired
from distopt.optimizer_block import build_optimizers
from distopt.plan import Plan
from distopt.runtime import (
    CommHook,
    Engine,
    Inventory,
    Pipe,
    Planner,
    RankContext,
    Sharing,
    Source,
    Stages,
    agree_on_strategy,
    blocks,
    cluster,
    has_foreign_hook,
    layout,
    make_planner,
    plain_name,
    require_same,
    require_same_work,
    stages,
    together,
    unwrap,
    weight_sharding,
)
from distopt.strategy import Place, Strategy, resolve
from distopt.strategy.schema import Settings
from distopt.transport import Control, Group

Result = TypeVar("Result")


@torch.inference_mode(False)
def wrap(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Functional | Sequence[Optimizer | Functional] | None = None,
    strategy: Source = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    comm_hook: CommHook | None = None,
    pipeline: Any = None,
) -> DistributedOptimizer:
    """Make `optimizer` distributed. Call this on every rank, and from then on use what it returns.

    Args:
        model: A plain module, for which distopt does DDP's job, or a `DistributedDataParallel`. Move,
            cast and split it first, as with `fully_shard`. It keeps its class and its state-dict keys.
        optimizer: Any `torch.optim.Optimizer` or `_Functional*` instance, or a list of them over disjoint
            parameters. Options and state carry over, and a scheduler built on it keeps working. None: the
            strategy's `optimizer` block.
        strategy: A preset's name, a path, a dict, a `Strategy`, or None for plain data parallel.
        process_group: The data-parallel group. The default is DDP's group, or else the world.
        comm_hook: With DDP, `(state, hook)` for a reduction of your own, to run in front of the update.
        pipeline: A schedule of `torch.distributed.pipelining`. `model` is then this rank's stage, or a list
            of its stages.

    Raises:
        StrategyError: On every rank, before anything has changed, if any rank cannot do what is asked.
    """
    Caller.latest = Caller.coming
    require_names(IN_USE)
    modules: list[Any] = list(model) if pipeline is not None and isinstance(model, list | tuple) else [model]
    for one in (one for one in modules if not isinstance(one, nn.Module)):
        staged = type(one).__module__.startswith("torch.distributed.pipelining")
        raise StrategyError(
            f"The first argument of wrap() is the model, not a {type(one).__name__}."
            + f" {layout.PIPELINE}, and its `submod` as the model." * staged
        )
    outermost = modules[0] if pipeline is None else Stages(modules)
    module, ddp = unwrap(outermost)
    group, settings = process_group or (ddp.process_group if ddp else None), _peek(strategy)
    params = sorted(module.parameters(), key=lambda param: not param.requires_grad)
    device = params[0].device if params and not params[0].is_meta else torch.device("cpu")
    if shards_weights(settings):
        device = weight_sharding.device_for(module, group)
    team = cluster.find_team(group, device)
    given, timeout_s = team.ranks if process_group else None, settings.timeout_s or team.timeout_s
    with contextlib.ExitStack() as undo:
        pipe = None
        if pipeline is None:
            team = layout.whole_team(team, module, timeout_s)
        else:
            world = cluster.find_team(None, device)
            everyone = _control(world, timeout_s, undo)
            agree_on_strategy(everyone, strategy, world, device)
            pipe, team = stages.join(everyone, world, pipeline, modules, device)
            undo.callback(pipe.close, together=False)
        control = _control(team, timeout_s, undo)
        setup = _Setup(outermost, optimizer, strategy, comm_hook, team, control, device, pipe)
        if shards_weights(settings) and (sharder := setup.on_all_stages(setup.foresee)):
            sharder.run(team, timeout_s)
        inventory, planner, plan = setup.on_all_stages(
            lambda: setup.plan(layout.survey(control, module, given))
        )
        if team.index == 0:
            for warning in planner.chain.job.warnings:
                warnings.warn(warning, stacklevel=2)
        mesh = planner.transport != "collective"
        data = Group(team.ranks, team.index, team.backend, timeout_s, mesh, team.options, device)
        undo.callback(data.close)
        context = RankContext(planner.chain, control, data, planner.transport, device, pipe)
        undo.callback(context.shelf.await_others)
        undo.callback(context.close, together=False)
        undo.callback(context.shelf.fail)
        engine = Engine(context, inventory, planner, plan, comm_hook)
        undo.pop_all()
    return DistributedOptimizer(engine)


@torch.inference_mode(False)
def shard_ahead(model: nn.Module, strategy: Strategy, device: torch.device, is_called: bool = True) -> None:
    """Collective. What stage 3 does to a model, for a framework that has no optimizer for it yet."""
    module, settings = unwrap(model)[0], _peek(strategy)
    if not shards_weights(settings) or layout.is_split(module):
        return
    team = cluster.find_team(None, device)
    timeout_s = settings.timeout_s or team.timeout_s
    with contextlib.ExitStack() as stack:
        control = _control(team, timeout_s, stack)
        chain = Chain(agree_on_strategy(control, strategy, team, device)[0])
        sharder, _ = together(control, lambda: sharder_for(module, chain, [], device, is_called))
        shapes = {f"the shape of {name}": (one.shape, one.dtype) for name, one in module.named_parameters()}
        require_same(control, shapes, "Build the same model on every rank.")
        sharder.run(team, timeout_s)


def _control(team: cluster.Team, timeout_s: float, undo: contextlib.ExitStack) -> Control:
    control = Control(Group(team.ranks, team.index, "gloo", timeout_s, mesh=False))
    undo.callback(control.group.close)
    return control


def _peek(source: Source) -> Settings:
    """Some rank's. A strategy that cannot be read is reported later, once the other ranks can hear of it."""
    try:
        size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        return resolve(Strategy(source), [Place(0, 0, 0)], size).settings[0]
    except Exception:
        return Settings.model_validate({})


def sharder_for(
    module: nn.Module,
    chain: Chain,
    optimizers: Sequence[Optimizer],
    device: torch.device,
    is_called: bool = True,
) -> tuple[weight_sharding.Sharder, layout.Layout]:
    """What would put a whole model under FSDP, and the layout that it would then have."""
    job, split = chain.job, chain.policy.split
    block, sharing = job.settings[0].sharded, Sharing(module, None, job.settings[0], chain.spread)
    by_rows = (one for one in optimizers if getattr(rule_for(one), "row_wise", False))
    own = sharing.own_parameters() | {id(p) for one in by_rows for g in one.param_groups for p in g["params"]}

    def stays(name: str, param: torch.Tensor) -> bool:
        return id(param) in own or chain.spread(plain_name(name), param.ndim) is not None

    names = [*(plain_name(name) for name, _ in module.named_modules()), *job.resolution.elsewhere]
    for pattern in block.blocks or ():
        if not any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in names[1:]):
            raise job.refusal(
                "sharded.blocks",
                f'"{pattern}" matches none of the modules, whose names begin {", ".join(names[1:4])}. '
                "Correct it or remove it.",
            )
    cut = blocks.cut(module, block.blocks, stays, is_called)
    weight_sharding.require_shardable(module, cut)
    sharded = {param for params in cut.units.values() for param in params}
    foreseen = layout.Foreseen(coming=split, sharded=sharded, size=len(job.settings))
    return weight_sharding.Sharder(module, cut, split, sharing, device, block.reshard), foreseen


class _Setup:
    """The checks of `wrap`. All are collective, and none changes the model."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        source: Source,
        comm_hook: CommHook | None,
        team: cluster.Team,
        control: Control,
        device: torch.device,
        pipe: Pipe | None,
    ) -> None:
        self._model, self._given, self._comm_hook, self._pipe = model, optimizer, comm_hook, pipe
        self._team, self._control, self._device = team, control, device
        self._resolution, self._machines = agree_on_strategy(
            control, source, team, device, comm_hook is not None
        )
        if pipe is not None:
            self._resolution = replace(self._resolution, elsewhere=pipe.elsewhere)
        may_share = self._resolution.settings[0].transport in ("auto", "shared_memory")
        self._no_sharing = cluster.try_shared_memory(control, self._machines) if may_share else None

    def on_all_stages(self, check: Callable[[], Result]) -> Result:
        return check() if self._pipe is None else together(self._pipe.control, check)

    @cached_property
    def _optimizers(self) -> list[Optimizer]:
        return optimizers_of(self._given, unwrap(self._model)[0], Job(self._resolution))

    def foresee(self) -> weight_sharding.Sharder | None:
        """Refuse all that would be refused once the weights are sharded, unless they are already."""
        module = unwrap(self._model)[0]
        if any(
            self._control.exchange(together(self._control, lambda: layout.is_split(module)), "the models")
        ):
            return None
        sharder, foreseen = together(
            self._control,
            lambda: sharder_for(module, Chain(self._resolution), self._optimizers, self._device),
        )
        for earlier in self.plan(foreseen, dry=True)[0].replaces:
            earlier.give_way()
        return sharder

    def plan(self, split: layout.Layout, dry: bool = False) -> tuple[Inventory, Planner, Plan]:
        team, control = self._team, self._control

        def inspect() -> tuple[Inventory, Planner]:
            _check_ddp(*unwrap(self._model), self._comm_hook, team)
            where = (self._machines, team.index, team.backend, self._device)
            planner = make_planner(
                self._resolution, *where, self._comm_hook is not None, self._no_sharing, split
            )
            if self._pipe is not None:
                planner.chain.check_pipelined()
            for optimizer in self._optimizers:
                weight_sharding.rebind(optimizer)
            inventory = Inventory(self._model, self._optimizers, planner.chain, dry, split)
            return inventory, planner.after_probes(inventory)

        inventory, planner = together(control, inspect)
        hint = f" {layout.PIPELINE}." if Caller.latest == "wrap()" else ""
        require_same_work(control, inventory, f"Build the same model and optimizer on every rank.{hint}")
        planner = planner.with_all_findings(control).after_trials(control, inventory)
        return inventory, planner, together(control, lambda: planner.plan(inventory))


def optimizers_of(given: Any, module: nn.Module, job: Job) -> list[Optimizer]:
    """From the second argument of `wrap`."""
    block = job.settings[0].optimizer
    if given is None:
        if block is None:
            raise StrategyError(
                "There is no optimizer. Pass one to wrap(), or add an `optimizer` block to the strategy."
            )
        return build_optimizers(block, module, job)
    optimizers = list(map(as_optimizer, given if isinstance(given, list | tuple) else [given]))
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise StrategyError(
            f"The second argument of wrap() is an optimizer or a list of them, not {given!r:.60}. "
            "To let the strategy build one, write wrap(model, strategy=...)."
        )
    if block is not None:
        raise job.refusal("optimizer", "wrap() was given an optimizer as well. Remove one of the two.")
    if any(isinstance(optimizer, DistributedOptimizer) or is_retired(optimizer) for optimizer in optimizers):
        raise StrategyError(
            "This optimizer is wrapped already. Use what that wrap() returned, or build a new one."
        )
    return optimizers


def _check_ddp(
    module: nn.Module, ddp: DistributedDataParallel | None, comm_hook: Any, team: cluster.Team
) -> None:
    if any(isinstance(part, DistributedDataParallel) for part in module.modules()):
        raise StrategyError(
            "A part of the model is a DistributedDataParallel. Pass that part, or drop the DDP."
        )
    if comm_hook is not None and not (
        isinstance(comm_hook, tuple) and len(comm_hook) == 2 and callable(comm_hook[1])
    ):
        raise StrategyError(
            "`comm_hook` is a pair. Write comm_hook=(state, hook), as for register_comm_hook()."
        )
    if ddp is None:
        if comm_hook is not None:
            raise StrategyError(
                "`comm_hook` needs a DistributedDataParallel. Pass one, or use `precision.reduce_dtype`."
            )
    elif has_foreign_hook(ddp):
        raise StrategyError(
            "This DDP has a comm hook already, and takes only one. Do not register yours; "
            "pass it to wrap() as comm_hook=(state, hook)."
        )
    elif (option := bypasses_comm_hook(ddp)) is not None:
        raise StrategyError(f"With {option}, DDP reduces gradients past its comm hook. Turn that off.")
    elif dist.get_process_group_ranks(ddp.process_group) != team.ranks:
        raise StrategyError("`process_group` has other ranks than DDP's own group. Leave it out.")
