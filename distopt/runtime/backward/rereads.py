"""Under `overlap: {into: backward}`: raises if backward reads a weight again after handing it to its update.

The check costs time, and is made in the first updates only. Later, autograd still notices a saved alias.
"""

import re
from collections.abc import Callable
from operator import sub

from torch import Tensor

from distopt._compat import storage
from distopt._compat.autograd import in_backward, native_holders
from distopt._compat.dispatch import listeners, trapped, traps_work
from distopt.errors import DistoptError
from distopt.plan import INSTEAD
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import RankContext

CHECKED_UPDATES = 2
_LOOKS_AT_NO_VALUES = re.compile(r"new_\w+|\w+_(like|as)")


def _detached(bucket: FlatParams) -> list[int]:
    """For each weight, a count that grows with each tensor over its memory that is no view of it."""
    return list(map(sub, bucket.storage_counts(), map(native_holders, bucket.params)))


class Rereads:
    """For one backward, on autograd's thread.

    A trap sees the operators on a weight, and on each alias that Python can reach. Any other alias that
    backward needs is freed before the pass ends.
    """

    def __init__(self, context: RankContext, checks: bool) -> None:
        self._context, self._checks = context, checks
        self._watched: list[tuple[OptimizedBucket, Bits, list[int]]] = []
        self._trapped: list[tuple[Tensor, Tensor]] = []
        """Each with what it held before."""
        self._names: dict[int, str] = {}
        """Of the weights, by the addresses of what is trapped."""
        self._aliases: Callable[[Tensor], list[Tensor]] | None = None

    def hand_over(self, bucket: OptimizedBucket, slots: Bits, at_once: bool) -> None:
        """These weights are about to change: `at_once`, or else when backward has ended."""
        flat = bucket.flat_params
        if not (self._checks and at_once):
            bucket.bump_version(slots)
            return
        if self._aliases is None and flat.aliased():
            self._aliases = storage.find_aliases()
        if traps_work(self._context.device) and not flat.absent():
            if self._notice not in listeners:
                listeners.append(self._notice)
            for name, param, home in bits.pick(zip(flat.names, flat.params, flat.homes, strict=True), slots):
                aliases = self._aliases(home) if self._aliases and not flat.plan.block else []
                for tensor in filter(Tensor.numel, (param, *aliases)):
                    self._trapped.append((tensor, held := tensor.data))
                    tensor.data, self._names[held.data_ptr()] = trapped(held), name
        self._watched.append((bucket, slots, _detached(flat)))

    def _notice(self, operator: str, tensors: list[Tensor]) -> None:
        if _LOOKS_AT_NO_VALUES.fullmatch(operator) or self._context.worker.is_this_thread():
            return
        if not in_backward():  # It has ended in an exception.
            self.lift()
        for name in filter(None, (self._names.get(tensor.data_ptr()) for tensor in tensors)):
            self._refuse(name)

    def _refuse(self, name: str) -> None:
        self.lift()
        error = DistoptError(
            f"Backward read {name} again after its gradient was complete, as a recomputation or a detached "
            "use does. With `overlap: {into: backward}`, that weight may be updated by then. If it is in "
            f"several reentrant checkpoints, pass use_reentrant=False. Otherwise {INSTEAD}."
        )
        self._context.fail(error)
        raise error

    def end(self) -> None:
        """Backward has ended."""
        for bucket, slots, before in self._watched:
            rows = zip(bucket.flat_params.names, before, _detached(bucket.flat_params), strict=True)
            for name, earlier, now in bits.pick(rows, slots):
                if now < earlier:
                    self._refuse(name)
        self.lift()

    def lift(self) -> None:
        self._checks = False
        if self._notice in listeners:
            listeners.remove(self._notice)
        self._names.clear()
        while self._trapped:
            tensor, held = self._trapped.pop()
            tensor.data = held
        while self._watched:
            bucket, slots, _ = self._watched.pop()
            bucket.bump_version(slots)
