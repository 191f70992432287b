"""CUDA graphs, and their like on other devices. One has only the addresses of the weights that it reads."""

import gc
import weakref
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from distopt.errors import DistoptError

Listener = Callable[[Any], None]
before_capture: set[Listener] = set()
before_replay: set[Listener] = set()
"""Each is given the graph."""
_held: "weakref.WeakKeyDictionary[Any, list[Tensor]]" = weakref.WeakKeyDictionary()
"""It has every graph that lives."""


def _announce(cls: type, name: str, listeners: set[Listener]) -> None:
    original = getattr(cls, name)

    @wraps(original)
    def method(graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        for listener in tuple(listeners):
            listener(graph)
        return original(graph, *args, **kwargs)

    setattr(cls, name, method)


@cache
def _follow(device_type: str) -> bool:
    """Whether the device has graphs. From the first call on, they are known, and tell the listeners."""
    own = getattr(torch.get_device_module(device_type), f"{device_type.upper()}Graph", None)
    if own is None:
        return False
    classes = tuple(filter(None, [own, getattr(torch.accelerator, "Graph", None)]))
    for cls in classes:
        _announce(cls, "capture_begin", before_capture)
        _announce(cls, "replay", before_replay)
    if frozen := gc.get_freeze_count():  # Or the search would pass those objects over.
        gc.unfreeze()
    _held.update((one, []) for one in gc.get_objects() if issubclass(type(one), classes))
    if frozen:
        gc.freeze()
    before_capture.add(_begin)
    return True


def _begin(graph: Any) -> None:
    hold(graph, ())
    # distopt keeps each parameter's node, with the stream of `wrap`. A captured backward may not use that.
    if override := getattr(torch.autograd.graph, "set_override_stale_capture_stream", None):
        override(True)


def alive(device: torch.device) -> list[Any]:
    """Nothing tells what one of them reads, so it may be any weight."""
    return list(_held) if _follow(device.type) else []


def hold(graph: Any, aliases: Iterable[Tensor]) -> None:
    """For as long as the graph lives. A parameter stays in memory of which somebody holds an alias."""
    _held.setdefault(graph, []).extend(aliases)


def require_no_capture(device: torch.device) -> None:
    if _follow(device.type) and torch.get_device_module(device).is_current_stream_capturing():
        raise DistoptError(
            "A CUDA graph is being captured, and its replays would leave out what distopt does on the host "
            "in backward() and step(). Call those outside the capture. To graph the model's forward and "
            'backward, use torch.cuda.make_graphed_callables, or torch.compile with mode="reduce-overhead".'
        )
