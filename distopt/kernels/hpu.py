"""Adam through the fused operator of Intel Gaudi. Written from its source, and never run on a Gaudi."""

import math
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from distopt._compat import ops
from distopt.kernels.base import updating_masters
from distopt.kernels.checks import is_flat
from distopt.kernels.foreach import ForeachKernel
from distopt.kernels.interface import AdamOptions, Batch, Options, Scaling


class HpuKernel(ForeachKernel):
    name = "hpu"

    def _update(self, options: Options, batch: Batch, scaling: Scaling) -> None:
        if (
            not isinstance(options, AdamOptions)
            or options.amsgrad
            or batch.grads[0].dtype not in (torch.float32, torch.bfloat16)
            or not is_flat(options, batch)
        ):
            super()._update(options, batch, scaling)
            return
        # The operator cannot skip, and takes eps, which depends on the step, as a number. So unlike the
        # other kernels, this one has to read the device.
        if scaling.found_inf is not None and scaling.found_inf.item():
            return
        options = replace(options, **{k: v.item() for k, v in vars(options).items() if isinstance(v, Tensor)})  # type: ignore[arg-type]
        rows_at: dict[float, list[int]] = defaultdict(list)
        for row, step in enumerate(torch.stack(batch.steps).tolist()):
            rows_at[step].append(row)

        with updating_masters(batch, None) as weights:
            grads = batch.grads
            if scaling.grad_scale is not None:
                grads = list(ops.foreach_div(grads, scaling.grad_scale))
            if options.maximize:
                grads = list(ops.foreach_neg(grads))
            if options.weight_decay != 0 and not options.decoupled:
                grads = list(ops.foreach_add(grads, weights, alpha=float(options.weight_decay)))
            columns = (grads, weights, batch.state["exp_avg"], batch.state["exp_avg_sq"])
            for step, rows in rows_at.items():
                _launch(options, step, [[column[row] for row in rows] for column in columns])


def _launch(options: AdamOptions, step: float, columns: list[list[Tensor]]) -> None:
    """The operator computes w = shrink w + neg_step m / (sqrt(v) + eps), with no bias correction."""
    lr, beta1, beta2, eps = map(float, (options.lr, options.beta1, options.beta2, options.eps))
    correction1 = 1 - beta1**step if options.bias_correction else 1.0
    root_correction2 = math.sqrt(1 - beta2**step) if options.bias_correction else 1.0
    shrink = 1 - lr * float(options.weight_decay) if options.decoupled else 1.0

    def on_device(value: float) -> Tensor:
        # In fp32 whatever the weights are: bf16 would round a small decay to none.
        return torch.tensor([value], dtype=torch.float32).to(columns[0][0].device, non_blocking=True)

    neg_step = on_device(-lr * root_correction2 / correction1)
    arguments = (*columns, neg_step, beta1, beta2, eps * root_correction2)
    if ops.hpu_is_lazy():
        ops.hpu_mark_step()
        torch.ops.hpu.optimizer_adamw(*arguments, shrink)
        ops.hpu_mark_step()
    else:
        torch.ops.hpu.optimizer_adamw(*arguments, on_device(shrink), shrink != 1)
