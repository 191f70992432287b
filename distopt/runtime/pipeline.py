"""The steps of one optimizer: backward, clip, update, gather."""

import contextlib
import math
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from distopt._compat.tensors import scale_each
from distopt.errors import DistoptError
from distopt.plan import Plan
from distopt.runtime import replica
from distopt.runtime.apply import apply
from distopt.runtime.assembly import Assembly
from distopt.runtime.bucket import Bucket
from distopt.runtime.feeds import CommHook, DDPFeed, Feed, ModuleFeed
from distopt.runtime.foreign import ForeignUpdater, Twin
from distopt.runtime.header import Op
from distopt.runtime.hyper import Hyper
from distopt.runtime.intake import INTO_FORWARD, TOO_LATE, Intake
from distopt.runtime.inventory import WRAPPED, Inventory
from distopt.runtime.kept import Touch
from distopt.runtime.pending import PendingWeights
from distopt.runtime.site import Site
from distopt.runtime.update import Outcome, Update, clip_coefficient
from distopt.runtime.weighted import weighted_backward
from distopt.runtime.weights import share_weights
from distopt.runtime.window import Window


class Pipeline:
    def __init__(
        self, site: Site, inventory: Inventory, assembly: Assembly, plan: Plan, comm_hook: CommHook | None
    ) -> None:
        self.site, self.inventory, self.assembly, self.comm_hook = site, inventory, assembly, comm_hook
        self.model = inventory.module
        # DDP syncs the buffers itself, in forward.
        self.buffers = replica.Buffers(torch.nn.Module() if inventory.ddp else self.model)
        self.buckets: list[Bucket] = []
        self.twins: list[Twin] = []
        self.feed: Feed | None = None
        self.hyper: Hyper | None = None
        self.outcome = Outcome(None, 0, self.reported_scale())
        self._unlearnt: Outcome | None = None
        self._clipped: Update | None = None
        self._buffer_source = 0
        self._hooked: set[int] = set()
        self.build(plan)

    @property
    def update_count(self) -> int:
        return self.site.update_count

    def build(self, plan: Plan) -> list[Bucket]:
        """Set up the buckets and hooks of a plan. Buckets that are there already stay; returns the others."""
        site, inventory = self.site, self.inventory
        params, specs = inventory.params, inventory.specs
        existing = {bucket.plan: bucket for bucket in self.buckets}
        self.plan, self.buckets, new = plan, [], []
        # A user's comm hook need not wait for the other ranks, which may then still be using their weights.
        shared = share_weights(site, [b for b in plan._buckets if b not in existing and not self.comm_hook])
        for layout in plan._buckets:
            if layout not in existing:
                kernel = None
                if layout.optimizer is not None and specs[layout.slots[0].param].states is not None:
                    kernel = self.assembly.kernel(inventory.optimizers[layout.optimizer], layout.dtype)
                new.append(Bucket(layout, params, specs, site, kernel, shared.get(layout)))
            self.buckets.append(existing.get(layout) or new[-1])
        self._assign_twins(new)
        earlier = None
        if self.feed is not None:
            self.feed.close()
            earlier = self.window.gradients
        self.window: Window = Window(site, params, specs, self.buckets)
        if earlier is not None:
            self.window.gradients.take_over(earlier)
        self.intake = Intake(self.window, self.settle, self._prepare, inventory.ddp is not None)
        self.feed = (
            DDPFeed(self.intake, inventory.ddp, self.comm_hook) if inventory.ddp else ModuleFeed(self.intake)
        )
        self.pending = PendingWeights(site.lane, self.model, params, inventory.ddp)
        self._hooked = set(map(id, params))
        WRAPPED.update(self._hooked)
        return new

    def _assign_twins(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            if isinstance(bucket.updater, ForeignUpdater):
                assert bucket.plan.optimizer is not None
                original = self.inventory.optimizers[bucket.plan.optimizer]
                twin = next((twin for twin in self.twins if twin.original is original), None)
                if twin is None or self.assembly.apart:
                    twin = Twin(original, like=twin)
                    self.twins.append(twin)
                twin.members.append(bucket.updater)
                bucket.updater.twin = twin
        for twin in self.twins:
            owner = self.inventory.optimizers.index(twin.original)
            twin.groups = [group for group, other in enumerate(self.inventory.owners) if other == owner]

    def _prepare(self) -> Hyper:
        inventory = self.inventory
        if [len(group["params"]) for group in inventory.groups] != inventory.sizes:
            raise DistoptError(
                "Parameters or groups were added to or removed from `param_groups` directly. "
                "Add them with add_param_group(); to stop training one, freeze it."
            )
        strayed = [bucket.weights for bucket in self.buckets if bucket.weights and bucket.weights.strayed()]
        if strayed and self.feed is not None:
            self.feed.require_attached()
        for weights in strayed:
            weights.reclaim()
        self.hyper = Hyper(inventory.groups, inventory.rules, self.hyper)
        return self.hyper

    def synchronize(self) -> None:
        """Wait until the weights and the state are those of the last update."""
        self.site.require_working()
        self.intake.recover()
        if self.intake.round is None:
            self.pending.wait_for_all()
        if self.window.settled is None:
            for twin in self.twins:
                twin.write_back(self.inventory.groups)

    def settle(self) -> None:
        """`synchronize`, and let the stages learn how the last update went."""
        self.synchronize()
        self._learn()

    def _learn(self) -> None:
        outcome, self._unlearnt = self._unlearnt, None
        if outcome is not None:
            self.site.update_count += outcome.applied
            for stage in self.site.chain.stages:
                stage.learn(outcome)

    def reported_scale(self) -> float | None:
        return self.site.chain.loss_scale() if self.site.policy.loss_scaled else None

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        self.site.require_working()
        assert self.feed is not None
        syncing, self.intake.syncing = self.intake.syncing, False
        try:
            with self.feed.no_sync():
                yield
        finally:
            self.intake.syncing = syncing

    def backward(self, loss: Tensor, weight: float) -> None:
        self.settle()
        assert self.feed is not None
        weighted_backward(self.feed, loss, weight)

    def _inspect(self) -> None:
        self.settle()
        gradients = self.window.gradients
        gradients.inspect_outside_backward()
        if gradients.by_hand and self.site.policy.loss_scaled:
            raise DistoptError(
                "`precision.loss_scale` is on, but a `.grad` was set without it. "
                "Call optimizer.backward(loss)."
            )
        if not gradients.ran and not gradients.by_hand:
            self.inventory.require_same_parameters()

    def clip(self, max_norm: float) -> Tensor:
        if self.site.policy.early:
            raise DistoptError(f"clip_grad_norm_() comes too late: {TOO_LATE}. To clip, {INTO_FORWARD}.")
        self._inspect()
        site, window = self.site, self.window
        gradients, kept = window.gradients, not window.consumed.any()
        earlier = window.max_norm
        if not kept:
            gradients.max_norm = max_norm if gradients.max_norm is None else min(max_norm, gradients.max_norm)
        if not window.closing:
            return torch.full((), math.nan, device=site.device)
        update = Update(window, self.intake.meet(Op.CLIP).weight)
        with site.all_or_nothing():
            if update.weight:
                window.adopt_kept()
            update.clip(max_norm)
        assert update.coefficient is not None
        if kept and update.weight:
            grads = (param.grad for bucket in window.optimized for param in bucket.params)
            scale_each([grad for grad in grads if grad is not None], update.coefficient)
        norm = update.measure().to(self._norm_dtype(), copy=True)
        if kept and self._clipped is not None and self._clipped.reductions == update.reductions:
            update.include(self._clipped)
        self._clipped = update
        # As in torch, a second call sees what the first has left.
        return norm if earlier is None else norm.mul_(clip_coefficient(norm, earlier))

    def _norm_dtype(self) -> torch.dtype:
        wide = any(bucket.plan.dtype == "float64" for bucket in self.window.optimized)
        return torch.float64 if wide else torch.float32

    def step(self, flush: bool = False) -> None:
        self._inspect()
        site, window = self.site, self.window
        if not (flush or window.closing):
            if window.reduces:
                self.intake.meet(Op.MICRO_STEP)
            window.end_micro_batch()
            self.outcome = Outcome(None, site.update_count, self.reported_scale())
            self.outcome.wait_s = site.waiting.take()
            return
        complaint = self.intake.too_late(self.inventory.groups)
        hyper = window.settled[0] if window.settled else self._prepare()
        opening = self.intake.meet(Op.UPDATE, hyper, self.buffers.describe())
        with site.all_or_nothing():
            update = self._decide(window.settled[1] if window.settled else opening.weight, opening.max_norm())
            self._buffer_source = int(np.argmax(opening.rows["standing"]))
            if not update.local:
                self._sync_buffers()
            tickets = apply(update, hyper)
        if (
            not update.weight
            and not window.gradients.ran
            and window.gradients.leftovers.look(True) is Touch.EDITED
        ):
            warnings.warn(
                "No rank ran backward, so step() made no update, although a `.grad` was written in place. "
                "To step on gradients of your own, assign them: param.grad = tensor.",
                stacklevel=2,
            )
        clipped, self._clipped = self._clipped, None
        if clipped is not None and clipped.reductions == update.reductions and not window.consumed.any():
            update.include(clipped)
        self.outcome = outcome = Outcome(update, site.update_count, self.reported_scale(), flush)
        self._unlearnt = outcome if update.weight else None
        window.restart()
        self.pending.guard(tickets)
        if site.timing != "forward":
            self.synchronize()
        self._follow(outcome)
        outcome.wait_s = site.waiting.take()
        if complaint is not None:
            raise DistoptError(complaint)

    def _decide(self, weight: float, max_norm: float | None) -> Update:
        window, clipped = self.window, self._clipped
        update = Update(window, weight)
        if weight:
            window.adopt_kept()
            if clipped is not None and window.consumed[window.in_optimizer].all():
                update.reuse(clipped)
            for stage in self.site.chain.stages:
                stage.before_update(update)
            if max_norm is not None:
                update.clip(max_norm)
        return update

    def _sync_buffers(self) -> None:
        buffers = list(self.buffers.named().values())
        replica.broadcast(self.site, buffers, self._buffer_source, self.site.during("the buffers"))
        self.window.bad_batch = False

    def _follow(self, outcome: Outcome) -> None:
        followers = [stage for stage in self.site.chain.stages if stage.follows_update]
        if followers or self.site.device.type == "cpu":
            self._learn()
        for stage in followers:
            stage.after_update(self, outcome)

    def average_weights(self) -> None:
        self.synchronize()
        with self.site.all_or_nothing():
            replica.average_weights(self.site, self.buckets)
            self._sync_buffers()

    def meet(self, op: Op) -> None:
        """Begin a collective call that has nothing to do with gradients."""
        self.settle()
        self.intake.meet(op)

    def check_replicas(self) -> None:
        self.meet(Op.CHECK)
        with self.site.all_or_nothing():
            error = replica.compare_weights(self.site, self.inventory.shared_parameters())
        if error is not None:
            raise error

    def close(self) -> None:
        site = self.site
        if site.closed:
            return
        try:
            if self.intake.round is not None:
                site.fail(DistoptError("the optimizer was closed during backward"))
            if site.failure is None:
                self.pending.wait_for_all()
        finally:
            site.close()
            self.pending.release_all()
            for bucket in self.buckets if site.failure is not None else ():
                if bucket.weights is not None:
                    bucket.weights.withdraw()  # A slow owner may not have heard of the failure yet.
            assert self.feed is not None
            self.feed.close()
            self.window.gradients.release()
            WRAPPED.difference_update(self._hooked)
            self.buckets, self.twins, self._clipped = [], [], None
            del self.window, self.intake, self.feed, self.pending
