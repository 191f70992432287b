"""The one loop of handshakes, by which the ranks meet: in backward, and in every collective call."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial

from distopt.errors import DistoptError
from distopt.plan import INSTEAD, TOO_LATE, Timing
from distopt.runtime.backward.handshake import Handshake
from distopt.runtime.backward.reduction import Reduction
from distopt.runtime.backward.trailer import Trailer
from distopt.runtime.buckets.program import Program
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import Disagreement
from distopt.runtime.core.header import Call, Op, Section, Verdict
from distopt.runtime.grads import agreement
from distopt.runtime.grads.pending_edits import Steps
from distopt.runtime.grads.wholes import Wholes
from distopt.runtime.grads.window import AccumulationWindow, WindowState, make_in_buckets
from distopt.runtime.step.stepper import Stepper


def _edit(handshake: Handshake, program: Program, edits: dict[Steps, Bits]) -> None:
    handshake.read()  # Until then, other ranks may be fetching the gradient.
    make_in_buckets(program, edits)


class Coordinator:
    """A rank that is in another call takes part in the reductions of those that are behind it.

    Each of the `owners` gives a section of every header. `before_fixing` is called before a backward that
    makes the update. For the model's threads.
    """

    def __init__(
        self,
        window: AccumulationWindow,
        stepper: Stepper,
        wholes: Wholes,
        owners: Sequence[Callable[[Call], Section]],
        before_fixing: Callable[[], object],
        ddp: bool,
    ) -> None:
        self._wholes, self._before_fixing = wholes, before_fixing
        self._window, self._stepper, self._owners, self._ddp = window, stepper, owners, ddp
        self._context, self._program, self._gradients = window.context, window.program, window.gradients
        self._bystander = False
        """The last reduction was of other ranks' backward, and not of this rank's."""
        self._conclusive: Verdict | None = None
        """Of the last reduction, if it has left nothing for the ranks to agree on in `step()`."""

    def _post(self, call: Call) -> Handshake:
        if call.op in (Op.UPDATE, Op.CLIP):
            call = call._replace(kept=self._gradients.holding(self._gradients.kept))
        sections = [section(call) for section in self._owners]
        return Handshake(self._window, call, sections, self._ddp, self._bystander)

    def meet(self, call: Call) -> Verdict:
        """Outside backward: wait until all ranks are in this call."""
        window, op = self._window, call.op
        while not (op is Op.UPDATE and window.state is WindowState.FIXED and self._conclusive):
            with self._context.all_or_nothing():
                handshake = self._post(call)
                verdict = handshake.read()
            self._context.shelf.note_heard(met=not (verdict.error or verdict.reduces))
            if verdict.error is not None:
                if verdict.in_backward:
                    window.discard_micro_batch()
                raise verdict.error
            if verdict.reduces:
                self._finish(self._reduction(handshake))
                self._bystander |= verdict.in_backward
            else:
                if op.needs_gradients:
                    self._bystander = False
                    agreement.share_consumed(window, verdict)
                    agreement.share_kept(window, verdict)
                return verdict
        self._bystander = False
        return self._conclusive

    # This rank's own backward.

    def begin_reduction(self, hooked: bool = False, reached: Bits = 0) -> Reduction:
        """It does not wait for the other ranks. `hooked` says that the user has a comm hook."""
        fixes = self._context.schedule.fixed_in_backward and self._window.closing
        hyper = self._stepper.read_hyperparams() if fixes else None
        if fixes:
            self._before_fixing()
        with self._context.all_or_nothing():
            return self._reduction(self._post(Call(Op.BACKWARD, hyper, reached=reached)), hooked)

    def end_reduction(self, reduction: Reduction) -> None:
        while self._finish(reduction):
            reduction = self.begin_reduction()
        self._bystander = False

    def abandon(self, reduction: Reduction) -> None:
        """Its backward has ended in an exception."""
        context = self._context
        if reduction.handshake.fixes:
            remedy = f"To recover from that, {INSTEAD}"
            context.fail(DistoptError(f"backward raised an exception, and {TOO_LATE}. {remedy}"))
            reduction.rereads.lift()
            context.require_working()
        with context.busy:
            with contextlib.suppress(Disagreement), context.all_or_nothing():
                reduction.finish(failed=True)
            context.shelf.note_heard(met=False)
            self._window.discard_micro_batch()

    # Any reduction.

    def _reduction(self, handshake: Handshake, hooked: bool = False) -> Reduction:
        if self._window.edits:  # They are not meant for what is added now.
            edits = self._window.take_edits()
            self._context.worker.submit(partial(_edit, handshake, self._program, edits), reads=[edits])
        update = None
        if handshake.fixes and handshake.hyper and self._context.timing is Timing.BACKWARD:
            update = self._stepper.foresee(handshake.hyper)
        return Reduction(self._window, handshake, update, hooked)

    def _finish(self, reduction: Reduction) -> bool:
        """Complete a reduction. True if some gradient came too late for it, and needs another."""
        context, window, handshake = self._context, self._window, reduction.handshake
        loss_scale = context.chain.loss_scale() or 1.0
        try:
            with context.all_or_nothing():
                self._gradients.scale_kept(loss_scale)
                verdict, trailer = reduction.finish()
                if handshake.fixes:
                    self._require_one_gradient_each(trailer)
        except Disagreement:
            context.shelf.note_heard(met=False)
            window.discard_micro_batch()
            raise
        context.shelf.note_heard(met=handshake.fixes)
        if trailer.failed >= 0:
            window.discard_micro_batch()
            raise DistoptError(
                f"Backward raised an exception on {context.ranks([trailer.failed])}, so every rank has "
                "discarded this micro-batch. The optimizer is usable: go on with the next one."
            )
        if handshake.fixes and handshake.hyper:
            window.fix(handshake.hyper, verdict.weight)
            self._stepper.late_edits.record()
            step_communicates = context.chain.after_update or self._stepper.buffers.on_any_rank(verdict)
            self._conclusive = (
                verdict if context.schedule.gathers_in_backward and not step_communicates else None
            )
        if verdict.in_backward:
            self._stepper.buffers.note_reduced(verdict)
        late = reduction.late if trailer.late >= 0 else None
        self._gradients.note_namesakes(trailer.used & self._program.namesakes, window.contents.used)
        self._gradients.note_reduced(window.contents.used, context.size > 1, late, loss_scale)
        if handshake.closing and verdict.weight:
            with context.all_or_nothing():
                self._measure(verdict, reduction)
        return late is not None and handshake.op is Op.BACKWARD

    def _measure(self, verdict: Verdict, reduction: Reduction) -> None:
        """The loop may ask for the norms on one rank alone, so all take them now."""
        context, findings = self._context, self._window.findings
        waits = verdict.in_backward and not context.schedule.fixed_in_backward
        if context.chain.observers or (waits and self._program.consumed & self._program.shared):
            squares = self._stepper.norms.take(verdict.weight, reduction.squares)
            if context.chain.observers:
                findings.observed, findings.by_backward = squares, verdict.in_backward
        if waits:
            self._wholes.gather(verdict)

    def _require_one_gradient_each(self, trailer: Trailer) -> None:
        if trailer.late >= 0:
            shared = self._program.shared >> trailer.late
            name = self._program.specs[trailer.late].name if shared else "An unshared parameter"
            raise DistoptError(
                f"{name} got a second gradient in one backward, as a weight in several reentrant "
                f"checkpoints does, but {TOO_LATE}. Pass use_reentrant=False, or {INSTEAD}."
            )
