"""A bucket of `RowWiseAdagrad`. The plan cuts it between rows, and a rank keeps a sum for each of its own."""

from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor

from distopt.functional.rules import RowWiseAdagradRule
from distopt.kernels.coded import Column
from distopt.kernels.interface import RowWiseOptions
from distopt.kernels.rowwise import row_width, update_rows
from distopt.kernels.touched import taken
from distopt.meta import STAGE_STATE
from distopt.runtime.buckets.optimizer_kernel import KernelBucketOptimizer
from distopt.runtime.buckets.sparse import held_rows
from distopt.runtime.buckets.store import Store
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.hyperparams import Hyperparams, UpdateArgs
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.shard import Extent


class RowStore(Store):
    """The optimizer's tensor has the sums of the held rows of each slot, one slot after another."""

    def dtype_of(self, name: str) -> torch.dtype:
        return self.stage_dtypes.get(name, torch.promote_types(self.dtype, torch.float32))

    @cached_property
    def _rows(self) -> list[tuple[ParamAdapter, Extent]]:
        found: list[tuple[ParamAdapter, Extent]] = []
        for slot, adapter in enumerate(self.adapters):
            shape, extent = RowWiseAdagradRule().state_shape(adapter.shape), self.extent(slot)
            rows, width = (
                ParamAdapter(torch.empty(shape, device="meta"), adapter.shared),
                row_width(adapter.shape) or 1,
            )
            found.append((rows, Extent(extent.start // width, extent.stop // width, shape, rows.strides)))
        return found

    @cached_property
    def _offsets(self) -> list[int]:
        return list(accumulate((extent.stop - extent.start for _, extent in self._rows), initial=0))

    def _new_state(self, name: str) -> Column:
        return Column(torch.zeros(self._offsets[-1], dtype=self.dtype_of(name), device=self.device))

    def _column(self, name: str, slot: int) -> Column:
        if name in self.stage_dtypes:
            return super()._column(name, slot)
        return self.of_optimizer[name][self._offsets[slot] : self._offsets[slot + 1]]

    def geometry(self, name: str, slot: int) -> tuple[ParamAdapter, Extent]:
        return super().geometry(name, slot) if name in STAGE_STATE else self._rows[slot]


class RowWiseOptimizer(KernelBucketOptimizer):
    """It keeps the counts and the state as its base does, and uses no kernel."""

    def takes_factors(self, grad: Tensor) -> bool:
        return False

    def takes_addends(self, hyper: Hyperparams, count: int) -> bool:
        return False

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
