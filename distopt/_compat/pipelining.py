"""A schedule of torch.distributed.pipelining."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from distopt._compat.names import require_members


class Schedule:
    def __init__(self, own: Any) -> None:
        several = hasattr(own, "_stages")
        require_members(own, "_has_backward _loss_fn _n_microbatches" + " _stage" * (not several))
        self.own, self.stages = own, own._stages if several else [own._stage]

    @property
    def trains(self) -> bool:
        """Its `eval()` goes through `step()` too."""
        return self.own._has_backward

    @property
    def divisor(self) -> int:
        """Its `step()` ends by dividing each `.grad` by this."""
        return self.own._n_microbatches if self.own.scale_grads else 1

    @contextlib.contextmanager
    def each_loss(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        original = self.own._loss_fn
        self.own._loss_fn = lambda *args, **kwargs: change(original(*args, **kwargs))
        try:
            yield
        finally:
            self.own._loss_fn = original
