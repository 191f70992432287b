"""Lets all the backward passes of a pipeline's schedule count as one, with one reduction at its end."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from distopt._compat.pipelining import Schedule
from distopt.runtime.backward.backward_pass import BackwardPass


def _scaled(scale: float, loss: Tensor) -> Tensor:
    """The same value, with a larger gradient."""
    if scale == 1 or not loss.requires_grad:
        return loss
    loss = loss.clone()
    loss.register_hook(lambda grad: grad * scale)
    return loss


def follow(schedule: Schedule, backward: BackwardPass) -> Callable[[], object]:
    """Returns what ends that."""
    weak, step = weakref.ref(backward), partial(type(schedule.own).step, schedule.own)

    def stepping(*args: Any, **kwargs: Any) -> Any:
        if (own := weak()) is None or not schedule.trains:
            return step(*args, **kwargs)
        with own.as_one_pass() as scale, schedule.each_loss(partial(_scaled, scale)):
            own.gradients.scale_held(schedule.divisor)  # Or those of earlier steps would be divided again.
            return step(*args, **kwargs)

    vars(schedule.own)["step"] = stepping
    return lambda: vars(schedule.own).get("step") is stepping and vars(schedule.own).pop("step")
