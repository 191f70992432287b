"""The rules in ATen's multi-tensor operators, on any device."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from distopt._compat import ops
from distopt.kernels import formulas
from distopt.kernels.base import AtenKernel, is_on_host, settle
from distopt.kernels.checks import HALVES
from distopt.kernels.interface import (
    AdagradOptions,
    AdamOptions,
    Batch,
    Options,
    Scalar,
    Scaling,
    SGDOptions,
    Trust,
    is_zero,
    state_names,
)
from distopt.kernels.operands import gathered, is_spread, reseeded, scalar, store, widest
from distopt.kernels.rows import Rows

Tensors = list[Tensor]

# Elements worked on at a time, which bounds the temporaries. A CPU also wants them to stay in its cache.
_RUN_ON_CPU = 1 << 18
_RUN_ON_DEVICE = 1 << 26


class _Run:
    """Neighbouring tensors of a batch, in the dtype of the arithmetic.

    The lists are the stored tensors themselves where possible, and otherwise copies, to be committed.
    """

    def __init__(self, options: Options, batch: Batch, scaling: Scaling, rows: slice) -> None:
        self.rows = rows
        self.params = batch.params[rows]
        self.device = self.params[0].device
        self.found_inf = scaling.found_inf
        self.masters = None if batch.masters is None else batch.masters[rows]
        self.stored = {name: batch.state[name][rows] for name in state_names(options)}
        self.state = {name: self._open(tensors) for name, tensors in self.stored.items()}
        self.t = torch.stack(batch.steps[rows]).to(widest(self.device))
        if self.masters is None:
            self.w = self._open(self.params)
        else:
            self.w = list(map(reseeded, self.masters, self.params))
        self.g = [g.float() if g.dtype in HALVES else g for g in batch.grads[rows]]
        if scaling.grad_scale is not None:
            self.g = list(ops.foreach_div(self.g, scaling.grad_scale))
        if options.maximize:
            self.g = list(ops.foreach_neg(self.g))

    def _open(self, stored: Tensors) -> Tensors:
        if stored[0].dtype in HALVES:
            return [tensor.float() for tensor in stored]
        return stored if self.found_inf is None else [tensor.clone() for tensor in stored]

    def _commit(self, stored: Tensors, values: Tensors) -> None:
        if self.found_inf is not None:
            for tensor, value in zip(stored, values, strict=True):
                store(tensor, value, self.found_inf)
        elif values is not stored:
            ops.foreach_copy_(stored, values)

    def commit_state(self) -> None:
        for name, stored in self.stored.items():
            self._commit(stored, self.state[name])

    def reopen_state(self) -> None:
        self.state = {name: self._open(tensors) for name, tensors in self.stored.items()}

    def commit_weights(self) -> None:
        self._commit(self.params, self.w)
        if self.masters is not None:
            self._commit(self.masters, self.w)

    def scalars(self, *values: Scalar) -> list[Tensor]:
        return [scalar(value, self.device) for value in values]

    def one(self, value: Scalar) -> Any:
        """A factor for all tensors, in a form that the operators take."""
        return scalar(value, self.device).to(self.w[0].dtype) if isinstance(value, Tensor) else value

    def each(self, values: Tensor) -> Any:
        """A factor per tensor, in a form that the operators take."""
        if is_on_host(values):
            return values.tolist()
        if len(self.w) == 1 or any(map(is_spread, self.w)):
            return values.to(self.w[0].dtype).unbind()
        whole, parts = self._rows.new_buffer()
        whole.copy_(self._rows.column(values))
        return parts

    @cached_property
    def _rows(self) -> Rows:
        return Rows(self.w)

    def plus(self, x: Tensors, factor: Scalar, y: Tensors) -> Tensors:
        """x + factor y, as new tensors."""
        if isinstance(factor, Tensor):
            return list(ops.foreach_add(x, ops.foreach_mul(y, self.one(factor))))
        return list(ops.foreach_add(x, y, alpha=factor))

    def add_(self, x: Tensors, factor: Scalar, y: Tensors) -> None:
        """x += factor y."""
        if isinstance(factor, Tensor):
            ops.foreach_add_(x, ops.foreach_mul(y, self.one(factor)))
        else:
            ops.foreach_add_(x, y, alpha=factor)

    def decayed(self, x: Tensors, weight_decay: Scalar) -> Tensors:
        return x if is_zero(weight_decay) else self.plus(x, weight_decay, self.w)


def _ranges(batch: Batch) -> Iterator[slice]:
    limit = _RUN_ON_CPU if batch.params[0].is_cpu else _RUN_ON_DEVICE
    start = size = 0
    for stop, param in enumerate(batch.params, 1):
        size += param.numel()
        if size >= limit or stop == len(batch.params):
            yield slice(start, stop)
            start, size = stop, 0


def _runs(options: Options, batch: Batch, scaling: Scaling) -> Iterator[_Run]:
    return (_Run(options, batch, scaling, rows) for rows in _ranges(batch))


def _accumulate(options: AdamOptions | AdagradOptions, run: _Run, g: Tensors) -> None:
    if isinstance(options, AdagradOptions):
        ops.foreach_addcmul_(run.state["sum"], g, g)
        return
    m, v = run.state["exp_avg"], run.state["exp_avg_sq"]
    ops.foreach_mul_(m, run.one(options.beta1))
    run.add_(m, 1 - options.beta1, g)
    ops.foreach_mul_(v, run.one(options.beta2))
    if isinstance(options.beta2, Tensor):
        ops.foreach_addcmul_(v, ops.foreach_mul(g, run.one(1 - options.beta2)), g)
    else:
        ops.foreach_addcmul_(v, g, g, 1 - options.beta2)
    if options.amsgrad:
        ops.foreach_maximum_(run.state["max_exp_avg_sq"], v)


def _direction(options: AdamOptions | AdagradOptions, run: _Run, g: Tensors) -> Tensors:
    """As new tensors."""
    if isinstance(options, AdagradOptions):
        numerator, root = g, ops.foreach_sqrt(run.state["sum"])
    else:
        numerator = run.state["exp_avg"]
        root = ops.foreach_sqrt(run.state["max_exp_avg_sq" if options.amsgrad else "exp_avg_sq"])
    corrected = isinstance(options, AdamOptions) and options.bias_correction
    if corrected:
        assert isinstance(options, AdamOptions)
        beta1, beta2 = run.scalars(options.beta1, options.beta2)
        ops.foreach_mul_(root, run.each(formulas.debias(beta2, run.t).sqrt()))
    eps = run.one(options.eps)
    if isinstance(eps, Tensor):  # The overload for a single tensor would read it on the host.
        eps = run.each(eps.expand_as(run.t))
    ops.foreach_add_(root, eps)
    d = list(ops.foreach_div(numerator, root))
    if corrected:
        ops.foreach_mul_(d, run.each(formulas.debias(beta1, run.t)))
    return d


def _lr(options: Options, run: _Run) -> Tensor:
    """One per tensor."""
    if not isinstance(options, AdagradOptions):
        return scalar(options.lr, run.device).expand_as(run.t)
    return formulas.adagrad_lr(
        run.t,
        *run.scalars(options.lr, options.lr_decay, options.warmup_lr_multiplier, options.warmup_num_iters),
    )


def _with_momentum(options: SGDOptions, run: _Run, d: Tensors) -> Tensors:
    if is_zero(options.momentum):
        return d
    b = run.state["momentum_buffer"]
    ops.foreach_mul_(b, run.one(options.momentum))
    if is_zero(options.dampening):
        ops.foreach_add_(b, d)
    else:
        shares = formulas.damped(run.t, *run.scalars(options.momentum, options.dampening))
        ops.foreach_add_(b, ops.foreach_mul(d, run.each(shares)))
    return run.plus(d, options.momentum, b) if options.nesterov else b


def _squares(tensors: Tensors) -> Tensor:
    dtype = widest(tensors[0].device)
    if any(map(is_spread, tensors)):  # In torch 2.14, their multi-tensor norm takes no dtype.
        norms = [torch.linalg.vector_norm(tensor, dtype=dtype) for tensor in tensors]
    else:
        norms = list(ops.foreach_norm(tensors, 2, dtype=dtype))
    return gathered(torch.stack(norms)).square()


class ForeachKernel(AtenKernel):
    name = "foreach"

    def _update(self, options: Options, batch: Batch, scaling: Scaling) -> None:
        options, settled = settle(options, scaling)
        for run in _runs(options, batch, settled) if settled else ():
            if isinstance(options, SGDOptions):
                d = _with_momentum(options, run, run.decayed(run.g, options.weight_decay))
                run.add_(run.w, -options.lr, d)
            else:
                g = run.g
                if not (isinstance(options, AdamOptions) and options.decoupled):
                    g = run.decayed(g, options.weight_decay)
                elif not is_zero(options.weight_decay):
                    lr, decay = options.lr, options.weight_decay
                    ops.foreach_mul_(run.w, run.one(1 - lr * decay))
                _accumulate(options, run, g)
                d = _direction(options, run, g)
                if isinstance(options, AdamOptions):
                    run.add_(run.w, -options.lr, d)
                else:
                    ops.foreach_mul_(d, run.each(_lr(options, run)))
                    run.add_(run.w, -1.0, d)
            run.commit_state()
            run.commit_weights()

    def _measure(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling) -> Tensor:
        options, settled = settle(options, scaling)
        if settled is None:
            return torch.zeros(len(batch.params), 2, dtype=torch.float64)
        rows = []
        for run in _runs(options, batch, settled):
            u = run.g
            if not isinstance(options, SGDOptions):
                _accumulate(options, run, run.g)
                run.commit_state()
                if batch.grads[0].dtype in HALVES:
                    run.reopen_state()  # The second pass will see the rounded state.
                u = run.decayed(_direction(options, run, run.g), trust.weight_decay)
            rows.append(torch.stack((_squares(run.w), _squares(u)), dim=1))
        return torch.cat(rows)

    def _adapt(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling, ratios: Tensor) -> None:
        options, settled = settle(options, scaling)
        for run in _runs(options, batch, settled) if settled else ():
            r = ratios[run.rows]
            if isinstance(options, SGDOptions):
                factors = r * _lr(options, run) if trust.lr_in_momentum else r
                d = list(ops.foreach_mul(run.decayed(run.g, trust.weight_decay), run.each(factors)))
                d = _with_momentum(options, run, d)
                run.add_(run.w, -1.0 if trust.lr_in_momentum else -options.lr, d)
                run.commit_state()
            else:
                u = run.decayed(_direction(options, run, run.g), trust.weight_decay)
                ops.foreach_mul_(u, run.each(r * _lr(options, run)))
                run.add_(run.w, -1.0, u)
            run.commit_weights()
