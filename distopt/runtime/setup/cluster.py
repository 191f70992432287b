"""The other ranks: who they are, and on what machines they run."""

import os
import platform
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from distopt import kernels
from distopt._compat.distributed import nccl_options, timeout_of
from distopt._compat.ops import current_device_in_use, has_fast_bfloat16
from distopt.errors import StrategyError
from distopt.plan import ITEM_BYTES
from distopt.strategy import Place
from distopt.strategy.schema import LONGEST_WAIT_S
from distopt.transport import Control, segments
from distopt.transport.rendezvous import end_default_group_at_exit, start_default_group
from distopt.transport.shared import segment_bytes


@dataclass(frozen=True)
class Team:
    """The members of the user's process group, by global rank."""

    ranks: list[int]
    index: int
    world_size: int
    backend: str
    options: Any = None
    """The user's, if the back end is NCCL."""
    timeout_s: float = LONGEST_WAIT_S


def backends_of(group: dist.ProcessGroup | None) -> dict[str, str]:
    """By the type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def find_team(group: dist.ProcessGroup | None, device: torch.device) -> Team:
    """Starts the default process group if a launcher has described one and the script has not."""
    launched = dist.is_available() and all(
        name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")
    )
    starts = launched and not dist.is_initialized()
    # Streams and events set the current device again and again, which makes a context there.
    if device.type != "cpu" and (starts or not current_device_in_use(device)):
        torch.accelerator.set_device_index(device)
    if starts:
        start_default_group(dist.Backend.default_device_backend_map.get(device.type, "gloo"), device)
        end_default_group_at_exit(device)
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
    backend = backends_of(group).get(device.type) or dist.Backend.default_device_backend_map.get(
        device.type, "gloo"
    )
    group = group or dist.group.WORLD
    assert group is not None
    ranks = dist.get_process_group_ranks(group)
    options, timeout_s = nccl_options(group, device), min(timeout_of(group).total_seconds(), LONGEST_WAIT_S)
    return Team(ranks, dist.get_rank(group), dist.get_world_size(), backend, options, timeout_s)


ON_HOST = "host"


def usable_kernels(device: torch.device) -> dict[str, list[str]]:
    by_dtype = {dtype: kernels.available(device, getattr(torch, dtype)) for dtype in ITEM_BYTES}
    return by_dtype | {ON_HOST: kernels.available(torch.device("cpu"), torch.float32)}


@dataclass(frozen=True)
class Machine:
    """What one rank tells the others about where it runs."""

    host: str
    local_rank: str | None
    node: str | None
    arithmetic: tuple[Any, ...]
    """What the rounding of an update may depend on."""
    kernels: dict[str, list[str]]
    """The usable ones by dtype, and under `ON_HOST` those for an update on the host."""
    neighbourhood: str | None
    """With the host, tells with whom it can share memory. None on an accelerator."""

    @classmethod
    def here(cls, device: torch.device) -> "Machine":
        processor: Any
        if device.type == "cpu":
            features = torch.backends.cpu.get_cpu_capability(), has_fast_bfloat16()
            processor = (platform.machine(), *features, torch.get_num_threads())
        else:
            processor = getattr(torch.get_device_module(device), "get_device_name", str)(device)
        usable = usable_kernels(device)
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
