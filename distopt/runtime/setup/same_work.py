"""Before any weight changes: make sure that all ranks mean to run the same."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from distopt.meta import Job
from distopt.runtime.buckets.buffers import Buffers, describe
from distopt.runtime.core.agreement import require_same, together
from distopt.runtime.core.hyperparams import comparable
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.core.tensors import fingerprint
from distopt.runtime.setup.cluster import Machine, Team, places
from distopt.runtime.setup.inventory import Inventory, own_kernel, own_state_format
from distopt.strategy import Resolution, Strategy, resolve
from distopt.transport import Control

Source = str | os.PathLike[str] | Mapping[str, Any] | Strategy | None


def agree_on_strategy(
    control: Control, source: Source, team: Team, device: torch.device, comm_hook: bool = False
) -> tuple[Resolution, list[Machine]]:
    """Collective. The settings and the machine of every rank."""
    strategy, machine = together(control, lambda: (Strategy(source), Machine.here(device)))
    machines = control.exchange(machine, "the other ranks' machines")
    resolution = together(control, lambda: resolve(strategy, places(team, machines), team.world_size))
    description = _describe_strategy(Job(resolution)) | {"the use of a comm hook": comm_hook}
    require_same(control, description, "Give every rank the same strategy; it can vary under `ranks`.")
    return resolution, machines


def _describe_strategy(job: Job) -> dict[str, Any]:
    """Each key's value, or its values and who has them, with the line that sets it left out."""
    members: dict[int, list[int]] = {}
    for index, settings in enumerate(job.settings):
        members.setdefault(id(settings), []).append(index)
    description = {}
    for indices in members.values():
        whose = "" if len(members) == 1 else f" for {job.ranks(indices)}"
        values = job.settings[indices[0]].model_dump()
        values |= values.pop("custom")
        for key, value in values.items():
            description[f"the strategy's `{key}`{whose}"] = "off" if value is None else value
    return description


def require_same_work(control: Control, inventory: Inventory, remedy: str) -> None:
    """Collective. Compares the models and the optimizers."""
    description: dict[str, Any] = {
        "the use of DDP": inventory.ddp is not None,
        "the optimizer": [type(optimizer).__name__ for optimizer in inventory.optimizers],
        "the optimizer's kernel": list(map(own_kernel, inventory.optimizers)),
        "the optimizer's `state`": list(map(own_state_format, inventory.optimizers)),
        "the device": inventory.dry or inventory.params[0].device.type,
    }
    specs = {id(param): spec for param, spec in zip(inventory.params, inventory.specs, strict=True)}
    for name, param in inventory.shared_parameters().items():
        description[f"the shape and dtype of {name}"] = (tuple(param.shape), param.dtype)
        spec = specs.get(id(param))
        if spec is not None:
            description[f"the strides of {name}"] = spec.dtensor or ParamAdapter(param, shared=True).strides
            description[f"whether {name} is frozen or sparse"] = (spec.frozen, spec.sparse)
            description[f"whether only an embedding reads {name}"] = spec.table
            description[f"the place of {name} among its RNN's flat weights"] = spec.place
            description[f"the parameter group of {name}"] = spec.group if spec.group >= 0 else "none"
        if spec is not None and spec.optimizer is not None:
            state = inventory.optimizers[spec.optimizer].state.get(param, {})
            description[f"the optimizer's state for {name}"] = {
                key: fingerprint(value).hex()
                if isinstance(value, Tensor) and not spec.spread
                else type(value).__name__
                for key, value in state.items()
            }
    description |= describe(Buffers(inventory.module, inventory.sharing.syncs_buffer).named())
    description |= comparable(inventory.groups, lambda name, tensor: tensor.tolist())
    require_same(control, description, remedy)
