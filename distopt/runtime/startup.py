"""Before any weight changes: find the other ranks, and make sure that all of them mean to run the same."""

import atexit
import os
import platform
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distopt import kernels
from distopt.errors import DistoptError, StrategyError
from distopt.meta.stage import Job
from distopt.plan.layout import ITEM_BYTES
from distopt.runtime.header import require_equal
from distopt.runtime.hyper import comparable
from distopt.runtime.inventory import Inventory, own_kernel
from distopt.runtime.memory import Form
from distopt.runtime.replica import Buffers, fingerprint
from distopt.runtime.site import digest
from distopt.strategy import Place, format_ranks
from distopt.transport import Control, segments
from distopt.transport.rendezvous import start_default_group
from distopt.transport.shared import segment_bytes

Result = TypeVar("Result")


@dataclass(frozen=True)
class Team:
    """The members of the user's process group, by global rank."""

    ranks: list[int]
    index: int
    world_size: int
    backend: str


def find_team(group: dist.ProcessGroup | None, device: torch.device) -> Team:
    """Starts the default process group if a launcher has described one and the script has not."""
    launched = dist.is_available() and all(
        name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")
    )
    if launched and not dist.is_initialized():
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        start_default_group(dist.Backend.default_device_backend_map.get(device.type, "gloo"))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise StrategyError(
                "WORLD_SIZE is set, but not RANK and MASTER_ADDR, so the other ranks cannot be found. "
                "Start the script with torchrun, or call init_process_group() before wrap()."
            )
        return Team([0], 0, 1, "gloo" if device.type == "cpu" else "none")
    if dist.get_rank(group) < 0:
        raise StrategyError(
            f"Rank {dist.get_rank()} is not a member of the `process_group`. Call wrap() only on its members."
        )
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    backend = backends.get(device.type) or dist.Backend.default_device_backend_map.get(device.type, "gloo")
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)  # type: ignore[arg-type]
    return Team(ranks, dist.get_rank(group), dist.get_world_size(), backend)


@dataclass(frozen=True)
class Machine:
    """What one rank tells the others about where it runs."""

    host: str
    local_rank: str | None
    node: str | None
    arithmetic: tuple[Any, ...]
    """What the rounding of an update may depend on."""
    kernels: dict[str, list[str]]
    neighbourhood: str | None
    """With the host, tells with whom it can share memory. None on an accelerator."""

    @classmethod
    def here(cls, device: torch.device) -> "Machine":
        processor: Any
        if device.type == "cpu":
            processor = (platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
        else:
            processor = getattr(torch.get_device_module(device), "get_device_name", str)(device)
        usable = {dtype: kernels.available(device, getattr(torch, dtype)) for dtype in ITEM_BYTES}
        local_rank, node = os.environ.get("LOCAL_RANK"), os.environ.get("GROUP_RANK")
        arithmetic = (str(torch.__version__), processor)
        neighbourhood = segments.neighbourhood() if device.type == "cpu" else None
        return cls(socket.gethostname(), local_rank, node, arithmetic, usable, neighbourhood)

    def is_beside(self, other: "Machine") -> bool:
        return (self.host, self.neighbourhood) == (other.host, other.neighbourhood)


def try_shared_memory(control: Control, machines: Sequence[Machine]) -> str | None:
    """Collective. What keeps ranks of one host from sharing memory, if anything does."""
    if len(machines) == 1 or any(machine.neighbourhood is None for machine in machines):
        return None
    here = machines[control.group.rank]
    neighbours = [peer for peer in control.group.peers() if machines[peer].is_beside(here)]
    return segments.share(control, segment_bytes(max(2, len(neighbours) + 1)), neighbours[:1])[1]


def places(team: Team, machines: Sequence[Machine]) -> list[Place]:
    """From torchrun's variables, or else from the host names."""
    hosts: dict[str, list[int]] = {}
    nodes: dict[str, int] = {}
    result = []
    for rank, machine in zip(team.ranks, machines, strict=True):
        neighbours = hosts.setdefault(machine.host, [])
        node = nodes.setdefault(machine.host, len(nodes))
        result.append(Place(rank, int(machine.local_rank or len(neighbours)), int(machine.node or node)))
        neighbours.append(rank)
    return result


def together(control: Control, work: Callable[[], Result]) -> Result:
    """Do local work on every rank. If it raises on one, raise on all."""
    try:
        result, problem = work(), None
    except Exception as error:
        problem = error
    message = problem and (str(problem) if isinstance(problem, DistoptError) else repr(problem))
    messages = control.exchange(message, "the other ranks to check their set-up")
    if isinstance(problem, DistoptError) and not isinstance(problem, StrategyError):
        raise StrategyError(str(problem)) from None
    if problem is not None:
        raise problem
    for message in filter(None, messages):
        ranks = [rank for rank, other in zip(control.group.ranks, messages, strict=True) if other == message]
        raise StrategyError(f"On {format_ranks(ranks)}: {message}")
    return result


def require_same(control: Control, description: Mapping[str, Any], remedy: str) -> None:
    digests = control.post_rows(np.array([digest(description)], np.uint64), "the other ranks' set-up")()
    require_equal(control, digests, description, remedy)


def describe_strategy(job: Job) -> dict[str, Any]:
    """Each key's value, or its values and who has them, with the line that sets it left out."""
    members: dict[int, list[int]] = {}
    for index, settings in enumerate(job.settings):
        members.setdefault(id(settings), []).append(index)
    description = {}
    for indices in members.values():
        whose = "" if len(members) == 1 else f" for {job.ranks(indices)}"
        values = job.settings[indices[0]].model_dump()
        for key, value in (values.pop("custom") | values).items():
            description[f"the strategy's `{key}`{whose}"] = "off" if value is None else value
    return description


def describe_work(inventory: Inventory) -> dict[str, Any]:
    description: dict[str, Any] = {
        "the use of DDP": inventory.ddp is not None,
        "the optimizer": [type(optimizer).__name__ for optimizer in inventory.optimizers],
        "the optimizer's kernel": list(map(own_kernel, inventory.optimizers)),
        "the device": inventory.params[0].device.type,
    }
    specs = {id(param): spec for param, spec in zip(inventory.params, inventory.specs, strict=True)}
    for name, param in inventory.shared_parameters().items():
        description[f"the shape and dtype of {name}"] = (tuple(param.shape), param.dtype)
        spec = specs.get(id(param))
        if spec is not None:
            description[f"the strides of {name}"] = Form(param).strides
            description[f"whether {name} is frozen or sparse"] = (spec.frozen, spec.sparse)
            description[f"whether only an embedding reads {name}"] = spec.table
            description[f"the parameter group of {name}"] = spec.group if spec.group >= 0 else "none"
        if spec is not None and spec.optimizer is not None:
            state = inventory.optimizers[spec.optimizer].state.get(param, {})
            description[f"the optimizer's state for {name}"] = {
                key: fingerprint(value).hex() if isinstance(value, Tensor) else type(value).__name__
                for key, value in state.items()
            }
    buffers = Buffers(inventory.module, inventory.ignored).describe()
    return description | buffers | comparable(inventory.groups, lambda name, tensor: tensor.tolist())
