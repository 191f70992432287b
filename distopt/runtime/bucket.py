"""One bucket at run time: its weights, its gradient and its state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from distopt.kernels.interface import Kernel
from distopt.plan import BucketPlan, ParamSpec
from distopt.runtime.dense import DenseReducer
from distopt.runtime.foreign import ForeignUpdater
from distopt.runtime.hyper import Order
from distopt.runtime.memory import Form
from distopt.runtime.phases import phase
from distopt.runtime.reducer import Reducer
from distopt.runtime.site import Site
from distopt.runtime.sparse import RowGather, RowReducer, RowUpdater
from distopt.runtime.updater import FlatUpdater, Updater
from distopt.runtime.weights import FlatWeights
from distopt.transport import Pending


class Bucket:
    """Without an optimizer it only averages gradients. Without a kernel, its optimizer is an unknown one."""

    def __init__(
        self,
        plan: BucketPlan,
        params: Sequence[Tensor],
        specs: Sequence[ParamSpec],
        site: Site,
        kernel: Kernel | None,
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
        if plan.optimizer is not None:
            self.weights = FlatWeights(plan, self.params, forms, names)
            common = (plan, self.specs, forms, self.weights.flat, site)
            if kernel is None:
                self.updater = ForeignUpdater(*common, self.params)
            else:
                self.updater = (RowUpdater if plan.sparse else FlatUpdater)(*common, kernel)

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

    def gather(self, grad: Tensor | None, used: np.ndarray) -> Pending:
        """Start to fetch the owners' new weights."""
        if not self.plan.sharded or grad is None or not used.any():
            return Pending()
        assert self.weights is not None
        what = self.site.during(f"the new weights of {self.label}")
        with self.site.waiting(), phase("gather"):
            if self.plan.sparse and self.specs[0].rows_only:
                return RowGather(self.plan, self.weights.homes[0], grad, self.site.transport, what)
            return self.site.transport.gather(self.weights.flat, self.plan.cuts, what)
