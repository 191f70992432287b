"""Which ranks have the same stages of a pipeline, and whether the stages make up one model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distopt._compat.pipelining import Schedule
from distopt.errors import StrategyError
from distopt.runtime.core.agreement import together
from distopt.runtime.core.pipe import Pipe
from distopt.runtime.core.sharing import plain_name
from distopt.runtime.setup.cluster import Team
from distopt.runtime.setup.inventory import unwrap
from distopt.transport import Control, Group, connect

_Entry = tuple[str, tuple[int, ...]]


def _look(given: Any, modules: Sequence[nn.Module]) -> tuple[Schedule, list[_Entry]]:
    if not any(base.__module__.endswith("pipelining.schedules") for base in type(given).__mro__):
        raise StrategyError(
            f"`pipeline` is a {type(given).__name__}. Pass the schedule, such as a Schedule1F1B."
        )
    schedule = Schedule(given)
    if any(unwrap(module)[1] for module in (*modules, *(stage.submod for stage in schedule.stages))):
        raise StrategyError(
            "A stage is a DistributedDataParallel. Pass the plain module: distopt does that job."
        )
    if {unwrap(stage.submod)[0] for stage in schedule.stages} != {unwrap(module)[0] for module in modules}:
        raise StrategyError(
            "These are not the modules of the schedule's stages on this rank. Pass the `submod` of each."
        )
    for module in modules:
        if (
            getattr(getattr(module, "config", None), "tie_word_embeddings", False)
            and schedule.stages[0].num_stages > 1
        ):
            raise StrategyError(
                "The model ties its head to its embedding, and distopt cannot tie weights between stages. "
                "Build it with tie_word_embeddings=False."
            )
    entries = (pair for module in modules for pair in module.state_dict().items())
    return schedule, [(plain_name(name), tuple(getattr(one, "shape", ()))) for name, one in entries]


def _require_distinct(names: dict[tuple[int, ...], list[_Entry]]) -> None:
    seen: set[str] = set()
    for name in (name for own in names.values() for name, _ in own):
        if name in seen:
            raise StrategyError(
                f"Two stages have {name}. If that is one weight, distopt cannot tie it between stages, so "
                "give each a weight and a name of its own. If not, keep the names of the whole model: put "
                "the layers in an nn.ModuleDict, and delete those of other stages."
            )
        seen.add(name)


def join(
    control: Control, world: Team, given: Any, modules: Sequence[nn.Module], device: torch.device
) -> tuple[Pipe, Team]:
    """Collective among all ranks. The team is those that have the same stages as this one."""
    schedule, names = together(control, lambda: _look(given, modules))
    own = tuple(sorted(stage.stage_index for stage in schedule.stages))
    everyone = control.exchange((own, names), "the other ranks' stages")
    by_stages = dict(everyone)
    _require_distinct(by_stages)
    members = [position for position, (stages, _) in enumerate(everyone) if stages == own]
    line = dist.get_process_group_ranks(schedule.stages[0].group or dist.group.WORLD)
    group = Group(
        line, line.index(dist.get_rank()), world.backend, control.group.timeout_s, True, world.options, device
    )
    across = connect("p2p" if device.type == "cpu" else "collective", group)
    across.prime(device)
    elsewhere = dict(entry for stages, theirs in by_stages.items() if stages != own for entry in theirs)
    team = replace(world, ranks=[world.ranks[member] for member in members], index=members.index(world.index))
    return Pipe(schedule, control, members, across, elsewhere), team
