"""Which gradients the coming update is made of, and where each of them is."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from distopt.plan import ParamSpec
from distopt.runtime.bucket import Bucket
from distopt.runtime.gradients import LocalGradients
from distopt.runtime.hyper import Hyper
from distopt.runtime.kept import gradients_of
from distopt.runtime.site import Site


class Window:
    """The micro-batches of one update; without `accumulate`, one. A mask has a flag per parameter."""

    def __init__(
        self, site: Site, params: Sequence[Tensor], specs: Sequence[ParamSpec], buckets: Sequence[Bucket]
    ) -> None:
        self.site, self.params, self.specs, self.buckets = site, params, specs, buckets
        self.optimized = [bucket for bucket in buckets if bucket.updater is not None]
        self.shared_buckets = sum(not bucket.plan.local for bucket in buckets)
        self.schedule = list(range(self.shared_buckets))
        """The order in which all ranks reduce the buckets: that in which the last backward filled them."""
        self.bucket_of = [0] * len(params)
        self.consumed = self._mask()
        for position, bucket in enumerate(buckets):
            self.consumed[bucket.indices] = bucket.plan.consumed
            for index in bucket.members:
                self.bucket_of[index] = position
        self.own = np.array([spec.local for spec in specs], bool)
        """Each rank has its own, which the others do not know of."""
        self.shared = np.flatnonzero(~self.own)
        self.in_optimizer = np.array([spec.optimizer is not None for spec in specs], bool)
        reason = " and ".join(site.policy.consumers) or "precision.loss_scale"
        names = [spec.name for spec in specs]
        self.gradients = LocalGradients(
            params, names, self.consumed.tolist(), self.in_optimizer.tolist(), reason
        )
        self.reductions = 0
        self.bad_batch = False
        """One of weight 0, which may have put NaNs in the buffers, has run since they were synced."""
        self.restart()

    def _mask(self) -> np.ndarray:
        return np.zeros(len(self.params), bool)

    def restart(self) -> None:
        """Begin the next window."""
        self.micro_batches = 0
        self.earlier_weight = 0.0
        """Of this rank's micro-batches before the current one."""
        self.used = self._mask()
        """Has a gradient, from any rank, in the reduced total."""
        self.used_earlier = self._mask()
        self.folded = self._mask()
        """Has a gradient in this rank's local window."""
        self.earlier_max_norm: float | None = None
        self.settled: tuple[Hyper, float] | None = None
        """The hyperparameters and weight of an update that began during backward, and cannot change now."""
        for bucket in self.buckets:
            bucket.reducer.reset()
        self._next_micro_batch()

    def _next_micro_batch(self) -> None:
        self.contributed = self._mask()
        """This rank's current micro-batch is in the reduced total."""
        self.unsent = self.folded.copy()
        """This rank's local window is not."""
        self.bystander = False
        self.gradients.restart()

    @property
    def closing(self) -> bool:
        return self.micro_batches + 1 >= self.site.policy.steps[self.site.rank]

    @property
    def reduces(self) -> bool:
        """Whether the current micro-batch is reduced, rather than added to the local window."""
        return self.closing or not self.site.policy.local_window

    @property
    def weight(self) -> float:
        return self.earlier_weight + self.gradients.weight

    @property
    def max_norm(self) -> float | None:
        """The tightest limit that `clip_grad_norm_` has left to the update."""
        limits = (self.earlier_max_norm, self.gradients.max_norm)
        return min((limit for limit in limits if limit is not None), default=None)

    @property
    def is_open(self) -> bool:
        return bool(self.micro_batches or self.gradients.weight or self.settled)

    def apart(self) -> np.ndarray:
        """The parameters that this update moves by this rank's gradient alone."""
        return (
            self.own | self.in_optimizer if self.site.chain.keeps_local(self.site.update_count) else self.own
        )

    def merge(self, own: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """A mask that has the ranks' common flags, but this rank's own where it is `apart`."""
        merged = own.copy()
        merged[self.shared] = shared
        return np.where(self.apart(), own, merged)

    def end_micro_batch(self) -> None:
        """Keep the current micro-batch for the update, whatever happens to `.grad` from here on."""
        gradients = self.gradients
        if self.site.policy.local_window:
            for bucket in self.buckets:
                grads = [gradients.take(index) for index in bucket.members]
                had = np.array([grad is not None for grad in grads]) | gradients.zeroed[bucket.indices]
                if gradients.weight and had.any():
                    bucket.reducer.fold(grads, gradients.weight)
                    self.folded[bucket.indices] |= had
            gradients.cover(self.folded & gradients.present)
        else:
            for bucket in self.buckets:
                bucket.reducer.commit()
            self.used_earlier = self.used.copy()
        self.earlier_weight += gradients.weight
        self.earlier_max_norm = self.max_norm
        self.micro_batches += 1
        self._next_micro_batch()

    def drop(self, mask: np.ndarray) -> None:
        """Take all ranks' current micro-batch out of the reduced total of these parameters."""
        self.reductions += 1
        for bucket in self.buckets:
            bucket.reducer.drop(mask[bucket.indices])
        self.used = np.where(mask, self.used_earlier, self.used)
        self.contributed &= ~mask
        self.unsent |= mask & self.folded

    def discard_micro_batch(self) -> None:
        self.drop(~self._mask())
        self.gradients.discard()

    def kept_mask(self) -> np.ndarray:
        """The optimizer's parameters that have a kept `.grad` now."""
        mask = self._mask()
        mask[[index for index in self.gradients.kept if self.params[index].grad is not None]] = True
        return mask & self.in_optimizer

    def publish(self, bucket: Bucket) -> None:
        """Put a bucket's average into `.grad`."""
        for index, grad in zip(
            bucket.members, bucket.reducer.publish(self.used[bucket.indices]), strict=True
        ):
            self.gradients.publish(index, grad)

    def adopt_kept(self) -> None:
        """Let the update use the kept gradients as they are now."""
        for bucket in self.optimized:
            if not bucket.plan.consumed:
                grads = gradients_of(bucket.params)
                bucket.reducer.adopt(grads)
                self.used[bucket.indices] = [grad is not None for grad in grads]
                if bucket.reducer.edited:
                    for index, grad in zip(bucket.members, grads, strict=True):
                        self.gradients.publish(index, grad)
