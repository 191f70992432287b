"""One launch on a GPU for any number of tensors, or two for LARS and LAMB. triton_device.py has the code."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.graph import increment_version

from distopt.kernels import triton_device as code
from distopt.kernels.base import count_step, settle
from distopt.kernels.checks import check, check_squares, is_flat
from distopt.kernels.fused import FusedKernel
from distopt.kernels.interface import (
    AdagradOptions,
    AdamOptions,
    Batch,
    Kernel,
    Options,
    Scaling,
    Trust,
    state_names,
)
from distopt.kernels.operands import scalar

DTYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.int16: tl.int16,
    torch.int8: tl.int8,
    torch.uint8: tl.int8,  # The column tells whether codes have a sign.
}
# Without fused multiply-adds, a GPU rounds as the interpreter does, in which the tests run.
COMPILER_OPTIONS = {"num_warps": code.WARPS, "enable_fp_fusion": False}
_REMEMBERED = 256
_compiled: dict[Hashable, Any] = {}
_STATE_COLUMNS = {
    "exp_avg": code.FIRST,
    "momentum_buffer": code.FIRST,
    "exp_avg_sq": code.SECOND,
    "sum": code.SECOND,
    "max_exp_avg_sq": code.LARGEST,
}


@dataclass(frozen=True)
class _Table:
    """Tells the device where a batch's tensors are."""

    rows: Tensor
    blocks: int
    constants: dict[str, Any]


class TritonKernel(Kernel):
    name = "triton"
    widens = True

    def __init__(self) -> None:
        self._fallback = FusedKernel()
        self._caches: dict[Hashable, dict[str, Any]] = {}
        """Of the latest batches that `step` was given, by their `_memory`."""

    def update(self, options: Options, batch: Batch, scaling: Scaling) -> None:
        check(options, batch, scaling, self.widens)
        if not _launch(code.UPDATE, options, None, batch, scaling, None):
            self._fallback.update(options, _widened(batch), scaling)

    def measure(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling) -> Tensor:
        check(options, batch, scaling, self.widens)
        device = batch.params[0].device if batch.params else None
        squares = torch.empty(len(batch.params), 2, dtype=torch.float64, device=device)
        if _launch(code.MEASURE, options, trust, batch, scaling, squares):
            return squares
        return self._fallback.measure(options, trust, _widened(batch), scaling)

    def adapt(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling, squares: Tensor) -> None:
        check(options, batch, scaling, self.widens)
        check_squares(batch, squares)
        if not _launch(code.ADAPT, options, trust, batch, scaling, squares.double().contiguous()):
            self._fallback.adapt(options, trust, _widened(batch), scaling, squares)

    def step(self, options: Options, trust: Trust | None, batch: Batch, scaling: Scaling) -> None:
        """An optimizer makes a new batch for each step. It is seldom in other memory than the last one."""
        memory = None if batch.cache or batch.compact else _memory(batch)
        batch.cache.update(self._caches.pop(memory, {}))
        check(options, batch, scaling, self.widens)
        if not batch.params:
            return
        count_step(batch.steps, scaling.found_inf)
        if trust is None:
            self.update(options, batch, scaling)
        else:
            self.adapt(options, trust, batch, scaling, self.measure(options, trust, batch, scaling))
        if memory and any(isinstance(value, _Table) for value in batch.cache.values()):
            self._caches[memory] = batch.cache
            if len(self._caches) > _REMEMBERED:
                del self._caches[next(iter(self._caches))]


def _memory(batch: Batch) -> Hashable:
    """All that the checks and the table depend on. None for what has no plain memory."""
    columns = (batch.params, batch.grads, batch.steps, batch.masters or [], *batch.state.values())
    tensors = list(chain.from_iterable(columns))
    try:
        facts = (Tensor.data_ptr, Tensor.numel, Tensor.stride, attrgetter("dtype"))
        return tuple(batch.state), tuple(map(len, columns)), *(tuple(map(fact, tensors)) for fact in facts)
    except (RuntimeError, TypeError):
        return None


def _widened(batch: Batch) -> Batch:
    if not batch.masters or batch.grads[0].dtype == torch.float32:
        return batch
    return replace(batch, grads=[grad.float() for grad in batch.grads], cache={})


def _launch(
    which: Any, options: Options, trust: Trust | None, batch: Batch, scaling: Scaling, squares: Tensor | None
) -> bool:
    """False, with nothing written, for what the device code cannot take."""
    if not batch.params:
        return False
    device, options = batch.params[0].device, settle(options, Scaling())[0]
    given = chain(vars(options).items(), vars(trust).items() if trust else ())
    if any(isinstance(value, Tensor) and name != "lr" for name, value in given):
        return False
    with torch.accelerator.device_index(device.index):
        # A CUDA graph would replay the table's upload, from memory that has been reused by then.
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return False
        key = f"table of {state_names(options)}"
        if key not in batch.cache:
            batch.cache[key] = _table(options, batch)
        if (table := batch.cache[key]) is None:
            return False
        lr = scalar(options.lr, device) if isinstance(options.lr, Tensor) else None
        tensors = {"lr_at": lr, "scale_at": scaling.grad_scale, "skip_at": scaling.found_inf}
        measures = which is code.MEASURE
        arguments = {
            "table": table.rows,
            "squares": squares,
            "partial_sums": table.rows.new_empty((table.blocks, 2), dtype=torch.float64)
            if measures
            else None,
            "tensors": len(batch.params),
            **{name: 0 if tensor is None else tensor.data_ptr() for name, tensor in tensors.items()},
            **_numbers(options, trust),
            "PASS": which.value,
            **table.constants,
        }
        _run((device, which.value, *table.constants.values()), table.blocks, arguments)
    if not measures:
        increment_version(batch.params)  # So that autograd notices, as with any in-place operator.
    return True


def _run(variant: Hashable, blocks: int, arguments: dict[str, Any]) -> None:
    """Triton would take longer to look up the compiled variant than a GPU takes to update a bucket."""
    if (compiled := _compiled.get(variant)) is None:  # The interpreter returns None each time.
        _compiled[variant] = code.run[(blocks,)](**arguments, **COMPILER_OPTIONS)
    else:
        compiled[blocks, 1, 1](*map(arguments.__getitem__, code.run.arg_names))


def _table(options: Options, batch: Batch) -> _Table | None:
    """None unless each tensor is one plain range of memory, in the order of its parameter."""
    columns = {code.WEIGHT.value: batch.params, code.GRAD.value: batch.grads, code.STEP.value: batch.steps}
    columns |= {_STATE_COLUMNS[name].value: batch.state[name] for name in state_names(options)}
    columns |= {code.MASTER.value: batch.masters} if batch.masters else {}
    for name, scales in batch.compact.scales.items() if batch.compact else ():
        columns[code.SCALES.value + _STATE_COLUMNS[name].value - code.FIRST.value] = scales
    everything = list(chain.from_iterable(columns.values()))
    is_plain = set(map(type, everything)) <= {Tensor, torch.nn.Parameter}
    if not is_plain or any(map(Tensor.is_neg, everything)) or not is_flat(options, batch):
        return None
    # One more row tells where the last tensor's blocks end.
    rows = np.zeros((len(batch.params) + 1, code.COLUMNS.value), np.int64)
    for column, tensors in columns.items():
        rows[:-1, column] = list(map(Tensor.data_ptr, tensors))
    rows[:-1, code.NUMEL.value] = sizes = np.array(list(map(Tensor.numel, batch.params)))
    rows[1:, code.FIRST_BLOCK.value] = ends = np.cumsum(np.maximum(1, -(-sizes // code.BLOCK.value)))
    weights, masters = batch.params[0], (batch.masters or batch.params)[0]
    state = masters.dtype
    if batch.compact:
        rows[:-1, code.ORIGIN.value] = batch.compact.origins
        state = next((batch.state[name][0].dtype for name in state_names(options)), torch.float32)
    dtypes = {
        "WEIGHTS": weights.dtype,
        "GRADS": batch.grads[0].dtype,
        "STATE": state,
        "MASTERS": masters.dtype,
    }
    constants = {key: DTYPES[dtype] for key, dtype in dtypes.items()} | {"COMPACT": bool(batch.compact)}
    return _Table(torch.from_numpy(rows).to(weights.device, non_blocking=True), int(ends[-1]), constants)


# With these, each part of the device's one formula does nothing.
_NEUTRAL: dict[str, float] = {
    **dict.fromkeys(("lr", "lr_decay", "warmup_steps", "decoupled_decay", "eps", "coeff", "trust_eps"), 0.0),
    **dict.fromkeys(("warmup_multiplier", "keep1", "take1", "first_take1", "keep2", "take2"), 1.0),
    **dict.fromkeys(("log_beta1", "log_beta2"), -math.inf),
    **dict.fromkeys(("nesterov", "adapts", "clips", "lr_in_momentum"), 0),
}


def _numbers(options: Any, trust: Any) -> dict[str, float]:
    """Any rule's options, as the arguments of the device's formula."""
    numbers = _NEUTRAL | {"sign": -1.0 if options.maximize else 1.0, "decay": options.weight_decay}
    if not isinstance(options.lr, Tensor):
        numbers["lr"] = options.lr
    if isinstance(options, AdamOptions):
        beta1, beta2 = options.beta1, options.beta2
        numbers.update(keep1=beta1, take1=1 - beta1, first_take1=1 - beta1, keep2=beta2, take2=1 - beta2)
        numbers.update(eps=options.eps)
        if options.bias_correction:
            numbers.update(log_beta1=_log(beta1), log_beta2=_log(beta2))
        if options.decoupled and trust is None:
            numbers.update(decay=0.0, decoupled_decay=options.weight_decay)
    elif isinstance(options, AdagradOptions):
        numbers.update(eps=options.eps, lr_decay=options.lr_decay)
        numbers.update(warmup_multiplier=options.warmup_lr_multiplier)
        numbers.update(warmup_steps=options.warmup_num_iters)
    else:
        numbers.update(keep1=options.momentum, take1=1 - options.dampening, nesterov=int(options.nesterov))
    if trust is not None:
        numbers.update(decay=trust.weight_decay, coeff=trust.coeff, trust_eps=trust.eps)
        numbers.update(adapts=int(trust.adapt), clips=int(trust.trust_clip))
        numbers.update(lr_in_momentum=int(trust.lr_in_momentum))
    return numbers


def _log(beta: Any) -> float:
    return math.log(beta) if beta else -math.inf
