"""Reducing and gathering over torch.distributed."""

import torch
import torch.distributed as dist

from distopt.transport import segments
from distopt.transport.base import Later, Pending, SharedWeights, Squares, Sums, Transport
from distopt.transport.collective import Collective
from distopt.transport.control import Control
from distopt.transport.direct import Direct
from distopt.transport.group import Group
from distopt.transport.p2p import PointToPoint
from distopt.transport.responder import NotYet, Responder, Send
from distopt.transport.shared import SharedMemory
from distopt.transport.spans import Addends, Chunk, Prepared, Spans
from distopt.transport.steps import Steps, complete

__all__ = [
    "Addends",
    "Chunk",
    "Collective",
    "Control",
    "Direct",
    "Group",
    "Later",
    "NotYet",
    "Pending",
    "Prepared",
    "Responder",
    "Send",
    "SharedMemory",
    "SharedWeights",
    "Spans",
    "Squares",
    "Steps",
    "Sums",
    "Transport",
    "availability",
    "choose",
    "complete",
    "connect",
]


def availability() -> dict[str, str | None]:
    """For each transport, why it cannot run on this machine, or None if it can."""
    if not dist.is_available() or not dist.is_gloo_available():
        return dict.fromkeys(("collective", "p2p", "shared_memory"), "this torch is built without Gloo")
    alone = Control(Group([0], 0, "gloo", 1.0))
    return {"collective": None, "p2p": None, "shared_memory": segments.share(alone, 1, [])[1]}


def choose(name: str, backend: str, device: torch.device, obstacle: str | None) -> str:
    """The transport for a strategy's `transport` key, with `auto` decided. Raises `ValueError`.

    `obstacle` is what keeps the ranks from sharing memory, if anything does.
    """
    on_gloo = backend == "gloo" and device.type == "cpu"
    if name in ("p2p", "shared_memory") and not on_gloo:
        raise ValueError(
            f"{name} is for CPU tensors and Gloo, and this model is on {device.type} with {backend}. "
            "Use `auto` or `collective`."
        )
    if name == "shared_memory" and obstacle is not None:
        raise ValueError(f"there is no shared memory, because {obstacle}. Use `auto` or `p2p`.")
    if not on_gloo or name == "collective":
        return "collective"
    return "p2p" if name == "p2p" or obstacle is not None else "shared_memory"


def connect(choice: str, group: Group) -> Transport:
    # One rank has nothing to send, and point to point needs no process group for that.
    if choice == "p2p" or group.size == 1:
        return PointToPoint(group)
    return SharedMemory(group) if choice == "shared_memory" else Collective(group)
