"""What the functional optimizers do inside TorchScript: the formulas, in ATen, one tensor at a time."""

import math

import torch
from torch import Tensor

from distopt.functional.sparse import gather, touched
from distopt.kernels import formulas
from distopt.kernels.operands import load, load_gradient, scalar, store, widest

Numbers = dict[str, float | Tensor]
Flags = dict[str, bool]
Tensors = dict[str, Tensor]
States = dict[Tensor, dict[str, Tensor]]


def validate(numbers: Numbers, flags: Flags) -> None:
    for name, option in numbers.items():
        value = _read(option)
        low = -math.inf if name == "dampening" else 0.0
        high = 1.0 if name in ["beta1", "beta2"] else math.inf
        if not (low <= value and value < high):
            raise ValueError(f"Invalid {name}: {value}. Use a number in [{low}, {high}).")
    if flags["fused"] and flags["foreach"]:
        raise ValueError("`fused` and `foreach` cannot be `True` together. Drop one of them.")
    if flags.get("nesterov", False) and (_read(numbers["momentum"]) == 0 or _read(numbers["dampening"]) != 0):
        raise ValueError("Nesterov momentum requires a momentum and zero dampening. Set those, or drop it.")


def step(
    rule: str,
    params: list[Tensor],
    grads: list[Tensor | None],
    states: States,
    numbers: Numbers,
    flags: Flags,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    for i, grad in enumerate(grads):
        if grad is not None:
            _check(rule, params[i], grad, numbers, flags)
    for i, grad in enumerate(grads):
        if grad is not None:
            param = params[i]
            entry = _entry(rule, param, states, numbers, flags)
            scale = None if grad_scale is None else scalar(grad_scale, param.device).float()
            skip = None if found_inf is None else scalar(found_inf, param.device)
            if flags["differentiable"]:
                _step_one(rule, param, grad, entry, numbers, flags, scale, skip)
            else:
                with torch.no_grad():
                    _step_one(rule, param, grad, entry, numbers, flags, scale, skip)


def _read(option: float | Tensor) -> float:
    return float(option.item()) if isinstance(option, Tensor) else option


def _is_zero(option: float | Tensor) -> bool:
    if isinstance(option, Tensor):
        return option.is_cpu and _read(option) == 0
    return option == 0


def _check(rule: str, param: Tensor, grad: Tensor, numbers: Numbers, flags: Flags) -> None:
    if grad.shape != param.shape or grad.dtype != param.dtype or grad.device != param.device:
        raise ValueError("A gradient differs from its parameter in shape, dtype or device. Make them alike.")
    if not (param.is_floating_point() or param.is_complex()):
        raise ValueError("A parameter holds integers. Use floating-point parameters.")
    if grad.layout != torch.strided and flags.get("layerwise", False):
        raise ValueError("A trust ratio takes no sparse gradients. Give the embedding to Adagrad or SGD.")
    if grad.layout != torch.strided and (rule == "adam" or not _is_zero(numbers["weight_decay"])):
        raise ValueError(
            "Sparse gradients need Adagrad or SGD, without weight decay. Use those, or dense ones."
        )


def _entry(rule: str, param: Tensor, states: States, numbers: Numbers, flags: Flags) -> dict[str, Tensor]:
    if param not in states:
        states[param] = {"step": torch.zeros([], dtype=torch.float32, device=param.device)}
    entry = states[param]
    names: list[str] = []
    if rule == "adam":
        names = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"] if flags["amsgrad"] else ["exp_avg", "exp_avg_sq"]
    elif rule == "adagrad":
        names = ["sum"]
    elif not _is_zero(numbers["momentum"]):
        names = ["momentum_buffer"]
    for name in names:
        if name not in entry:
            entry[name] = torch.zeros_like(param)
            if name == "sum":
                _real(entry[name]).fill_(_read(numbers["initial_accumulator_value"]))
            elif name == "momentum_buffer":
                entry["step"].zero_()
    return {name: entry[name] for name in ["step"] + names}  # noqa: RUF005 (TorchScript cannot unpack here)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _step_one(
    rule: str,
    param: Tensor,
    grad: Tensor,
    entry: dict[str, Tensor],
    numbers: Numbers,
    flags: Flags,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    count = entry.pop("step")
    store(count, count + 1, found_inf)
    t = scalar(count, param.device)
    if grad.layout == torch.strided or "momentum_buffer" in entry:
        _update(rule, param, grad.to_dense(), entry, t, numbers, flags, grad_scale, found_inf)
        return
    index, values = touched(grad, flags.get("coalesce_grad", True))
    weights, rows = gather(param, index), {name: gather(table, index) for name, table in entry.items()}
    _update(rule, weights, values, rows, t, numbers, flags, grad_scale, found_inf)
    torch.ops.aten.index_put_(param, index, weights)
    for name, table in entry.items():
        torch.ops.aten.index_put_(table, index, rows[name])


def _update(
    rule: str,
    param: Tensor,
    grad: Tensor,
    stored: dict[str, Tensor],
    t: Tensor,
    numbers: Numbers,
    flags: Flags,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    o = {name: scalar(option, param.device) for name, option in numbers.items()}
    lr, decay = o["lr"], o["weight_decay"]
    w = load(_real(param))
    g = load_gradient(_real(grad.resolve_conj()), grad_scale, flags["maximize"])
    state = {name: load(_real(tensor)) for name, tensor in stored.items()}
    if flags.get("layerwise", False):
        w, state = _lamb(w, g, state, t, o, flags) if rule == "adam" else _lars(w, g, state, t, o, flags)
    elif rule == "adam":
        decoupled, debias = flags["decoupled_weight_decay"], flags.get("bias_correction", True)
        w, state = formulas.adam(
            w, g, state, t, lr, o["beta1"], o["beta2"], o["eps"], decay, decoupled, debias
        )
    elif rule == "adagrad":
        lr = formulas.adagrad_lr(t, lr, o["lr_decay"], o["warmup_lr_multiplier"], o["warmup_num_iters"])
        w, state = formulas.adagrad(w, g, state, lr, o["eps"], decay)
    else:
        w, state = formulas.sgd(w, g, state, t, lr, o["momentum"], o["dampening"], decay, flags["nesterov"])
    for name, tensor in stored.items():
        store(_real(tensor), state[name], found_inf)
    store(_real(param), w, found_inf)


def _norm(tensor: Tensor) -> Tensor:
    return tensor.to(widest(tensor.device)).square().sum().sqrt()


def _lars(
    w: Tensor, g: Tensor, state: Tensors, t: Tensor, o: Tensors, flags: Flags
) -> tuple[Tensor, Tensors]:
    lr, decay, r = o["lr"], o["weight_decay"], torch.ones_like(t)
    if flags["adapt"]:
        r = formulas.lars_ratio(
            _norm(w), _norm(g), lr, o["trust_coeff"], decay, o["trust_eps"], flags["trust_clip"]
        )
    u = g + formulas.decay(w, decay)
    return formulas.lars(w, u, state, t, r, o, flags["nesterov"], flags["lr_in_momentum"])


def _lamb(
    w: Tensor, g: Tensor, state: Tensors, t: Tensor, o: Tensors, flags: Flags
) -> tuple[Tensor, Tensors]:
    state = formulas.adam_moments(g, state, o["beta1"], o["beta2"])
    u = formulas.adam_direction(state, t, o["beta1"], o["beta2"], o["eps"], flags["bias_correction"])
    u, r = u + formulas.decay(w, o["weight_decay"]), torch.ones_like(t)
    if flags["adapt"]:
        r = formulas.lamb_ratio(_norm(w), _norm(u), o["trust_coeff"], o["trust_eps"], flags["trust_clip"])
    return formulas.lamb(w, u, r, o["lr"]), state
