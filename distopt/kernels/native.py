"""The C extension in csrc/: one call and one pass over memory for any number of CPU tensors.

It looks at every tensor on every call, so it holds no pointer that could go stale.
"""

import os

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.dlpack import to_dlpack

from distopt.kernels import _native
from distopt.kernels.checks import check, check_scaling, check_squares
from distopt.kernels.foreach import ForeachKernel
from distopt.kernels.interface import (
    MOST_ADDENDS,
    AdagradOptions,
    AdamOptions,
    ArgumentError,
    Batch,
    Kernel,
    Options,
    Scaling,
    SGDOptions,
    Trust,
    state_names,
)

# As in csrc/span.h and csrc/job.h.
_RULES = {AdamOptions: 0, AdagradOptions: 1, SGDOptions: 2}
_UPDATE, _MEASURE, _ADAPT, _COUNT = 1, 2, 4, 16
_GRADS = 2
_STATES = {torch.float32: 1, torch.bfloat16: 2, torch.int8: 3, torch.uint8: 3}


_CPU = torch.device("cpu")

Columns = tuple[list[Tensor] | None, ...]

_forked = False


def _note_fork() -> None:
    """A child would wait for ever for its parent's OpenMP threads, so it starts its own."""
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


class NativeKernel(Kernel):
    name = "native"
    fuses = True

    def __init__(self, instruction_set: str | None = None, *, openmp: bool = True) -> None:
        sets = _native.instruction_sets()
        self.instruction_set = instruction_set or next(iter(sets))
        self._number = sets[self.instruction_set]
        self._openmp = openmp
        # The exchange API, which older versions of torch lack, is several times faster.
        self.reader: object = getattr(Tensor, "__dlpack_c_exchange_api__", to_dlpack)
        self._fallback = ForeachKernel()

    def update(self, options: Options, batch: Batch, scaling: Scaling) -> None:
        if not self._run(_UPDATE, options, None, batch, scaling, batch.squares):
            self._fallback.update(options, batch, scaling)

    def measure(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling) -> Tensor:
        squares = _no_squares(batch)
        if self._run(_MEASURE, options, trust, batch, scaling, squares):
            return squares
        return self._fallback.measure(options, trust, batch, scaling)

    def adapt(self, options: Options, trust: Trust, batch: Batch, scaling: Scaling, squares: Tensor) -> None:
        check_squares(batch, squares)
        if not self._run(_ADAPT, options, trust, batch, scaling, squares.double().contiguous()):
            self._fallback.adapt(options, trust, batch, scaling, squares)

    def step(self, options: Options, trust: Trust | None, batch: Batch, scaling: Scaling) -> None:
        passes, squares = (_UPDATE, None) if trust is None else (_MEASURE | _ADAPT, _no_squares(batch))
        if not self._run(_COUNT | passes, options, trust, batch, scaling, squares):
            self._fallback.step(options, trust, batch, scaling)

    def add_up(
        self, sums: list[Tensor], terms: list[list[Tensor]], factors: list[float], squares: Tensor
    ) -> bool:
        """Write the weighted sums of the `terms`, and their squared norms to the first column of `squares`.

        False, with nothing written, unless there are few enough terms, all of fp32 or all of fp64.
        """
        if not 0 < len(terms) <= MOST_ADDENDS + 1:
            return False
        return _native.add_up(*self.how(), sums, terms[0], terms[1:], factors, squares)

    def how(self) -> tuple[tuple[object, type], int, int, bool]:
        return (self.reader, Tensor), self._number, torch.get_num_threads(), self._openmp and not _forked

    def _run(
        self,
        passes: int,
        options: Options,
        trust: Trust | None,
        batch: Batch,
        scaling: Scaling,
        squares: Tensor | None,
    ) -> bool:
        """False, with nothing written, for tensors that have no plain memory of their own."""
        names = state_names(options)
        check_scaling(scaling, _CPU)
        if not batch.params or (scaling.found_inf is not None and scaling.found_inf.item()):
            check(options, batch, scaling)
            return True
        if not all(name in batch.state for name in names):
            check(options, batch, scaling)

        numbers = dict(vars(options))
        if trust is not None:
            numbers.update({"trust_eps" if key == "eps" else key: x for key, x in vars(trust).items()})
        if scaling.grad_scale is not None:
            numbers["grad_scale"] = scaling.grad_scale
        if batch.addends or batch.copies:
            numbers.update(addends=batch.addends, weights=batch.factors, copies=batch.copies)
        how = (*self.how(), _RULES[type(options)], passes)
        state = [batch.state[name] for name in names] + [None] * (3 - len(names))
        if batch.compact:
            numbers.update(
                state=_STATES.get(state[0][0].dtype, -1) if state[0] else _STATES[torch.float32],
                packed=bool(batch.masters) and batch.masters[0].dtype == torch.int16,  # type: ignore[index]
                origins=batch.compact.origins,
                scales=[batch.compact.scales.get(name) for name in names],
            )
        columns = (batch.params, batch.masters, batch.grads, *state, batch.steps)
        if passes != _MEASURE:
            # So that autograd notices, as with any in-place operator. Now, the tensors are still in cache.
            increment_version(batch.params)

        if not _native.run(*how, columns, squares, **numbers):
            batch.cache.clear()
            check(options, batch, scaling)
            if not batch.params[0].is_cpu:
                device = batch.params[0].device
                raise ArgumentError(f"The native kernel cannot update tensors on {device}. Use kernel auto.")
            if batch.addends or batch.copies:
                raise ArgumentError(
                    "Addends and copies must be dense, and like the gradients and the weights."
                )
            packed = _pack(columns)
            if not _native.run(*how, packed, squares, **numbers):
                return False
            _unpack(packed, columns)
        return True


def _no_squares(batch: Batch) -> Tensor:
    return torch.zeros(len(batch.params), 2, dtype=torch.float64, device=_CPU)


def _pack(columns: Columns) -> Columns:
    """The same values in contiguous tensors, which are copies only where they have to be."""
    return tuple(
        None if column is None else [x.contiguous().resolve_neg() for x in column] for column in columns
    )


def _unpack(packed: Columns, columns: Columns) -> None:
    for index, (copies, originals) in enumerate(zip(packed, columns, strict=True)):
        if copies is not None and originals is not None and index != _GRADS:
            for copy, original in zip(copies, originals, strict=True):
                if copy is not original:
                    original.detach().copy_(copy.detach())
