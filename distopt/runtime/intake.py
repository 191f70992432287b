"""Follows each backward pass from its first gradient to its end, and sees that every gradient is reduced."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from distopt._compat.autograd import after_backward, version
from distopt.errors import DistoptError
from distopt.runtime.header import Op
from distopt.runtime.hyper import Hyper
from distopt.runtime.kept import Touch
from distopt.runtime.opening import Opening
from distopt.runtime.reducer import Terms
from distopt.runtime.round import Round
from distopt.runtime.site import Disagreement
from distopt.runtime.window import Window

TOO_LATE = "with `overlap: {into: backward}`, the update was made during backward"
INTO_FORWARD = "use `overlap: {into: forward}`"
_serial = itertools.count()


class Intake:
    """`settle` finishes the previous update. `prepare` readies the next, and reads its hyperparameters."""

    def __init__(
        self, window: Window, settle: Callable[[], None], prepare: Callable[[], Hyper], ddp: bool
    ) -> None:
        self.window, self.site, self.gradients = window, window.site, window.gradients
        self.settle, self.prepare, self.ddp = settle, prepare, ddp
        self.round: Round | None = None
        self.running: Callable[[], object | None] = _nothing
        """Gives None unless a backward pass is under way."""
        self.managed = False
        """That pass was started by `optimizer.backward`."""
        self.discarding = False
        """With weight 0."""
        self.join: Callable[[], object] | None = None
        """Set during another optimizer's `backward`, for if that reaches this model too."""
        self.syncing = True
        self._serial = next(_serial)
        self._passes = self._versions = 0
        self.at_end: Callable[[], None] = _nothing

    def require_open(self) -> None:
        if self.window.settled is not None:
            raise DistoptError(
                f"A second backward before step() comes too late: {TOO_LATE}. Run all but the last under "
                f"optimizer.no_sync(), or {INTO_FORWARD}."
            )

    def _weight_versions(self) -> int:
        return sum(sum(map(version, bucket.params)) for bucket in self.window.optimized)

    def too_late(self, groups: Sequence[Mapping[str, Any]]) -> str | None:
        """What was done between backward and `step()` that the update can no longer take into account."""
        window, gradients = self.window, self.gradients
        if window.settled is None:
            return None
        if (changed := window.settled[0].changed(groups)) is not None:
            what, remedy = f"The {changed} was changed", "Change it after step()"
        elif self._versions != self._weight_versions():
            what, remedy = "A weight was edited", "Edit it after step()"
        elif gradients.by_hand:
            what, remedy = "A `.grad` was set", "Add the term to the loss"
            for index in gradients.covers:
                gradients.take(index)
            gradients.cover()
        elif (gradients.cleared & window.contributed).any():
            what, remedy = "Gradients were cleared", "Leave out a batch with backward(loss, weight=0)"
        else:
            return None
        return f"{what} between backward and step(), but {TOO_LATE}. {remedy}, or {INTO_FORWARD}."

    @contextlib.contextmanager
    def weighted(self, weight: float, adds: bool = False) -> Iterator[float]:
        """Around a backward pass with a weight. Gives the factor for its gradients."""
        factor, undo = self.gradients.begin_weighted(weight, self.site.chain.loss_scale(), adds)
        self.window.bad_batch |= not weight
        self.managed, self.discarding, passes = True, not weight, self._passes
        try:
            yield factor
        except BaseException:
            if self._passes == passes:
                undo()
            elif self.running is not _nothing:
                # The peers are waiting, and a traceback may keep the pass alive for long.
                with contextlib.suppress(DistoptError):
                    self._abandon()
            raise
        finally:
            self.managed = self.discarding = False
            self.gradients.end_weighted()

    def begin(self, first: int) -> None:
        """A backward pass has reached its first parameter."""
        self.site.require_working()
        self.recover(first)
        if self.join is not None:
            self.join()
        if not self.managed:
            try:
                self.settle()
                self.require_open()
                if self.site.policy.loss_scaled:
                    raise DistoptError(
                        "`precision.loss_scale` is on, but loss.backward() does not scale the loss. "
                        "Call optimizer.backward(loss)."
                    )
            except DistoptError:
                self.gradients.reject(first)
                raise
            self.gradients.begin_plain(first)
        self.gradients.ran = self.gradients.unsent = True
        self._passes += 1
        # Models that share a pass end it in the order in which they were wrapped, the same on every rank.
        self.running = after_backward(self._end, self._serial)

    def open_round(self, hooked: bool = False) -> None:
        window = self.window
        hyper = self.prepare() if self.site.policy.early and window.closing else None
        with self.site.all_or_nothing():
            self.round = Round(window, Opening(window, Op.BACKWARD, self.ddp, hyper), hooked)

    def _end(self) -> None:
        self.running = _nothing
        self.at_end()
        with torch.no_grad():
            if self.round is None:
                self.gradients.cover()
            while self.round is not None:
                current, self.round = self.round, None
                if self._finish(current):
                    self.open_round()
            self.window.bystander = False

    def _finish(self, current: Round) -> bool:
        """Complete a round. True if some gradient came too late for it, and needs another."""
        window, gradients, site = self.window, self.gradients, self.site
        try:
            with site.all_or_nothing():
                gradients.scale_kept(site.chain.loss_scale())
                failed, latecomer = current.finish(), current.latecomer()
                if current.hyper is not None and latecomer is not None:
                    raise DistoptError(
                        f"{latecomer} got a second gradient in one backward, as a weight in several "
                        f"reentrant checkpoints does, but {TOO_LATE}. "
                        f"Pass use_reentrant=False, or {INTO_FORWARD}."
                    )
        except Disagreement:
            window.discard_micro_batch()
            raise
        gradients.kept_scale = 1.0
        if failed >= 0:
            window.discard_micro_batch()
            raise DistoptError(
                f"Backward raised an exception on {site.ranks([failed])}, so every rank has discarded this "
                "micro-batch. The optimizer is usable: go on with the next one."
            )
        if current.hyper is not None:
            window.settled = (current.hyper, current.opening.weight)
            self._versions = self._weight_versions()
        gradients.counted()
        gradients.touch, gradients.averaged = Touch.NONE, site.size > 1
        gradients.unsent = latecomer is not None
        if gradients.unsent:
            gradients.scale_kept(site.chain.loss_scale())
            for index, grad in current.late.items():
                gradients.give_back(index, grad)
        gradients.cover(window.used & window.consumed)
        return gradients.unsent and current.opening.op is Op.BACKWARD

    def recover(self, first: int = -1) -> None:
        """Tidy up after a backward pass that ended in an exception. The next may have reached `first`."""
        if self.running is _nothing or self.running() is not None:
            return
        newer = self.gradients.take(first) if first >= 0 else None
        self._abandon()
        if newer is not None:
            self.gradients.inspect(uncover=True)
            self.gradients.give_back(first, newer)

    def _abandon(self) -> None:
        current, self.round, self.running = self.round, None, _nothing
        self.at_end()
        if current is None:
            self.gradients.cover()
            return
        if current.hyper is not None:
            self.site.fail(DistoptError(f"backward raised an exception, and {TOO_LATE}"))
            self.site.require_working()
        with torch.no_grad(), contextlib.suppress(Disagreement), self.site.all_or_nothing():
            current.finish(failed=True)
        self.window.discard_micro_batch()

    def meet(self, op: Op, hyper: Hyper | None = None, buffers: Mapping[str, Any] | None = None) -> Opening:
        """Wait until all ranks are in this call, and until then take part in their reductions."""
        window = self.window
        while True:
            with self.site.all_or_nothing():
                opening = Opening(window, op, self.ddp, hyper, buffers)
                opening.read()
            if opening.error is not None:
                if opening.in_backward:
                    window.discard_micro_batch()
                raise opening.error
            if not opening.reduces:
                if op.needs_gradients and opening.weight:
                    self._share_edits(opening)
                return opening
            self._finish(Round(window, opening))
            window.bystander |= opening.in_backward

    def _share_edits(self, opening: Opening) -> None:
        """Give the kept `.grad` of a rank that ran backward, edits and all, to those that did not."""
        window, site, bystanders = self.window, self.site, opening.bystanders()
        window.bystander = False
        apart = window.apart()
        buckets = [b for b in window.optimized if not b.plan.consumed and not apart[b.members[0]]]
        if not buckets or bystanders.all() or not bystanders.any():
            return
        source = int(np.argmin(bystanders))
        masses = [float(rank == source) for rank in range(site.size)]
        terms = Terms(site.transport, masses, 1.0, masses[site.rank])
        with site.all_or_nothing():
            own = window.kept_mask()
            flags = own[window.shared] & (site.rank == source)
            used = window.merge(
                own, site.control.post_maximum(flags, site.during("the edited gradients"))() > 0
            )
            for bucket in buckets:
                grads = [self.gradients.take(index) for index in bucket.members]
                window.used[bucket.indices] = used[bucket.indices]
                if used[bucket.indices].any():
                    bucket.reducer.reduce(grads, np.zeros(len(grads), bool), terms, transient=False)
                    window.publish(bucket)
        self.gradients.touch = Touch.NONE
        self.gradients.watch.record()


def _nothing() -> None:
    return None
