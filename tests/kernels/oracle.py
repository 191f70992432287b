"""The update rules in float64 numpy, written apart from the kernels, and batches to try them on."""

import numpy as np
import torch

from distopt.kernels.interface import AdagradOptions, AdamOptions, Batch, SGDOptions, Trust, state_names
from tests import torchscript

CPU = torch.device("cpu")
KERNELS = ["native", "fused", "foreach", "reference", *["script"] * torchscript.PRESENT]
FORMATS = [(torch.float32, False), (torch.float64, False)]
FORMATS += [(dtype, masters) for dtype in (torch.bfloat16, torch.float16) for masters in (False, True)]
"""The dtype of the parameters, and whether they have masters."""
RULES = {
    "adam": AdamOptions(0.1, 0.9, 0.99, 1e-8, 0.1),
    "amsgrad": AdamOptions(0.1, 0.9, 0.99, 1e-8, 0.1, decoupled=True, amsgrad=True, maximize=True),
    "adagrad": AdagradOptions(0.1, 0.01, 1e-10, 0.1),
    "sgd": SGDOptions(0.1, 0.0, 0.0, 0.1),
    "nesterov": SGDOptions(0.1, 0.9, 0.0, 0.1, nesterov=True),
}
TRUSTS = {"plain": None, "layerwise": Trust(0.5, 0.1)}


def expected(options, trust, w, g, state, t, rounded=None):
    """The new weight and state of one tensor. A layer-wise direction comes from the `rounded` state."""
    o = options
    state = dict(state)
    g = -g if o.maximize else g
    lr = o.lr
    if isinstance(o, AdagradOptions):
        lr = lr * (o.warmup_lr_multiplier if t <= o.warmup_num_iters else 1) / (1 + (t - 1) * o.lr_decay)
    decoupled = isinstance(o, AdamOptions) and o.decoupled
    if trust is None and not decoupled:
        g = g + o.weight_decay * w

    if isinstance(o, SGDOptions):
        outer = lr
        if trust is not None:
            w_norm, g_norm, r = np.linalg.norm(w), np.linalg.norm(g), 1.0
            if trust.adapt:
                if w_norm > 0 and g_norm > 0:
                    r = trust.coeff * w_norm / (g_norm + trust.weight_decay * w_norm + trust.eps)
                if trust.trust_clip:
                    r = min(r / lr, 1) if lr else 1
            g = r * (g + trust.weight_decay * w)
            if trust.lr_in_momentum:
                g, outer = lr * g, 1
        if o.momentum:
            b = o.momentum * state["momentum_buffer"] + (1 if t == 1 else 1 - o.dampening) * g
            state["momentum_buffer"] = b
            g = g + o.momentum * b if o.nesterov else b
        return w - outer * g, state

    seen = rounded if rounded and trust else state
    if isinstance(o, AdamOptions):
        state["exp_avg"] = o.beta1 * state["exp_avg"] + (1 - o.beta1) * g
        state["exp_avg_sq"] = v = o.beta2 * state["exp_avg_sq"] + (1 - o.beta2) * g**2
        if o.amsgrad:
            state["max_exp_avg_sq"] = np.maximum(state["max_exp_avg_sq"], v)
        m, v = seen["exp_avg"], seen["max_exp_avg_sq" if o.amsgrad else "exp_avg_sq"]
        if o.bias_correction:
            m, v = m / (1 - o.beta1**t), v / (1 - o.beta2**t)
        d = m / (np.sqrt(v) + o.eps)
    else:
        state["sum"] = state["sum"] + g**2
        d = g / (np.sqrt(seen["sum"]) + o.eps)
    if trust is None:
        return w - lr * d - (lr * o.weight_decay * w if decoupled else 0), state
    u = d + trust.weight_decay * w
    w_norm, u_norm, r = np.linalg.norm(w), np.linalg.norm(u), 1.0
    if trust.adapt and w_norm > 0 and u_norm > 0:
        r = trust.coeff * w_norm / (u_norm + trust.eps)
    return w - lr * (min(r, 1) if trust.trust_clip else r) * u, state


def make_batch(options, shapes, dtype=torch.float32, *, masters=False, steps=None, seed=0, device="cpu"):
    """Random tensors in the middle of a run, or at its start where the step is 1."""
    generator = torch.Generator().manual_seed(seed)
    steps = steps or [3] * len(shapes)
    inner = torch.float32 if masters else dtype

    def column(dtype, positive=False, starts_at_zero=False):
        values = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]
        values = [value.abs() + 0.5 if positive else value for value in values]
        values = [v * 0 if starts_at_zero and t == 1 else v for v, t in zip(values, steps, strict=True)]
        return [value.to(device, dtype) for value in values]

    weights = column(inner)
    return Batch(
        params=[weight.to(dtype) for weight in weights],
        grads=column(inner),
        state={name: column(inner, "sq" in name or name == "sum", True) for name in state_names(options)},
        steps=[torch.tensor(float(t), device=device) for t in steps],
        masters=weights if masters else None,
    )


def written(batch):
    """Every tensor that an update may change."""
    return [*batch.params, *(batch.masters or []), *(t for column in batch.state.values() for t in column)]


def run(kernel, options, trust, batch, scaling):
    if trust is None:
        kernel.update(options, batch, scaling)
    else:
        kernel.adapt(options, trust, batch, scaling, kernel.measure(options, trust, batch, scaling))


def same_bits(these, those):
    return all(
        torch.equal(a.flatten().contiguous().view(torch.uint8), b.flatten().contiguous().view(torch.uint8))
        for a, b in zip(these, those, strict=True)
    )
