"""ATen's fused optimizers: one pass over memory. What they cannot do goes to the multi-tensor operators."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from distopt._compat import ops
from distopt.kernels.base import settle, updating_masters
from distopt.kernels.checks import HALVES, is_flat
from distopt.kernels.foreach import ForeachKernel
from distopt.kernels.interface import AdagradOptions, AdamOptions, Batch, Options, Scaling, is_zero


class FusedKernel(ForeachKernel):
    name = "fused"

    def _update(self, options: Options, batch: Batch, scaling: Scaling) -> None:
        options, settled = settle(options, scaling)
        if settled is None:
            return
        if not _is_fusable(options, batch):
            super()._update(options, batch, settled)
            return
        with updating_masters(batch, settled.found_inf) as weights:
            _launch(options, batch, weights, _own_gradients(batch, settled), settled)


def _is_fusable(options: Options, batch: Batch) -> bool:
    device = batch.params[0].device
    if any(isinstance(value, Tensor) for name, value in vars(options).items() if name != "lr"):
        return False
    if isinstance(options.lr, Tensor) and (
        options.lr.device != device or batch.grads[0].dtype == torch.float64
    ):
        return False  # The operators read a tensor lr as fp32, on their own device.
    if isinstance(options, AdamOptions):
        rule = "adam"
    elif isinstance(options, AdagradOptions):
        rule = "adagrad"
        if options.warmup_num_iters > 0 and options.warmup_lr_multiplier != 1:
            return False
    else:
        rule = "sgd"
        # Dampening spares the first step, which the operator must be told on the host.
        if not (is_zero(options.dampening) or is_zero(options.momentum)):
            return False
    # On 16-bit CPU tensors, these two operators are off by more than a rounding.
    if rule != "adam" and device.type == "cpu" and batch.grads[0].dtype in HALVES:
        return False
    if any(map(Tensor.is_neg, batch.grads)):
        return False  # The operators refuse lazily negated tensors.
    return ops.has_fused(rule, device) and is_flat(options, batch)


def _own_gradients(batch: Batch, scaling: Scaling) -> list[Tensor]:
    """The operators write the unscaled gradient back, so they may need a copy."""
    if scaling.grad_scale is None or batch.scratch_grads:
        return batch.grads
    copies = list(map(torch.empty_like, batch.grads))
    ops.foreach_copy_(copies, batch.grads)
    return copies


def _launch(options: Options, batch: Batch, w: list[Tensor], g: list[Tensor], scaling: Scaling) -> None:
    state, steps = batch.state, batch.steps
    if not all(sizes := list(map(Tensor.numel, w))):  # CUDA would compare the strides of empty tensors too.
        w, g, steps = (list(compress(column, sizes)) for column in (w, g, steps))
        state = {name: list(compress(column, sizes)) for name, column in state.items()}
    if not w:
        return
    shared: dict[str, Any] = {
        "lr": options.lr.float() if isinstance(options.lr, Tensor) else options.lr,
        "weight_decay": options.weight_decay,
        "maximize": options.maximize,
        "grad_scale": scaling.grad_scale,
        "found_inf": scaling.found_inf,
    }
    if isinstance(options, AdamOptions):
        if not options.bias_correction:
            steps = [torch.full_like(steps[0], torch.inf)] * len(steps)  # Makes both corrections 1.
        largest = state["max_exp_avg_sq"] if options.amsgrad else []
        shared.update(beta1=options.beta1, beta2=options.beta2, eps=options.eps, amsgrad=options.amsgrad)
        adam = ops.fused_adamw_ if options.decoupled else ops.fused_adam_
        adam(w, g, state["exp_avg"], state["exp_avg_sq"], largest, steps, **shared)
    elif isinstance(options, AdagradOptions):
        shared.update(lr_decay=options.lr_decay, eps=options.eps)
        ops.fused_adagrad_(w, g, state["sum"], steps, **shared)
    else:
        buffers = [] if is_zero(options.momentum) else state["momentum_buffer"]
        shared.update(momentum=options.momentum, dampening=0.0, nesterov=options.nesterov and bool(buffers))
        ops.fused_sgd_(w, g, buffers, is_first_step=False, **shared)
