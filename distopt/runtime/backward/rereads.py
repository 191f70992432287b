"""Under `overlap: {into: backward}`: raises if backward reads a weight again after handing it to its update.

The check costs time, and is made in the first updates only. Later, autograd still notices a saved alias.
"""

import gc
from operator import sub

from torch import Tensor

from distopt._compat.autograd import native_holders
from distopt._compat.dispatch import listeners, trapped, traps_work
from distopt.errors import DistoptError
from distopt.plan import INSTEAD
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import RankContext

CHECKED_UPDATES = 2


def _detached(bucket: FlatParams) -> list[int]:
    """For each weight, a count that grows with each tensor over its memory that is no view of it."""
    return list(map(sub, bucket.storage_counts(), map(native_holders, bucket.params)))


class Rereads:
    """For one backward, on autograd's thread.

    A trap sees the operators of a recomputation. An alias that forward has made has no trap, but if backward
    needs it, it is freed before the pass ends.
    """

    def __init__(self, context: RankContext, checks: bool) -> None:
        self._context, self._checks = context, checks
        self._watched: list[tuple[OptimizedBucket, Bits, list[int]]] = []
        self._names: dict[int, str] = {}
        """Of the trapped weights, by their addresses."""
        self._collected = False

    def hand_over(self, bucket: OptimizedBucket, slots: Bits, at_once: bool) -> None:
        """These weights are about to change: `at_once`, or else when backward has ended."""
        flat = bucket.flat_params
        if not (self._checks and at_once):
            bucket.bump_version(slots)
            return
        if not self._collected and flat.aliased():
            self._collected = True
            gc.collect()  # Or an alias that is only garbage might be freed in mid-pass.
        if traps_work(self._context.device) and not flat.absent():
            if self._notice not in listeners:
                listeners.append(self._notice)
            for slot in bits.members(slots):
                if flat.params[slot].numel():
                    flat.params[slot].data = trapped(flat.view(slot))
                    self._names[flat.addresses[slot]] = flat.names[slot]
        self._watched.append((bucket, slots, _detached(flat)))

    def _notice(self, operator: str, tensors: list[Tensor]) -> None:
        reads = not (operator.endswith("_like") or operator.startswith("new_"))
        if reads and not self._context.worker.is_this_thread():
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
        while self._watched:
            bucket, slots, _ = self._watched.pop()
            flat = bucket.flat_params
            for slot in bits.members(slots):
                if self._names.pop(flat.addresses[slot], None) if flat.params[slot].numel() else None:
                    flat.params[slot].data = flat.homes[slot]
            bucket.bump_version(slots)
