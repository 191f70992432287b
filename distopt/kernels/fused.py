"""ATen's fused optimizers: one pass over memory. What they cannot do goes to the multi-tensor operators."""

from distopt.kernels.base import settle, updating_masters
from distopt.kernels.foreach import ForeachKernel
from distopt.kernels.fused_operators import is_fusable, launch, own_gradients
from distopt.kernels.interface import Batch, Options, Scaling


class FusedKernel(ForeachKernel):
    name = "fused"

    def _update(self, options: Options, batch: Batch, scaling: Scaling) -> None:
        options, settled = settle(options, scaling)
        if settled is None:
            return
        if not is_fusable(options, batch):
            super()._update(options, batch, settled)
            return
        with updating_masters(batch, settled.found_inf) as weights:
            launch(options, batch, weights, own_gradients(batch, settled, batch.scratch_grads), settled)
