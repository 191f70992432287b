"""`optimizer.backward`: one pass with a weight, for every wrapped model that it reaches."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from distopt.runtime.feeds import LIVE, Feed


def weighted_backward(feed: Feed, loss: Tensor, weight: float) -> None:
    feed.intake.require_open()
    if not loss.requires_grad and not weight:
        return
    with contextlib.ExitStack() as stack:
        factor = stack.enter_context(feed.intake.weighted(weight))
        if not weight:
            # The pass still runs its course, with the model's own collectives, but reaches no `.grad`.
            _rescale(stack, feed, lambda: 0.0)

        def join(other: Feed) -> float:
            other.intake.settle()
            other.intake.require_open()
            own = stack.enter_context(other.intake.weighted(weight))
            return own / factor if weight else 0.0

        # Another model has a loss scale and a running mean of its own. It joins if the pass gets to it.
        for other in [other for other in LIVE if other is not feed]:
            other.intake.join = ratio = cache(partial(join, other))
            stack.callback(setattr, other.intake, "join", None)
            _rescale(stack, other, ratio)
        (loss if factor == 1 else loss * factor).backward()


def _rescale(stack: contextlib.ExitStack, feed: Feed, ratio: Callable[[], float]) -> None:
    def hook(grads: Sequence[Tensor | None]) -> tuple[Tensor | None] | None:
        if ratio() == 1 or grads[0] is None:
            return None
        if not ratio() and grads[0].is_sparse:
            return (torch.zeros_like(grads[0]),)  # It has no rows. DDP insists on one for a sparse table.
        return (grads[0] * ratio() if ratio() else None,)

    for param, node in zip(feed.params, feed.nodes, strict=True):
        if param.requires_grad:
            stack.callback(node.register_prehook(hook).remove)
