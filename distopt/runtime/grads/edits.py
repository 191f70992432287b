"""Tells what the user has done to the kept gradients since distopt last had them."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from operator import attrgetter

from torch import Tensor

from distopt._compat.autograd import version
from distopt._compat.dtensor import is_dtensor, local_tensor
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits


class GradEdit(IntEnum):
    """What was done to the kept gradients, from least to most."""

    NONE = 0
    EDITED = 1
    ZEROED = 2
    GONE = 3


def gradients_of(params: Iterable[Tensor]) -> list[Tensor | None]:
    return list(map(attrgetter("grad"), params))


def address(grad: Tensor) -> int:
    return id(grad) if grad.is_sparse else local_tensor(grad).data_ptr()


def _marks(grads: list[Tensor | None], split: bool) -> list[tuple[int, int] | None]:
    """What tells whether each gradient is still the same."""
    if split:
        return [g if g is None else (address(g), version(g) + version(local_tensor(g))) for g in grads]
    try:  # With thousands of parameters, a loop in Python would be felt.
        return list(zip(map(Tensor.data_ptr, grads), map(version, grads), strict=True))  # type: ignore[arg-type]
    except (TypeError, RuntimeError):  # Some are missing, or sparse.
        return [None if grad is None else (address(grad), version(grad)) for grad in grads]


class EditWatch:
    """Compares the `.grad` of some parameters with what they were at the last `record`."""

    def __init__(self, params: Sequence[Tensor], watched: Bits) -> None:
        self.indices, self._params = list(bits.members(watched)), list(bits.pick(params, watched))
        self._split = any(map(is_dtensor, self._params))
        self._seen: list[tuple[int, int] | None] = []

    def record(self) -> None:
        self._seen = _marks(gradients_of(self._params), self._split)

    def forget(self) -> None:
        self._seen = []

    def look(self, may_wait: bool, first: int = -1) -> GradEdit:
        """Backward has just added to `first`. Telling zeros from other edits reads the device, if it may."""
        if not any(self._seen):
            return GradEdit.NONE
        grads = gradients_of(self._params)
        if (marks := _marks(grads, self._split)) == self._seen:
            return GradEdit.NONE
        gone, same, changed = 0, 0, []
        for index, grad, mark, seen in zip(self.indices, grads, marks, self._seen, strict=True):
            if seen is None or index == first:
                continue
            if grad is None:
                gone += 1
            elif mark == seen:
                same += 1
            else:
                changed.append(local_tensor(grad))
        if not gone and not changed:
            return GradEdit.NONE
        if not same and not changed:
            return GradEdit.GONE
        if same or not (may_wait or changed[0].is_cpu):
            return GradEdit.EDITED
        return (
            GradEdit.EDITED
            if any(grad.any() for grad in sorted(changed, key=Tensor.numel))
            else GradEdit.ZEROED
        )
