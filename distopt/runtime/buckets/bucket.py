"""One bucket at run time: it reduces a gradient, updates its range, and gathers the others' new weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from distopt._compat.tensors import scale_each
from distopt.plan import BucketPlan, ParamSpec
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.buckets.optimizer import BucketOptimizer, Updated
from distopt.runtime.buckets.reduce_dense import DenseReducer
from distopt.runtime.buckets.reducer import Reducer, ReduceScale, Unsummed
from distopt.runtime.buckets.sparse import RowReducer, gather_rows
from distopt.runtime.buckets.store import Weights, own_range
from distopt.runtime.core import bits, noise
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.core.profiling import phase
from distopt.transport import Pending, Steps


class Bucket:
    """This one only averages gradients: its parameters are trainable, but in no optimizer.

    A bucket belongs to the worker from when a task for it is submitted until that is waited for. The
    reducer passes back earlier: an update is given its gradient, and does not look at the reducer.
    """

    dense_reducer: type[DenseReducer] = DenseReducer

    def __init__(
        self,
        plan: BucketPlan,
        adapters: Sequence[ParamAdapter],
        specs: Sequence[ParamSpec],
        context: RankContext,
    ) -> None:
        self.plan, self.adapters, self.specs, self.context = plan, adapters, specs, context
        self.params = [adapter.param for adapter in adapters]
        self.holders, self._has_dtensors = context.holders(plan.spread), any(s.dtensor for s in specs)
        self.all_slots = bits.first(len(specs))
        self.nbytes = plan.nbytes
        self.label = f"the bucket of {specs[0].name}"
        self.reducer: Reducer = (RowReducer if plan.sparse else self.dense_reducer)(
            plan, adapters, context, self.label
        )

    def place(self, position: int, first: int, norm_positions: np.ndarray) -> None:
        """Take a position among a program's buckets, and the numbers from `first` on among its parameters."""
        self.position, self.norm_positions = position, norm_positions
        self.members = slice(first, first + len(self.params))
        self.mask = self.all_slots << first

    def own_parts(self, grads: list[Any]) -> list[Any]:
        """The parameters' gradients as plain tensors. For the model's threads, since it may communicate."""
        if not self._has_dtensors:
            return grads
        pairs = zip(self.adapters, grads, strict=True)
        return [grad if grad is None else adapter.own_part(grad) for adapter, grad in pairs]

    def as_gradients(self, parts: list[Any]) -> list[Any]:
        """The other way."""
        if not self._has_dtensors:
            return parts
        pairs = zip(self.adapters, parts, strict=True)
        return [part if part is None else adapter.as_gradient(part) for adapter, part in pairs]

    def release_gradient(self) -> None:
        self.reducer.release()

    def release_all(self) -> None:
        """Between two windows: hold no memory but the weights' and the state's."""
        self.release_gradient()
        self.reducer.release_all()

    def slots_of(self, params: Bits) -> Bits:
        return params >> self.members.start & self.all_slots

    def params_of(self, slots: Bits) -> Bits:
        return slots << self.members.start


class OptimizedBucket(Bucket):
    """A bucket with flat parameters and an optimizer. A stage may hand over a subclass."""

    weights: type[Weights] = Weights

    def __init__(
        self, flat_params: FlatParams, optimizer: BucketOptimizer, kernel_writes_copies: bool
    ) -> None:
        super().__init__(flat_params.plan, flat_params.adapters, optimizer.specs, optimizer.context)
        self.flat_params, self.optimizer, self.store = flat_params, optimizer, optimizer.store
        self.dormant = self.plan.frozen
        """No rank has ever had a gradient for it."""
        self._transforms = self.context.chain.transforms
        self._kernel_writes_copies = kernel_writes_copies
        self._expected: Callable[[], Pending] | None = None
        if (shared := flat_params.shared_weights) is not None:
            self._copies = [other[self.store.start : self.store.stop] for other in shared.others]

    def bump_version(self, used: Bits) -> None:
        """Let autograd raise if a backward still needs the old value of a weight that is about to change."""
        changing = self.params if used == self.all_slots else list(bits.pick(self.params, used))
        torch.autograd.graph.increment_version(changing)

    def prepare(self, used: Bits) -> None:
        """In `step()`, before the first bucket's update."""
        self.bump_version(used)

    def updating(self, grad: Tensor | Unsummed | None, used: Bits, args: UpdateArgs) -> Steps[list[Updated]]:
        """There is more than one step if its optimizer `pauses`."""
        if args.factors:
            grad, args = self._with_own_factors(cast(Tensor | None, grad), used, args)
        if isinstance(grad, Tensor) and grad.dtype == torch.float64 and args.coefficient is not None:
            grad = self._spoilable(grad)  # No kernel takes a factor with that many digits.
        if self._transforms and isinstance(grad, Tensor):
            grad = self._transform(grad, used, args)
            args = replace(args, coefficient=None)
        return (yield from self.optimizer.apply(grad, used, args))

    def _spoilable(self, grad: Tensor) -> Tensor:
        return grad if self.optimizer.may_spoil or not self.plan.consumed else grad.clone()

    def _with_own_factors(
        self, grad: Tensor | None, used: Bits, args: UpdateArgs
    ) -> tuple[Tensor | None, UpdateArgs]:
        own = [(slots, factor) for params, factor in args.factors if (slots := self.slots_of(params) & used)]
        if grad is None or len(own) <= 1:
            return grad, replace(args, coefficient=own[0][1] if own else None, factors=())
        if self.optimizer.takes_factors(grad) and not self._transforms:
            return grad, replace(args, factors=own)
        grad = self._spoilable(grad)
        for slots, factor in own:
            scale_each([self.store.part(grad, slot) for slot in bits.members(slots)], factor)
        return grad, replace(args, factors=())

    def overwrite_gradient(self, slot: int, whole: Tensor) -> None:
        """Take this rank's part of a consumed gradient back."""
        if isinstance(self.reducer, RowReducer):
            self.reducer.overwrite(whole.to(self.context.device))
            return
        for total in self.reducer.editable(self.all_slots):
            self.store.part(total, slot).copy_(own_range(self.adapters[slot], self.store.extent(slot), whole))

    def counts_in_norm(self, solo: bool) -> bool:
        return self.plan.local or (self.holders.counts_alone if solo else self.holders.counts)

    def release_gradient(self) -> None:
        super().release_gradient()
        self.optimizer.forget_gradients()

    def takes_unsummed(self, scale: ReduceScale, args: UpdateArgs) -> bool:
        edited = self._transforms or args.edits
        return not edited and self.optimizer.takes_addends(args.hyper, scale.contributors)

    def _transform(self, grad: Tensor, used: Bits, args: UpdateArgs) -> Tensor:
        store = self.store
        # `.grad` stays the plain average, on every rank.
        grad = grad.to(store.dtype, copy=not self.optimizer.may_spoil)
        args.scale(grad)
        part = self.holders.members[0] if self.plan.spread else None
        with self.context.noise.keyed([noise.TORCH]) as seed:
            for slot in bits.members(used):
                if store.extent(slot).stop:
                    name, view = self.specs[slot].name, self.adapters[slot].view
                    weight, own = (view(store.part(flat, slot)) for flat in (store.weights, grad))
                    seed(args.step, name, self.context.rank if self.plan.local else part)
                    for transform in self._transforms:
                        transform(name, weight, own)
        return grad

    def _new_weights(self, step: int) -> str:
        return f"the new weights of {self.label} in step {step}"

    def expect(self, grad: Tensor | None, used: Bits, step: int) -> None:
        """Let the others' new weights arrive ahead of this rank's update, if that leaves them alone."""
        plain = not (self.plan.sparse or self.flat_params.shared_weights)
        if plain and self.store.partial and grad is not None and used:
            self._expected = self._expect(self._new_weights(step))

    def _expect(self, what: str) -> Callable[[], Pending]:
        return self.holders.transport.expect(self.flat_params.flat, self.plan.cuts, what)

    def _send(self, start: Callable[[], Pending], used: Bits, args: UpdateArgs) -> Pending:
        return start()

    def rehearse_gather(self, what: str) -> None:
        """Collective. Send zeros the way that `gather` will send weights, which may still differ by rank."""
        zeros = torch.zeros_like(self.flat_params.flat)
        self.holders.transport.gather(zeros, self.plan.cuts, what).wait()

    def gather_now(self, what: str) -> None:
        """Collective. Fetch all of the owners' weights, outside an update."""
        if self.plan.sharded:
            with self.context.waiting():
                self.holders.transport.gather(self.flat_params.flat, self.plan.cuts, what).wait()

    def gather(self, grad: Tensor | None, used: Bits, args: UpdateArgs) -> Pending | None:
        """Start to fetch the owners' new weights. In shared memory, owners write them, and signal."""
        if not self.plan.sharded or grad is None or not used:
            return None
        what, transport = self._new_weights(args.step), self.holders.transport
        with phase("gather"):
            if (shared := self.flat_params.shared_weights) is not None:
                if not (self._kernel_writes_copies and used == self.all_slots):
                    for other in self._copies:
                        other.copy_(self.store.weights)
                # If no rank needs a bucket before all are done, one signal serves for all.
                return shared.signal_late(what) if self.context.schedule.at_once else shared.signal(what)
            expected, self._expected = self._expected, None
            with self.context.waiting():
                if not self.plan.sparse:
                    return self._send(expected or self._expect(what), used, args)
                if self.specs[0].rows_only:
                    return gather_rows(self.plan, self.flat_params.view(0), grad, transport, what)
                return transport.gather(self.flat_params.flat, self.plan.cuts, what)
