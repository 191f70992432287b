"""A bucket of `RowWiseAdagrad`. The plan cuts it between rows, and a rank keeps a sum for each of its own."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from distopt.kernels.coded import Column
from distopt.kernels.interface import RowWiseOptions
from distopt.kernels.rowwise import update_rows
from distopt.kernels.touched import taken
from distopt.meta import STAGE_STATE
from distopt.runtime.buckets.optimizer_kernel import KernelBucketOptimizer
from distopt.runtime.buckets.sparse import held_rows
from distopt.runtime.buckets.store import Store
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.shard import Extent


class Rows(ParamAdapter):
    """Stands for a tensor that has one number for each row of a parameter, and is cut like that."""

    def __init__(self, of: ParamAdapter, dims: int) -> None:
        def rows(shape: Sequence[int]) -> Tensor:
            return torch.empty(tuple(shape[:dims]) if all(of.param.shape) else (0,), device="meta")

        super().__init__(rows(of.like.shape), of.shared)
        self.param = rows(of.param.shape)
        self.origin, self.repeats = (*of.origin, 0)[: self.like.ndim], any(of.origin[dims:])

    def own_part(self, whole: Tensor) -> Tensor:
        return whole[
            tuple(slice(at, at + size) for at, size in zip(self.origin, self.like.shape, strict=True))
        ]


class RowStore(Store):
    """A tensor that is by row has the numbers of the held rows of each slot, one slot after another."""

    def is_by_row(self, name: str) -> bool:
        return name not in STAGE_STATE

    def dtype_of(self, name: str) -> torch.dtype:
        return (
            torch.promote_types(self.dtype, torch.float32) if self.is_by_row(name) else super().dtype_of(name)
        )

    @cached_property
    def _rows(self) -> list[tuple[ParamAdapter, Extent]]:
        found: list[tuple[ParamAdapter, Extent]] = []
        for slot, (adapter, spec) in enumerate(zip(self.adapters, self.specs, strict=True)):
            rows, extent, width = Rows(adapter, spec.row_dims), self.extent(slot), spec.row_width
            found.append(
                (rows, Extent(extent.start // width, extent.stop // width, tuple(rows.shape), rows.strides))
            )
        return found

    @cached_property
    def _offsets(self) -> list[int]:
        return list(accumulate((extent.stop - extent.start for _, extent in self._rows), initial=0))

    def _new_state(self, name: str) -> Column:
        if not self.is_by_row(name):
            return super()._new_state(name)
        return Column(torch.zeros(self._offsets[-1], dtype=self.dtype_of(name), device=self.device))

    def column(self, name: str, slot: int) -> Column:
        if not self.is_by_row(name):
            return super().column(name, slot)
        return self.of_optimizer[name][self._offsets[slot] : self._offsets[slot + 1]]

    def geometry(self, name: str, slot: int) -> tuple[ParamAdapter, Extent]:
        return self._rows[slot] if self.is_by_row(name) else super().geometry(name, slot)


class RowWiseOptimizer(KernelBucketOptimizer):
    """It keeps the counts and the state as its base does."""

    uses_kernel = False

    def _update(self, grad: Tensor, used: Bits, args: UpdateArgs) -> Iterable[None]:
        self._begin(used)
        store = self.store
        rows, grad = held_rows(grad, store) if self.plan.sparse else (None, grad)
        scaling = args.scaling(grad)
        for slot in bits.members(used):
            if not store.extent(slot).stop:
                continue
            spec, step, sums = self.specs[slot], self.steps[slot], store.field("sum", slot)
            options = cast(RowWiseOptions, args.hyper.options[spec.group])
            weights = store.part(store.weights, slot).view(-1, spec.row_width)
            masters = None if store.masters is None else store.part(store.masters, slot).view_as(weights)
            if rows is None:
                own = store.part(grad, slot).view_as(weights)
                update_rows(options, weights, masters, own, sums, step, scaling, listed=False)
                continue
            with taken(rows, weights, masters, sums) as (touched, their_masters, their_sums):
                update_rows(options, touched, their_masters, grad, their_sums, step, scaling, listed=True)
        return ()
