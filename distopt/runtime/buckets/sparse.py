"""Tables with sparse gradients: only the rows that some rank touched travel, and only they are updated.

The ranks first agree on those rows, which then pass through the transport as a small dense bucket.
Their number decides the size of the messages, so on an accelerator this waits for the device.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from distopt.errors import DistoptError
from distopt.kernels.interface import Batch, Compact, is_zero
from distopt.kernels.touched import taken
from distopt.plan import BucketPlan
from distopt.runtime.buckets.norms import SquaredNorms
from distopt.runtime.buckets.optimizer_kernel import KernelBucketOptimizer
from distopt.runtime.buckets.reducer import Reducer, ReduceScale, Use
from distopt.runtime.buckets.store import Store
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.transport import Later, Pending, Spans, Transport


def as_rows(grad: Tensor) -> Tensor:
    """A gradient as a coalesced list of rows."""
    if not grad.is_sparse or grad.sparse_dim() != 1:
        return grad.to_dense().to_sparse(1)
    return grad.coalesce()


def _row_cuts(plan: BucketPlan, rows: Tensor, width: int) -> list[int]:
    """Where the owner changes in a sorted list of rows."""
    firsts = torch.tensor([-(-cut // width) for cut in plan.cuts], device=rows.device)
    return torch.searchsorted(rows, firsts).tolist()


class RowReducer(Reducer):
    """`total` is sparse. It lists the same rows on every rank; after a scatter, others' rows are zero."""

    def fold(self, grads: Sequence[Tensor | None], weight: float) -> None:
        if grads[0] is not None:
            added = as_rows(grads[0].to(self.sum_dtype)) * weight
            self._local_sum: Tensor = as_rows(self._local_sum + added) if self.folded else added
            self.folded = True

    def _own_rows(self, grad: Tensor | None, unsent: bool, scale: ReduceScale) -> Tensor:
        shape, device = self.adapters[0].shape, self.context.device
        own = torch.zeros((0, shape[1]), dtype=self.sum_dtype, device=device)
        own = _sparse(torch.zeros(0, dtype=torch.int64, device=device), own, shape)
        if grad is not None and scale.by_comm_hook:
            return as_rows(grad.to(self.sum_dtype))
        if grad is not None and scale.micro_batch_weight:
            own = own + as_rows(grad.to(self.sum_dtype)) * (scale.micro_batch_weight / scale.local_weight)
        if unsent and self.folded:
            own = own + self._local_sum / scale.local_weight
        return as_rows(own)

    def _all_rows(self, rows: Tensor, transport: Transport, what: str) -> Tensor:
        rank = transport.group.rank
        counts = rows.new_zeros(transport.group.size)
        counts[rank] = len(rows)
        transport.sum(counts, what)
        cuts = list(accumulate(counts.tolist(), initial=0))
        listed = rows.new_empty(cuts[-1])
        listed[cuts[rank] : cuts[rank + 1]] = rows
        transport.gather(listed, cuts, what).wait()
        return listed.unique()

    def reducing(
        self, grads: Sequence[Tensor | None], unsent: Bits, scale: ReduceScale, use: Use, lane: int
    ) -> Iterator[None]:
        own = self._own_rows(grads[0], bool(unsent), scale)
        rows, values, width = own.indices()[0], own.values(), own.shape[1]
        if scale.by_comm_hook:
            values = values * (len(scale.rank_weights) / scale.window_weight)
        else:
            what = f"the touched rows of {self.label} in step {scale.step}"
            mine, rows = rows, self._all_rows(rows, scale.transport, what)
            wire = torch.zeros((len(rows), width), dtype=self.wire, device=rows.device)
            wire[torch.searchsorted(rows, mine)] = values.to(self.wire)
            bounds = [0, len(rows)] if scale.solo else _row_cuts(self.plan, rows, width)
            cuts = [bound * width for bound in bounds]
            data = Spans.of(wire.view(-1))
            if self.plan.scatter:
                values = torch.zeros_like(wire, dtype=self.dtype)
                out = values.view(-1)[cuts[self.holders.position] : cuts[self.holders.position + 1]]
                yield from scale.transport.summing(data, cuts, scale.factors, out, what)
            else:
                yield from scale.transport.summing(data, cuts, scale.factors, None, what)
                values = wire
        mean = _sparse(rows, values.to(self.dtype) / scale.loss_scale, own.shape)
        if self.plan.consumed and self.total is not None:
            mean = mean + self.total * (self.total_weight / scale.window_weight)
        self.total, self.total_weight = as_rows(mean), scale.window_weight

    def result(self, weight: float) -> Tensor | None:
        total = super().result(weight)
        return None if total is None else as_rows(total)

    def publish(self, used: Bits) -> list[Tensor | None]:
        return [self.total if used else None]

    def adopt(self, grads: Sequence[Tensor | None]) -> None:
        self.total = None if grads[0] is None else as_rows(grads[0])

    def _values(self, total: Tensor, slots: Bits) -> list[Tensor]:
        self.total = as_rows(total)
        return [self.total.values()]

    def own_rows(self, total: Tensor, alone: bool) -> Tensor:
        """Those that this rank owns, or all if it has reduced them `alone`."""
        total = as_rows(total)
        if alone:
            return total
        bounds = _row_cuts(self.plan, total.indices()[0], total.shape[1])
        own = slice(bounds[self.holders.rank], bounds[self.holders.rank + 1])
        return _sparse(total.indices()[0][own], total.values()[own], total.shape)

    def overwrite(self, whole: Tensor) -> None:
        """The rows that were listed stay so, even if they are zero now."""
        assert self.total is not None
        rows = torch.cat([as_rows(one).indices()[0] for one in (self.total, whole)]).unique()
        self.total = _sparse(rows, whole[rows].to(self.dtype), whole.shape)

    def owned_parts(self, used: Bits, solo: bool) -> list[tuple[int, Tensor]]:
        if self.total is None or not used:
            return []
        values = self.own_rows(self.total, solo).values()
        return [(0, values.reshape(-1))] if len(values) else []

    def add_squares(self, squares: SquaredNorms, positions: np.ndarray, used: Bits, solo: bool) -> None:
        for slot, values in self.owned_parts(used, solo):
            squares.add_tensor(int(positions[slot]), values)


def _sparse(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=False)


def held_rows(grad: Tensor, store: Store) -> tuple[Tensor, Tensor]:
    """The touched rows that a store has state for, counted from its first, and their gradients."""
    rows, width = grad.indices()[0], grad.shape[1]
    mine = (rows >= store.start // width) & (rows < store.stop // width)
    return rows[mine] - store.start // width, grad.values()[mine]


class RowOptimizer(KernelBucketOptimizer):
    """Runs the dense kernel on a copy of the touched rows."""

    def _update(self, grad: Tensor, used: Bits, args: UpdateArgs) -> Iterable[None]:
        spec, store = self.specs[0], self.store
        options = args.hyper.options[spec.group]
        assert options is not None
        if self.context.chain.recipe(spec, self.context.rank) or args.hyper.trusts[spec.group]:
            options = replace(options, weight_decay=0.0)  # Only an excluded table gets this far.
        for name in ("weight_decay", "momentum"):
            if not is_zero(getattr(options, name, 0.0)):
                raise DistoptError(
                    f"{spec.name} has sparse gradients, and its {name} is no longer 0. "
                    "Keep it at 0 for that group."
                )
        self._begin(used)
        width = spec.shape[1]
        rows, values = held_rows(grad, store)
        if not len(rows):
            return ()
        held = [store.weights, store.masters, *(column.stored for column in store.of_optimizer.values())]
        tables = [
            None if flat is None else flat[: len(flat) // width * width].view(-1, width) for flat in held
        ]
        with taken(rows, *tables) as (weights, masters, *state):
            batch = Batch(
                params=[weights.view(-1)],
                grads=[values.to(store.dtype).view(-1)],
                state={name: [one.view(-1)] for name, one in zip(store.of_optimizer, state, strict=True)},
                steps=[self.steps[0]],
                masters=None if masters is None else [masters.view(-1)],
                scratch_grads=True,
                compact=Compact([0]) if self.plan.packed or self.plan.state_format else None,
            )
            self.kernel.update(options, batch, args.scaling(batch.grads[0]))
        return ()


def gather_rows(plan: BucketPlan, table: Tensor, grad: Tensor, transport: Transport, what: str) -> Pending:
    """Sends the new values of the touched rows from their owners, and writes them into the table."""
    rows, width = grad.indices()[0], table.shape[1]
    values, cuts = table[rows], [bound * width for bound in _row_cuts(plan, rows, width)]
    arrivals = transport.gather(values.view(-1), cuts, what)
    return Pending([arrivals, Later(lambda: table.index_put_((rows,), values))])
