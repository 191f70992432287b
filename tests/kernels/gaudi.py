"""An emulation of Intel Gaudi's fused AdamW operator and its step marks, on CPU tensors."""

import sys
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import torch

from distopt.kernels import builders

_LISTS = "Tensor[] g, Tensor(a!)[] w, Tensor(b!)[] m, Tensor(c!)[] v"


@contextmanager
def emulated_gaudi(lazy):
    """Yields the list of events: "mark" and "adamw"."""
    events = []

    def adamw(grads, weights, exp_avgs, exp_avg_sqs, neg_step, beta1, beta2, eps, shrink, shrinks=True):
        events.append("adamw")
        for scalar in (neg_step,) if lazy else (neg_step, shrink):
            assert scalar.shape == (1,) and scalar.dtype == torch.float32
        for g, w, m, v in zip(grads, weights, exp_avgs, exp_avg_sqs, strict=True):
            new_m = beta1 * m.double() + (1 - beta1) * g.double()
            new_v = beta2 * v.double() + (1 - beta2) * g.double() ** 2
            kept = float(shrink) * w.double() if shrinks else w.double()
            w.copy_(kept + float(neg_step) * new_m / (new_v.sqrt() + eps))
            m.copy_(new_m)
            v.copy_(new_v)

    names = ["", ".torch", ".torch.core", ".torch.core.step_closure", ".torch.utils", ".torch.utils.internal"]
    modules = {f"habana_frameworks{name}": ModuleType(name) for name in names}
    modules["habana_frameworks.torch.utils.internal"].is_lazy = lambda: lazy
    modules["habana_frameworks.torch.core.step_closure"]._mark_step_if_lazy = lambda: events.append("mark")

    library = torch.library.Library("hpu", "FRAGMENT")
    last = "float c" if lazy else "Tensor c, bool shrinks"
    library.define(f"optimizer_adamw({_LISTS}, Tensor neg_step, float b1, float b2, float eps, {last}) -> ()")
    library.impl("optimizer_adamw", adamw, "CPU")
    sys.modules.update(modules)
    try:
        with mock.patch.object(builders, "_import_error", builders._import_error.__wrapped__):
            yield events
    finally:
        for name in modules:
            del sys.modules[name]
        library._destroy()
