"""Follows each backward pass from its first gradient to its end, and sees that every gradient is reduced."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from enum import Enum, auto

import torch
from torch import Tensor

from distopt._compat.autograd import after_backward, will_run
from distopt.errors import DistoptError
from distopt.runtime.backward.coordinator import Coordinator
from distopt.runtime.backward.reduction import Reduction
from distopt.runtime.core import bits, graphs
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.header import Call, Op
from distopt.runtime.grads.window import AccumulationWindow

_serial = itertools.count()


class BackwardState(Enum):
    IDLE = auto()
    ACCUMULATING = auto()
    """A pass has begun, and its gradients stay on this rank: under `no_sync()`, or early in a window."""
    REDUCING = auto()
    """A pass has begun, and its gradients go to a `Reduction`."""


class Weighting(Enum):
    PLAIN = auto()
    """A pass would be a `loss.backward()`."""
    WEIGHTED = auto()
    """Inside `optimizer.backward`."""
    DISCARDING = auto()
    """The same, with weight 0."""


def _nothing() -> None:
    return None


class BackwardPass:
    """One object serves all passes of a program. The hooks call it on autograd's thread.

    A pass that ends in an exception tells nobody. Its state then stays, until the next call runs `recover`.
    `wait` returns once the last update has ended.
    """

    def __init__(
        self, window: AccumulationWindow, coordinator: Coordinator, wait: Callable[[], None]
    ) -> None:
        self.window, self._coordinator, self._wait = window, coordinator, wait
        self.context, self.program, self.gradients = window.context, window.program, window.gradients
        self.state, self.weighting = BackwardState.IDLE, Weighting.PLAIN
        self.reduction: Reduction | None = None
        self.running: Callable[[], object | None] = _nothing
        """Gives None unless autograd is still in the pass that began last."""
        self.syncing = True
        self._join: Callable[[], object] = _nothing
        self._tidy: Callable[[], None] = _nothing
        self._serial, self.passes = next(_serial), 0

    def await_update(self) -> None:
        """Wait until the weights and the state are those of the last update."""
        self.context.require_working()
        graphs.require_no_capture(self.context.device)
        self.recover()
        if self.state is not BackwardState.REDUCING:
            self._wait()

    def synchronize(self) -> None:
        """`await_update`, and let the stages learn how that went."""
        self.await_update()
        self.window.progress.learn()

    # Contexts around a pass.

    @contextlib.contextmanager
    def synced(self, syncing: bool) -> Iterator[None]:
        before, self.syncing = self.syncing, syncing
        try:
            yield
        finally:
            self.syncing = before

    @contextlib.contextmanager
    def joining(self, join: Callable[[], object]) -> Iterator[None]:
        """Around another optimizer's `backward`. If that reaches this model too, `join` is called first."""
        self._join = join
        try:
            yield
        finally:
            self._join = _nothing

    @contextlib.contextmanager
    def weighted(self, weight: float, adds: bool = False) -> Iterator[float]:
        """Around a pass with a sample weight. Gives the factor for its loss."""
        factor, undo = self.gradients.begin_weighted(weight, self.context.chain.loss_scale() or 1.0, adds)
        self.window.note_batch(bad=not weight)
        self.weighting, passes = Weighting.WEIGHTED if weight else Weighting.DISCARDING, self.passes
        try:
            yield factor
        except BaseException:
            if self.passes == passes:
                undo()
            elif self.state is not BackwardState.IDLE:
                # The peers are waiting, and a traceback may keep the pass alive for long.
                with contextlib.suppress(DistoptError):
                    self._abandon()
            raise
        finally:
            self.weighting = Weighting.PLAIN
            self.gradients.end_weighted()

    @contextlib.contextmanager
    def as_one_pass(self) -> Iterator[float]:
        """Inside, `.grad` is autograd's alone. What is there at the end is reduced. Gives the loss scale."""
        self.synchronize()
        self.window.require_open_to_backward()
        self.program.memory.require_same_shapes()
        with self.weighted(1.0, adds=True) as scale:
            self.state, self.running, self.passes = BackwardState.ACCUMULATING, lambda: self, self.passes + 1
            yield scale
            if self.syncing and self.window.reduces:
                self.reduction = self._coordinator.begin_reduction()
            self._end()

    def even_out(self, loss: Tensor, weight: float) -> tuple[Tensor, float]:
        """Collective. The same weighted mean from equal weights, for a backward that mixes the ranks."""
        usable = weight or (loss.requires_grad and loss.isfinite().all())
        call = Call(Op.WEIGH, weight=weight if usable else math.nan)
        with self.context.busy:
            weights = self._coordinator.meet(call).headers.sent_weight
        if unusable := [rank for rank, own in enumerate(weights) if math.isnan(own)]:
            raise DistoptError(
                f"The loss of weight 0 on {self.context.ranks(unusable)} is not finite, or has no graph. The "
                "model's own collectives would carry that to all ranks. Give it a finite loss, as of any "
                "batch."
            )
        if len(set(weights)) == 1:
            return loss if weight else loss * 0, weight
        mean = math.fsum(weights) / len(weights)
        return loss * (weight / mean), mean

    # From state to state.

    def begin(self, first: int, tidy: Callable[[], None] = _nothing) -> None:
        """IDLE to ACCUMULATING: a pass has reached its `first` parameter. `tidy` is called when it ends."""
        self.context.require_working()
        self.recover(first)
        self._join()
        try:
            if self.weighting is Weighting.PLAIN:
                self.synchronize()
                self.window.require_open_to_backward()
                self.context.chain.check_unweighted(by_hand=False)
            self.program.memory.require_same_shapes()
        except DistoptError as error:
            self.gradients.reject(first)
            if self.context.split.fsdp:  # It keeps a part of this pass, and would add that to the next.
                self.context.fail(error)
            raise
        if self.weighting is Weighting.PLAIN:
            self.gradients.begin_plain(first)
        self.gradients.note_backward()
        self.state, self._tidy, self.passes = BackwardState.ACCUMULATING, tidy, self.passes + 1
        # Models that share a pass end it in the order in which they were wrapped, the same on every rank.
        self.running = after_backward(self._end, self._serial)

    def begin_reducing(self, hooked: bool = False) -> None:
        """ACCUMULATING to REDUCING."""
        self.reduction = self._coordinator.begin_reduction(hooked, self._reached())
        self.state = BackwardState.REDUCING

    def _reached(self) -> Bits:
        """The parameters that this pass will give a gradient."""
        # With weight 0 the buckets fill as ever, but this rank cannot tell which of them to update.
        blind = self.weighting is Weighting.DISCARDING and self.context.schedule.fixed_in_backward
        return 0 if blind else bits.of(map(will_run, self.program.nodes))

    def _leave(self) -> Reduction | None:
        """Back to IDLE. Returns the reduction that is left to finish."""
        reduction, self.reduction = self.reduction, None
        self.state, self.running = BackwardState.IDLE, _nothing
        self._tidy()
        if reduction is None:
            self.gradients.cover()
        return reduction

    def _end(self) -> None:
        with torch.no_grad(), self.context.busy:
            if (reduction := self._leave()) is not None:
                self._coordinator.end_reduction(reduction)

    def recover(self, first: int = -1) -> None:
        """Tidy up after a pass that ended in an exception. The next may have reached `first`."""
        if self.state is BackwardState.IDLE or self.running() is not None:
            return
        newer = self.gradients.take(first) if first >= 0 else None
        self._abandon()
        if newer is not None:
            self.gradients.inspect(uncover=True)
            self.gradients.give_back(first, newer)

    def _abandon(self) -> None:
        if (reduction := self._leave()) is not None:
            with torch.no_grad():
                self._coordinator.abandon(reduction)
