"""Tells what the user has done to the kept gradients since distopt last had them."""

from collections.abc import Sequence
from enum import IntEnum

from torch import Tensor

from distopt._compat.autograd import version


class Touch(IntEnum):
    NONE = 0
    EDITED = 1
    ZEROED = 2
    GONE = 3


def address(grad: Tensor) -> int:
    return id(grad) if grad.is_sparse else grad.data_ptr()


class KeptWatch:
    def __init__(self, params: Sequence[Tensor], indices: Sequence[int]) -> None:
        self.params, self.indices = params, indices
        self._seen: list[tuple[int, int, int]] = []

    def record(self) -> None:
        grads = ((index, self.params[index].grad) for index in self.indices)
        self._seen = [(index, address(grad), version(grad)) for index, grad in grads if grad is not None]

    def forget(self) -> None:
        self._seen = []

    def look(self, may_wait: bool, first: int = -1) -> Touch:
        """Backward has just added to `first`. Telling zeros from other edits reads the device, if it may."""
        gone, same, changed = 0, 0, []
        for index, place, count in self._seen:
            grad = self.params[index].grad
            if index == first:
                continue
            if grad is None:
                gone += 1
            elif address(grad) == place and version(grad) == count:
                same += 1
            else:
                changed.append(grad)
        if not gone and not changed:
            return Touch.NONE
        if not same and not changed:
            return Touch.GONE
        if same or not (may_wait or changed[0].is_cpu):
            return Touch.EDITED
        return Touch.EDITED if any(grad.any() for grad in sorted(changed, key=Tensor.numel)) else Touch.ZEROED
