"""The update rules as pure functions of tensors, in the subset of Python that TorchScript compiles.

w is the weight, g the gradient, t the step count from 1. Options are 0-dim tensors, so nothing here
reads a device. Each rule returns new values and leaves its arguments alone.
"""

import torch
from torch import Tensor

State = dict[str, Tensor]


def decay(w: Tensor, weight_decay: Tensor) -> Tensor:
    """Their product, except that no decay is also none for an infinite weight, such as a mask."""
    return weight_decay * torch.where(w.isinf() & (weight_decay == 0), 0.0, w)


def adam(
    w: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    lr: Tensor,
    beta1: Tensor,
    beta2: Tensor,
    eps: Tensor,
    weight_decay: Tensor,
    decoupled: bool,
    bias_correction: bool,
) -> tuple[Tensor, State]:
    if decoupled:
        w = w * (1 - lr * weight_decay)
    else:
        g = g + decay(w, weight_decay)
    state = adam_moments(g, state, beta1, beta2)
    return w - lr * adam_direction(state, t, beta1, beta2, eps, bias_correction), state


def adam_moments(g: Tensor, state: State, beta1: Tensor, beta2: Tensor) -> State:
    m = beta1 * state["exp_avg"] + (1 - beta1) * g
    v = beta2 * state["exp_avg_sq"] + (1 - beta2) * g * g
    moments = {"exp_avg": m, "exp_avg_sq": v}
    if "max_exp_avg_sq" in state:
        moments["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], v)
    return moments


def adam_direction(
    state: State, t: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, bias_correction: bool
) -> Tensor:
    m = state["exp_avg"]
    root_v = state.get("max_exp_avg_sq", state["exp_avg_sq"]).sqrt()
    if bias_correction:
        m = m * debias(beta1, t)
        root_v = root_v * debias(beta2, t).sqrt()
    return m / (root_v + eps)


def debias(beta: Tensor, t: Tensor) -> Tensor:
    return 1 / (1 - beta**t)


def adagrad(
    w: Tensor, g: Tensor, state: State, lr: Tensor, eps: Tensor, weight_decay: Tensor
) -> tuple[Tensor, State]:
    g = g + decay(w, weight_decay)
    state = adagrad_sum(g, state)
    return w - lr * adagrad_direction(g, state, eps), state


def adagrad_sum(g: Tensor, state: State) -> State:
    return {"sum": state["sum"] + g * g}


def adagrad_direction(g: Tensor, state: State, eps: Tensor) -> Tensor:
    return g / (state["sum"].sqrt() + eps)


def adagrad_lr(
    t: Tensor, lr: Tensor, lr_decay: Tensor, warmup_lr_multiplier: Tensor, warmup_num_iters: Tensor
) -> Tensor:
    return torch.where(t <= warmup_num_iters, lr * warmup_lr_multiplier, lr) / (1 + (t - 1) * lr_decay)


def sgd(
    w: Tensor,
    g: Tensor,
    state: State,
    t: Tensor,
    lr: Tensor,
    momentum: Tensor,
    dampening: Tensor,
    weight_decay: Tensor,
    nesterov: bool,
) -> tuple[Tensor, State]:
    d, state = with_momentum(g + decay(w, weight_decay), state, t, momentum, dampening, nesterov)
    return w - lr * d, state


def with_momentum(
    d: Tensor, state: State, t: Tensor, momentum: Tensor, dampening: Tensor, nesterov: bool
) -> tuple[Tensor, State]:
    if "momentum_buffer" not in state:
        return d, state
    b = momentum * state["momentum_buffer"] + damped(t, momentum, dampening) * d
    return d + momentum * b if nesterov else b, {"momentum_buffer": b}


def damped(t: Tensor, momentum: Tensor, dampening: Tensor) -> Tensor:
    """The share of the gradient that enters the momentum buffer: all of it at first, or without momentum."""
    return 1 - dampening * ((t != 1) & (momentum != 0))


def lars(
    w: Tensor,
    u: Tensor,
    state: State,
    t: Tensor,
    r: Tensor,
    o: dict[str, Tensor],
    nesterov: bool,
    lr_in_momentum: bool,
) -> tuple[Tensor, State]:
    """u is the gradient with its decay, r the trust ratio, and `o` has SGD's options by name."""
    lr = o["lr"]
    d = lr * r * u if lr_in_momentum else r * u
    d, state = with_momentum(d, state, t, o["momentum"], o["dampening"], nesterov)
    return w - (d if lr_in_momentum else lr * d), state


def lamb(w: Tensor, u: Tensor, r: Tensor, lr: Tensor) -> Tensor:
    """u is Adam's or Adagrad's direction with the decay, and r the trust ratio."""
    return w - lr * r * u


def lars_ratio(
    w_norm: Tensor, g_norm: Tensor, lr: Tensor, coeff: Tensor, weight_decay: Tensor, eps: Tensor, clip: bool
) -> Tensor:
    r = coeff * w_norm / (g_norm + weight_decay * w_norm + eps)
    r = torch.where((w_norm == 0) | (g_norm == 0), 1.0, r)
    return torch.where(lr == 0, 1.0, (r / lr).clamp(max=1.0)) if clip else r


def lamb_ratio(w_norm: Tensor, u_norm: Tensor, coeff: Tensor, eps: Tensor, clip: bool) -> Tensor:
    r = torch.where((w_norm == 0) | (u_norm == 0), 1.0, coeff * w_norm / (u_norm + eps))
    return r.clamp(max=1.0) if clip else r
