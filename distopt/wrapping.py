"""`wrap`: checks everything on all ranks, and only then touches the model and the optimizer."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from distopt._compat.distributed import bypasses_comm_hook
from distopt._compat.names import IN_USE, require_names
from distopt.errors import StrategyError
from distopt.functional.wrapping import Functional, as_optimizer
from distopt.meta import Chain, Job
from distopt.optimizer import DistributedOptimizer, is_retired
from distopt.optimizer_block import build_optimizers
from distopt.runtime import (
    CommHook,
    Engine,
    Inventory,
    Planner,
    RankContext,
    Source,
    agree_on_strategy,
    cluster,
    has_foreign_hook,
    layout,
    make_planner,
    require_same_work,
    together,
    unwrap,
)
from distopt.strategy import Place, Strategy, resolve
from distopt.transport import Control, Group


@torch.inference_mode(False)
def wrap(
    model: nn.Module,
    optimizer: Optimizer | Functional | Sequence[Optimizer | Functional] | None = None,
    strategy: Source = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    comm_hook: CommHook | None = None,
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

    Raises:
        StrategyError: On every rank, before anything has changed, if any rank cannot do what is asked.
    """
    require_names(IN_USE)
    if not isinstance(model, nn.Module):
        staged = type(model).__module__.startswith("torch.distributed.pipelining")
        raise StrategyError(
            f"The first argument of wrap() is the model, not a {type(model).__name__}."
            + (f" distopt serves no pipelines. {layout.TOO_LARGE}." if staged else "")
        )
    module, ddp = unwrap(model)
    params = sorted(module.parameters(), key=lambda param: not param.requires_grad)
    device = params[0].device if params and not params[0].is_meta else torch.device("cpu")
    team = cluster.find_team(process_group or (ddp.process_group if ddp else None), device)
    given, timeout_s = team.ranks if process_group else None, _timeout(strategy, team)
    team = layout.whole_team(team, module, timeout_s)
    control = Control(Group(team.ranks, team.index, "gloo", timeout_s, mesh=False))
    with contextlib.ExitStack() as undo:
        undo.callback(control.group.close)
        split = layout.survey(control, module, given)
        inventory, planner = _agree(model, optimizer, strategy, comm_hook, team, control, device, split)
        plan = together(control, lambda: planner.plan(inventory))
        if team.index == 0:
            for warning in planner.chain.job.warnings:
                warnings.warn(warning, stacklevel=2)
        mesh = planner.transport != "collective"
        data = Group(
            team.ranks, team.index, team.backend, control.group.timeout_s, mesh, team.options, device
        )
        undo.callback(data.close)
        context = RankContext(planner.chain, control, data, planner.transport, device)
        undo.callback(context.shelf.await_others)
        undo.callback(context.close, together=False)
        undo.callback(context.shelf.fail)
        engine = Engine(context, inventory, planner, plan, comm_hook)
        undo.pop_all()
    return DistributedOptimizer(engine)


def _timeout(source: Source, team: cluster.Team) -> float:
    """A strategy that cannot be read is reported later, once the other ranks can hear of it."""
    try:
        place = Place(team.ranks[team.index], 0, 0)
        return resolve(Strategy(source), [place], team.world_size).settings[0].timeout_s or team.timeout_s
    except Exception:
        return team.timeout_s


def _agree(
    model: nn.Module,
    optimizer: Any,
    source: Source,
    comm_hook: CommHook | None,
    team: cluster.Team,
    control: Control,
    device: torch.device,
    split: layout.Layout,
) -> tuple[Inventory, Planner]:
    hooked = comm_hook is not None
    resolution, machines = agree_on_strategy(control, source, team, device, hooked)
    may_share = resolution.settings[0].transport in ("auto", "shared_memory")
    no_sharing = cluster.try_shared_memory(control, machines) if may_share else None

    def inspect() -> tuple[Inventory, Planner]:
        _check_ddp(*unwrap(model), comm_hook, team)
        planner = make_planner(
            resolution, machines, team.index, team.backend, device, hooked, no_sharing, split
        )
        inventory = take_inventory(model, optimizer, planner.chain, split=split)
        return inventory, planner.after_probes(inventory)

    inventory, planner = together(control, inspect)
    require_same_work(
        control,
        inventory,
        f"Build the same model and optimizer on every rank, and not a pipeline's stage. {layout.TOO_LARGE}.",
    )
    return inventory, planner.with_all_findings(control).after_trials(control, inventory)


def take_inventory(
    model: nn.Module, optimizer: Any, chain: Chain, dry: bool = False, split: layout.Layout | None = None
) -> Inventory:
    """From the first two arguments of `wrap`. If `dry`, the parameters need no values."""
    return Inventory(model, _optimizers(optimizer, unwrap(model)[0], chain.job), chain, dry, split)


def _optimizers(given: Any, module: nn.Module, job: Job) -> list[Optimizer]:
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
