"""Reducing and gathering over torch.distributed."""

import torch
import torch.distributed as dist

from distopt.transport.base import Pending, Spans, Transport
from distopt.transport.collective import Collective
from distopt.transport.control import Control
from distopt.transport.group import Group
from distopt.transport.p2p import PointToPoint

__all__ = ["Control", "Group", "Pending", "Spans", "Transport", "availability", "choose", "connect"]


def availability() -> dict[str, str | None]:
    """For each transport, why it cannot run on this machine, or None if it can."""
    if not dist.is_available() or not dist.is_gloo_available():
        return dict.fromkeys(("collective", "p2p"), "this torch is built without Gloo")
    return {"collective": None, "p2p": None}


def choose(name: str, backend: str, device: torch.device) -> str:
    """The transport for a strategy's `transport` key, as the plan names it. Raises `ValueError`."""
    on_gloo = backend == "gloo" and device.type == "cpu"
    if name == "p2p" and not on_gloo:
        raise ValueError(
            f"p2p sends CPU tensors over Gloo, and this model is on {device.type} with {backend}. "
            "Use `auto` or `collective`."
        )
    return "p2p" if on_gloo and name != "collective" else f"collective ({backend})"


def connect(choice: str, group: Group) -> Transport:
    # One rank has nothing to send, and point to point needs no process group for that.
    return PointToPoint(group) if choice == "p2p" or group.size == 1 else Collective(group)
