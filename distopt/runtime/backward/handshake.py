"""One exchange of headers: this rank posts its own, and judges all ranks'. core/header.py has the format."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from distopt.runtime.core import bits, header
from distopt.runtime.core.agreement import on_any_rank
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import Disagreement
from distopt.runtime.core.header import CALLS, Call, Header, Op, Section, Verdict
from distopt.runtime.core.tensors import digest
from distopt.runtime.grads.agreement import CLEAR_ALIKE
from distopt.runtime.grads.window import AccumulationWindow, WindowState

_BEHIND = {
    WindowState.FIXED: "did not call step() after the last backward. Call it",
    WindowState.SUSPENDED: "did not leave the block of `ema_weights()` or `asleep()`. Leave it",
}


class Handshake:
    """Posts this rank's header when it is made, on a model's thread. It keeps no hold on the window, so it
    can then pass to the worker, which calls `read`."""

    def __init__(
        self,
        window: AccumulationWindow,
        call: Call,
        sections: Sequence[Section],
        ddp: bool,
        bystander: bool,
    ) -> None:
        context, program, gradients, contents = (
            window.context,
            window.program,
            window.gradients,
            window.contents,
        )
        self.context, self.program, self.op, self.hyper, self.ddp = context, program, call.op, call.hyper, ddp
        self.step, self.unreduced = window.progress.step, window.unreduced
        self.closing = call.op is not Op.MICRO_STEP and (call.op is not Op.BACKWARD or window.closing)
        self.fixes = self.closing and call.hyper is not None and context.schedule.fixed_in_backward
        """A reduction that follows begins the update, and nothing can change that afterwards."""
        collecting = call.op.needs_gradients and window.state is WindowState.COLLECTING
        self.live = _may_hand_in(window, call, collecting) | contents.folded | gradients.zeroed
        """The parameters for which this rank may hand in a gradient."""
        self._contributed, self._cleared = contents.contributed, gradients.cleared & contents.contributed
        self._zeroed = self._cleared & gradients.zeroed if gradients.weight else 0
        kept, width = program.in_optimizer & ~program.consumed, program.shared.bit_length()
        shared_buckets = program.buckets[: len(program.order)]
        sent_weight = context.accumulation.sent_weight(gradients.weight, window.weight)
        core = Header(
            op=call.op,
            window=window.state,
            closing=self.closing,
            unsent=collecting and (gradients.unsent or bool(contents.unsent)),
            cleared=collecting and bool(self._cleared),
            # A rank that gave nothing may clear its copy of the average, and get it back.
            bystander=bystander or (not contents.contributed and call.kept & kept != contents.used & kept),
            sent_weight=sent_weight if call.weight is None else call.weight,
            window_weight=window.weight,
            trainable=digest(bits.to_bytes(self.live & program.shared, width)),
            live=bits.to_bytes(
                bits.of(bool(self.live & b.mask) for b in shared_buckets), len(shared_buckets)
            ),
            reached=bits.to_bytes(call.reached & program.shared, width),
        )
        self._sections = [core.section(), *sections]
        context.shelf.note_posting()
        self._rows = context.control.post(
            header.pack(self._sections), f"{CALLS[call.op]} in step {self.step}"
        )
        self._verdict: Verdict | None = None

    def read(self) -> Verdict:
        """Wait for the other ranks' headers. A disagreement is left in the verdict's `error`."""
        if self._verdict is not None:
            return self._verdict
        with self.context.waiting():
            self._verdict = verdict = Verdict(self._sections, self._rows())
        headers = verdict.headers
        for section in self._sections:
            if section.follow is not None:
                section.follow(verdict)
        try:
            self._require_same_call(headers)
            if self.op.needs_gradients and self.context.split:
                self._require_same_weights(headers.window_weight)
            for section in self._sections:
                if section.judge is not None:
                    section.judge(verdict)
            if any(headers.cleared):
                verdict.cleared, verdict.zeroed = self._agree_on_cleared(headers)
        except Disagreement as error:
            verdict.error = error
        return verdict

    def _ranks(self, flags: Iterable[Any]) -> str:
        return self.context.ranks_where(flags)

    def _require_same_call(self, headers: Any) -> None:
        ops = set(headers.op)
        mixed, waiting = len(ops) > 1, ops - {Op.BACKWARD}
        if len(waiting) > 1 or (mixed and not Op(max(ops)).needs_gradients) or len(set(headers.closing)) > 1:
            calls = [
                f"{self._ranks(other == op for other in headers.op)} in {CALLS[op]}" for op in sorted(ops)
            ]
            raise Disagreement(
                f"The ranks are not in the same call: {'; '.join(calls)}. step(), flush(), "
                "clip_grad_norm_(), check_replicas(), add_param_group() and ema_weights() are collective, as "
                "are the optimizer's own methods that move weights: call them on every rank, in the same "
                "order."
            )
        if len(set(headers.window)) > 1:
            state = WindowState(max(headers.window))
            raise Disagreement(
                f"Only {self._ranks(other == state for other in headers.window)} {_BEHIND[state]} on every "
                f"rank before {CALLS[self.op]}."
            )
        if mixed and self.ddp and Op.BACKWARD in ops:
            raise Disagreement(
                f"{self._ranks(op != Op.BACKWARD for op in headers.op)} skipped a backward that the others "
                "ran, which DDP's own collectives do not allow. Run forward on every rank and use "
                "optimizer.backward(loss, weight=0), or pass the plain module to wrap()."
            )

    def _require_same_weights(self, weights: Sequence[float]) -> None:
        split = self.context.split
        firsts = [0] * len(weights) if split.mixes else split.batches
        if any(odd := [weight != weights[first] for weight, first in zip(weights, firsts, strict=True)]):
            why = "The model's own collectives mix all batches, so every rank has to run every backward"
            if not split.mixes:
                why = "The ranks of a tensor-parallel group have one batch, so give them the same weight"
            raise Disagreement(
                f"The gradient of {self._ranks(odd)} has another sample weight than it should. {why}."
            )

    def _agree_on_cleared(self, headers: Any) -> tuple[Bits, Bits]:
        """Clearing discards a micro-batch, but once it is reduced only all ranks together can."""
        shared, what = self.program.shared, f"the cleared gradients in step {self.step}"
        own = (self._cleared, self._contributed & ~self._cleared, self._zeroed)
        unions = [
            on_any_rank(self.context, self.program.widened(one), self.program.widest, what) for one in own
        ]
        cleared, _, zeroed = map(self.program.narrowed, unions)
        # Judged on the common sets alone, so that every rank reaches the same verdict.
        if disputed := unions[0] & unions[1] & shared & ~self.unreduced:
            spec = next(bits.pick(self.program.specs, disputed))
            raise Disagreement(
                f"Only some ranks cleared the gradient of {spec.name} (see {self._ranks(headers.cleared)}). "
                f"{CLEAR_ALIKE}"
            )
        return bits.where(self.unreduced, self._cleared, cleared), bits.where(
            self.unreduced, self._zeroed, zeroed
        )


def _may_hand_in(window: AccumulationWindow, call: Call, collecting: bool) -> Bits:
    program, gradients = window.program, window.gradients
    if call.op is Op.BACKWARD:
        trainable = bits.of(map(attrgetter("requires_grad"), program.params))
        return trainable | gradients.holding(program.everything & ~trainable)
    if not collecting or not gradients.weight:
        return 0
    # Everything consumed has left, unless the gradients say otherwise.
    if gradients.unsent:
        return gradients.holding(program.everything)
    return call.kept or gradients.holding(gradients.kept)
