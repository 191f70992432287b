"""One bucket at run time: its weights, its gradient and its state."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from distopt.kernels.interface import Kernel
from distopt.plan import BucketPlan, ParamSpec
from distopt.runtime.dense import DenseReducer
from distopt.runtime.flat import FlatUpdater
from distopt.runtime.foreign import ForeignUpdater
from distopt.runtime.hyper import Order
from distopt.runtime.memory import Form
from distopt.runtime.phases import phase
from distopt.runtime.reducer import Reducer, Terms
from distopt.runtime.site import Site
from distopt.runtime.sparse import RowGather, RowReducer, RowUpdater
from distopt.runtime.updater import Updater
from distopt.runtime.weights import FlatWeights
from distopt.transport import Pending, Replicas, SharedMemory


class Bucket:
    """Without an optimizer it only averages gradients. Without a kernel, its optimizer is an unknown one."""

    def __init__(
        self,
        plan: BucketPlan,
        params: Sequence[Tensor],
        specs: Sequence[ParamSpec],
        site: Site,
        kernel: Kernel | None,
        shared: Replicas | None,
    ) -> None:
        self.plan, self.site = plan, site
        self.members = [slot.param for slot in plan.slots]
        self.indices = np.array(self.members)
        self.params = [params[index] for index in self.members]
        self.specs = [specs[index] for index in self.members]
        self.forms = forms = [Form(param) for param in self.params]
        names = [spec.name for spec in self.specs]
        self.label = f"the bucket of {names[0]}"
        self.reducer: Reducer = (RowReducer if plan.sparse else DenseReducer)(plan, forms, site, self.label)
        self.dormant = plan.frozen
        """No rank has ever had a gradient for it."""
        self.weights: FlatWeights | None = None
        self.updater: Updater | None = None
        self._expected: Callable[[], Pending] | None = None
        # A rank that updates in step() expects its weights to stay as they are until then.
        together = site.policy.gathers_early or not site.policy.early
        self._written_by_kernel = bool(shared and kernel and kernel.fuses and together)
        if plan.optimizer is not None:
            self.weights = FlatWeights(plan, self.params, forms, names, shared)
            common = (plan, self.specs, forms, self.weights.flat, site)
            if kernel is None:
                self.updater = ForeignUpdater(*common, self.params)
            else:
                copies = self.weights.others if self._written_by_kernel else []
                self.updater = (RowUpdater if plan.sparse else FlatUpdater)(*common, kernel, copies)

    def touch(self, used: np.ndarray) -> None:
        """Let autograd raise if a backward still needs the old value of a weight that is about to change."""
        if self.updater is not None:
            changing = self.params if used.all() else [self.params[slot] for slot in np.flatnonzero(used)]
            torch.autograd.graph.increment_version(changing)

    def update(self, grad: Tensor | None, used: np.ndarray, order: Order) -> None:
        if self.updater is None:
            return
        with phase("update"):
            if self.site.chain.transforms and grad is not None:
                grad = self._transform(self.updater, grad, used, order)
                order = replace(order, coefficient=None)
            self.updater.apply(grad, used, order)

    def reduce_into_update(
        self, grads: Sequence[Tensor | None], unsent: np.ndarray, terms: Terms, used: np.ndarray, order: Order
    ) -> bool:
        """Reduce and update in one pass over memory. False, with nothing done, where that is not possible."""
        reducer, updater = self.reducer, self.updater
        if not (
            isinstance(reducer, DenseReducer)
            and isinstance(updater, FlatUpdater)
            and not self.site.chain.transforms
            and used.any()
            and reducer.can_scatter(terms)
            and updater.takes_addends(order.hyper, sum(map(bool, terms.masses)))
        ):
            return False
        updater.apply_sum(reducer.scatter(grads, unsent, terms), used, order)
        return True

    def _transform(self, updater: Updater, grad: Tensor, used: np.ndarray, order: Order) -> Tensor:
        # A kept `.grad` stays the plain average, on every rank.
        grad = grad.to(updater.dtype, copy=not self.plan.consumed)
        order.scale(grad)
        weights = updater.weights[updater.start : updater.stop]
        for slot in np.flatnonzero(used).tolist():
            if updater.extent(slot).stop:
                weight, own = (self.forms[slot].view(updater.part(flat, slot)) for flat in (weights, grad))
                for transform in self.site.chain.transforms:
                    transform(self.specs[slot].name, weight, own)
        return grad

    def _gathers(self, grad: Tensor | None, used: np.ndarray) -> bool:
        return self.plan.sharded and grad is not None and bool(used.any())

    def _new_weights(self) -> str:
        return self.site.during(f"the new weights of {self.label}")

    def expect(self, grad: Tensor | None, used: np.ndarray) -> bool:
        """Let the others' new weights arrive ahead of this rank's update. False if they must not."""
        if not self._gathers(grad, used):
            return True
        assert self.weights is not None and self.updater is not None
        if self.plan.sparse or self.weights.others or not self.updater.partial:
            return False
        self._expected = self.site.transport.expect(self.weights.flat, self.plan.cuts, self._new_weights())
        return True

    def gather(self, grad: Tensor | None, used: np.ndarray) -> Pending:
        """Start to fetch the owners' new weights."""
        if not self._gathers(grad, used):
            return Pending()
        assert self.weights is not None and grad is not None
        what, expected, self._expected = self._new_weights(), self._expected, None
        with self.site.waiting(), phase("gather"):
            if expected is not None:
                return expected()
            if self.plan.sparse and self.specs[0].rows_only:
                return RowGather(self.plan, self.weights.homes[0], grad, self.site.transport, what)
            if self.weights.others:
                return self._hand_out(self.weights, used, what)
            return self.site.transport.gather(self.weights.flat, self.plan.cuts, what)

    def _hand_out(self, weights: FlatWeights, used: np.ndarray, what: str) -> Pending:
        transport, own = self.site.transport, slice(*self.plan.owned(self.site.rank))
        assert isinstance(transport, SharedMemory)
        for other in weights.others if not (self._written_by_kernel and used.all()) else ():
            other[own] = weights.flat[own]
        return transport.signal_late(what) if self.site.policy.gathers_early else transport.signal(what)
