"""The formulas, applied to one tensor after another. Autograd and `torch.compile` can trace it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distopt.kernels import formulas
from distopt.kernels.base import AtenKernel
from distopt.kernels.formulas import State
from distopt.kernels.interface import (
    AdagradOptions,
    AdamOptions,
    Batch,
    Options,
    Scaling,
    SGDOptions,
    Trust,
    state_names,
)
from distopt.kernels.operands import gathered, load, load_gradient, reseeded, scalar, store, widest


class _Slot:
    """One parameter of a batch: its values in the dtype of the arithmetic, and the way back."""

    def __init__(self, options: Options, batch: Batch, scaling: Scaling, index: int) -> None:
        self.param = batch.params[index]
        self.master = None if batch.masters is None else batch.masters[index]
        self.stored = {name: batch.state[name][index] for name in state_names(options)}
        self.found_inf = scaling.found_inf
        self.w = load(self.param if self.master is None else reseeded(self.master, self.param))
        self.g = load_gradient(batch.grads[index], scaling.grad_scale, options.maximize)
        self.t = load(batch.steps[index]).to(widest(self.param.device)).squeeze(0)

    def state(self) -> State:
        return {name: load(tensor) for name, tensor in self.stored.items()}

    def store_state(self, state: State) -> None:
        for name, tensor in self.stored.items():
            store(tensor, state[name], self.found_inf)

    def store_weight(self, w: Tensor) -> None:
        store(self.param, w, self.found_inf)
        if self.master is not None:
            store(self.master, w, self.found_inf)


def _slots(options: Options, batch: Batch, scaling: Scaling) -> Iterator[_Slot]:
    for index in range(len(batch.params)):
        yield _Slot(options, batch, scaling, index)


def _scalars(options: Options, device: torch.device) -> dict[str, Tensor]:
    values = {name: getattr(options, name) for name in type(options).__dataclass_fields__}
    return {k: scalar(v, device) for k, v in values.items() if not isinstance(v, bool)}


class ReferenceKernel(AtenKernel):
    name = "reference"
    math: Any = formulas

    def _update(self, options: Options, batch: Batch, scaling: Scaling) -> None:
        o = _scalars(options, batch.params[0].device)
        for slot in _slots(options, batch, scaling):
            w, g, t, state = slot.w, slot.g, slot.t, slot.state()
            if isinstance(options, AdamOptions):
                w, state = self.math.adam(
                    w, g, state, t, **o, decoupled=options.decoupled, bias_correction=options.bias_correction
                )
            elif isinstance(options, AdagradOptions):
                w, state = self.math.adagrad(
                    w, g, state, self._lr(options, o, t), o["eps"], o["weight_decay"]
                )
            else:
                w, state = self.math.sgd(w, g, state, t, **o, nesterov=options.nesterov)
            slot.store_state(state)
            slot.store_weight(w)

    def _measure(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling) -> Tensor:
        device = batch.params[0].device
        o, decay = _scalars(options, device), scalar(trust.weight_decay, device)
        squares = []
        for slot in _slots(options, batch, scaling):
            if isinstance(options, AdamOptions):
                slot.store_state(self.math.adam_moments(slot.g, slot.state(), o["beta1"], o["beta2"]))
            elif isinstance(options, AdagradOptions):
                slot.store_state(self.math.adagrad_sum(slot.g, slot.state()))
            u = (
                slot.g
                if isinstance(options, SGDOptions)
                else self._direction(options, o, slot) + self.math.decay(slot.w, decay)
            )
            squares += [x.to(widest(device)).square().sum() for x in (slot.w, u)]
        return gathered(torch.stack(squares)).view(-1, 2)

    def _adapt(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling, ratios: Tensor) -> None:
        device = batch.params[0].device
        o, decay = _scalars(options, device), scalar(trust.weight_decay, device)
        for index, slot in enumerate(_slots(options, batch, scaling)):
            w, r = slot.w, ratios[index]
            u = self._direction(options, o, slot) + self.math.decay(w, decay)
            if isinstance(options, SGDOptions):
                w, state = self.math.lars(
                    w, u, slot.state(), slot.t, r, o, options.nesterov, trust.lr_in_momentum
                )
                slot.store_state(state)
            else:
                w = self.math.lamb(w, u, r, self._lr(options, o, slot.t))
            slot.store_weight(w)

    def _direction(self, options: Options, o: dict[str, Tensor], slot: _Slot) -> Tensor:
        if isinstance(options, AdamOptions):
            return self.math.adam_direction(
                slot.state(), slot.t, o["beta1"], o["beta2"], o["eps"], options.bias_correction
            )
        if isinstance(options, AdagradOptions):
            return self.math.adagrad_direction(slot.g, slot.state(), o["eps"])
        return slot.g

    def _lr(self, options: Options, o: dict[str, Tensor], t: Tensor) -> Tensor:
        if isinstance(options, AdagradOptions):
            return self.math.adagrad_lr(
                t, o["lr"], o["lr_decay"], o["warmup_lr_multiplier"], o["warmup_num_iters"]
            )
        return o["lr"]
