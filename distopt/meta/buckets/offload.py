"""A bucket whose state and update are on the host, while its weights and its reduction are on a device.

As soon as its gradient is reduced, that goes down into pinned memory. In `step()` the rank's part of the
weights follows, so that the user's edits count. The host updates it, and it goes up again on the worker's
stream. The host waits for a copy only when it needs the data.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt._compat.tensors import norm_each
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.norms import SquaredNorms
from distopt.runtime.buckets.optimizer import Updated
from distopt.runtime.buckets.reduce_dense import DenseReducer
from distopt.runtime.buckets.reducer import ReduceScale, Unsummed, Use
from distopt.runtime.buckets.store import Weights
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.runtime.core.tensors import pinned, to_device
from distopt.transport import Squares, Steps


def _download(target: Tensor, source: Tensor) -> Any:
    """Returns the event that follows the copy."""
    target.copy_(source, non_blocking=True)
    return torch.accelerator.current_stream(source.device).record_event()


class OffloadedReducer(DenseReducer):
    """`total` is on the host. On the device the gradient only passes through the scratch buffers."""

    _arrival: Any = None
    _norms: tuple[list[int], Sequence[Tensor]]

    def await_total(self) -> None:
        if self._arrival is not None:
            self._arrival.synchronize()
            self._arrival = None

    def _own_buffer(self) -> Tensor:
        if all(buffer is self.saved for buffer in self._buffers):
            self._buffers.append(pinned(self.length, self.dtype))
        return super()._own_buffer()

    def reducing(
        self, grads: Sequence[Tensor | None], unsent: Bits, scale: ReduceScale, use: Use, lane: int
    ) -> Iterator[None]:
        earlier, weight, self.total = self.total, self.total_weight, None
        yield from super().reducing(grads, unsent, scale, Use.AT_ONCE, lane)
        assert self.total is not None
        if earlier is not None:  # To add on the host, backward would have to wait for the device.
            above = self.context.scratch.get("earlier", self.dtype, self.length)
            self.total.add_(above.copy_(earlier, non_blocking=True), alpha=weight / scale.window_weight)
        runs = super().owned_parts(self.all_slots, scale.solo)
        wide = torch.promote_types(self.dtype, torch.float32)
        self._norms = [slot for slot, _ in runs], norm_each([run for _, run in runs], wide) if runs else []
        self.measured, reduced, self.total = [], self.total, self._own_buffer()
        self._arrival = _download(self.total, reduced)

    def add_squares(self, squares: SquaredNorms, positions: np.ndarray, used: Bits, solo: bool) -> None:
        if self.total is None:
            return
        if self.measured is not None:
            slots, norms = self._norms
            squares.add_norms(to_device(positions[slots], torch.int64, self.context.device), norms)
            return
        # It has changed since the device took its norms.
        runs, wide = self.owned_parts(used, solo), torch.promote_types(self.dtype, torch.float32)
        on_host = np.square([torch.linalg.vector_norm(run, dtype=wide).item() for _, run in runs])
        squares.add_known(positions, [Squares(np.array([slot for slot, _ in runs], np.intp), on_host)])

    def release(self) -> None:
        """It holds no memory of the device."""

    # Whatever else reads or writes `total` has to wait for it.

    def result(self, weight: float) -> Tensor | None:
        if weight and weight != self.total_weight:
            self.await_total()
        return super().result(weight)

    def latest(self) -> Tensor | None:
        if (arrival := self._arrival) is not None:  # Another thread may be here too.
            arrival.synchronize()
        return super().latest()

    def editable(self, slots: Bits) -> list[Tensor]:
        self.await_total()
        return super().editable(slots)

    def owned_parts(self, used: Bits, solo: bool) -> list[tuple[int, Tensor]]:
        self.await_total()
        return super().owned_parts(used, solo)

    def _restore(self, slots: Bits) -> None:
        self.await_total()
        super()._restore(slots)


class HostWeights(Weights):
    def __init__(self, of_model: Tensor) -> None:
        super().__init__(of_model)
        self.moved = pinned(len(of_model), of_model.dtype)

    def follow_model(self) -> None:
        self.moved.copy_(self.of_model)


class OffloadedBucket(OptimizedBucket):
    dense_reducer, weights = OffloadedReducer, HostWeights
    reducer: OffloadedReducer
    _weights_arrival: Any = None

    def prepare(self, used: Bits) -> None:
        super().prepare(used)
        if used or self.context.chain.bucket_followers:
            self._weights_arrival = _download(self.store.weights, self.store.model_weights)

    def updating(self, grad: Tensor | Unsummed | None, used: Bits, args: UpdateArgs) -> Steps[list[Updated]]:
        with self.context.waiting():
            self.reducer.await_total()
            if self._weights_arrival is not None:
                self._weights_arrival.synchronize()
        updated = yield from super().updating(grad, used, args.on(self.store.device))
        if used:
            self.store.model_weights.copy_(self.store.weights, non_blocking=True)
        return updated
