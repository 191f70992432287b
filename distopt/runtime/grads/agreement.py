"""The ranks hold parts of one gradient, so they must do the same to `.grad`. Two sections of the header check
that. A *bystander* has run no backward, and so has had no `.grad` to edit: it gets the edits of one that did.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import chain, compress, filterfalse
from operator import not_
from typing import NamedTuple

import numpy as np
from torch import Tensor

from distopt.runtime.buckets.program import Program
from distopt.runtime.buckets.reducer import ReduceScale, Use
from distopt.runtime.core import bits
from distopt.runtime.core.agreement import on_any_rank, require_equal
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import Disagreement, RankContext
from distopt.runtime.core.header import Call, Op, Section, Verdict
from distopt.runtime.core.tensors import digest
from distopt.runtime.grads.edits import GradEdit
from distopt.runtime.grads.pending_edits import Agreed, Edit, Replace, Scale, on_host
from distopt.runtime.grads.window import AccumulationWindow
from distopt.transport import complete

CLEAR_ALIKE = (
    "After backward, a rank's gradient is part of everybody's average and cannot be taken out again. "
    "Clear gradients alike on all ranks; to leave out one rank's batch, use "
    "optimizer.backward(loss, weight=0), or skip its backward."
)
NOT_CLEARED = (
    "was not cleared after the last update, and a consumed gradient cannot be carried over into the next. "
    "Call zero_grad() after each update. To add up gradients, run several backward passes before one step()."
)
# To compare factors that lie on a device, the host has to wait. Later windows leave them to `Drift`.
_FIRST_WINDOWS = 2


class _Consumed(NamedTuple):
    edits: int
    """A digest of the pending edits."""
    edits_unshared: bool
    """The rank also has some of gradients that are its own."""
    max_norm: float
    """The tightest clip that it has asked for, or NaN."""
    gave: bool
    """Its own gradient is part of the reduced one. If not, it may clear `.grad`, and lose its edits."""
    stale: bool
    """The call would use a `.grad` that was not cleared before backward added to it."""


class _Kept(NamedTuple):
    gave: bool
    """The rank's gradient is in everybody's kept `.grad`."""
    edit: int
    """What the user has done to that since: a `GradEdit`."""
    held: int
    """A digest of which parameters have one."""


def max_norm(verdict: Verdict) -> float | None:
    """The tightest of the ranks' limits. One that has cleared its gradients since has none."""
    return min(filterfalse(math.isnan, verdict[_Consumed].max_norm), default=None)


# Consumed gradients.


def consumed_section(window: AccumulationWindow, call: Call) -> Section:
    unshared, limit, gradients = window.program.unshared, window.max_norm, window.gradients
    uses = call.op is Op.CLIP or call.hyper is not None
    fields = _Consumed(
        _digest_of_edits(window),
        bool(window.edits and unshared and window.edits.groups(unshared)),
        math.nan if limit is None else limit,
        bool(window.contents.contributed & window.program.consumed),
        bool(uses and gradients.leftover and (gradients.ran or window.weight)),
    )
    return Section(fields, "Q?d??", partial(_judge_consumed, window.context))


def _digest_of_edits(window: AccumulationWindow) -> int:
    if not window.edits or not (groups := window.edits.groups(window.program.shared & ~window.unreduced)):
        return 0
    reads = window.count < _FIRST_WINDOWS

    def numbers(step: Edit) -> Sequence[float | None]:
        if isinstance(step, Replace):
            return [int(step.checksum)]
        known = reads and not isinstance(step, Agreed)
        return [float(value) if known or isinstance(value, float) else None for value in step]

    texts: dict[str, Bits] = defaultdict(int)
    for steps, params in groups.items():
        texts[repr(list(map(numbers, steps)))] |= params
    return digest([(text, hex(params)) for text, params in texts.items()])


def _editors(verdict: Verdict) -> list[int]:
    """The ranks that must agree on their edits. The others get those."""
    own, ranks = verdict[_Consumed], range(len(verdict.headers.op))
    busy = compress(ranks, map(not_, verdict.headers.bystander))
    editors = [rank for rank in busy if own.gave[rank] or own.edits[rank]]
    return editors if editors and not verdict.reduces else list(ranks)


def _judge_consumed(context: RankContext, verdict: Verdict) -> None:
    if any(stale := verdict[_Consumed].stale):
        raise Disagreement(f"`.grad` on {context.ranks_where(stale)} {NOT_CLEARED}")
    if not any(digests := verdict[_Consumed].edits):
        return
    first, *others = _editors(verdict)
    if odd := [rank for rank in others if digests[rank] != digests[first]]:
        raise Disagreement(
            f"`.grad` was not edited on {context.ranks(odd)} as it was on "
            f"{context.ranks([first])}. Each holds a part of one gradient, so make the same edits "
            "with the same numbers on all of them. If they run different numbers of backward passes, run "
            "all but the last under optimizer.no_sync(). To divide by each rank's own count, use "
            "optimizer.backward(loss, weight=count). To clip parameters that are `unshared` along with "
            "the others, use optimizer.clip_grad_norm_(). To hand in a gradient of each rank's own, assign "
            "it to `.grad`."
        )


def share_consumed(window: AccumulationWindow, verdict: Verdict) -> None:
    """Collective. Give bystanders the pending edits."""
    digests, context = verdict[_Consumed].edits, window.context
    if any(verdict[_Consumed].edits_unshared):
        window.apply_edits(window.program.unshared)  # In the norm they are one sum, which has no factor.
    common = window.program.shared & ~window.unreduced
    if len(set(digests)) == 1:
        steps = chain.from_iterable(window.edits.groups(common)) if digests[0] else ()
        factors = (step.factor for step in steps if type(step) is Scale)
        window.compared = list({id(one): one for one in factors if isinstance(one, Tensor)}.values())
        return
    window.compared, source = [], _editors(verdict)[0]
    groups = window.edits.groups(common if context.rank == source else 0)
    with context.all_or_nothing():
        own = [(on_host(steps), params) for steps, params in groups.items()]
        theirs = context.control.exchange(own, window.progress.during("the edits of the gradients"))[source]
    if digests[context.rank] != digests[source]:
        window.edits.replace(common, theirs)


# Kept gradients.


def kept_section(window: AccumulationWindow, call: Call) -> Section:
    program, averaged = window.program, ~window.unreduced
    held = call.kept & program.in_optimizer
    fields = _Kept(
        bool(window.contents.contributed & program.in_optimizer & ~program.consumed & averaged),
        min(window.gradients.edit, GradEdit.ZEROED),
        digest(bits.to_bytes(held & averaged, program.shared.bit_length())) if held & averaged else 0,
    )
    judge = partial(_judge_kept, window.context, program, held) if call.op.needs_gradients else None
    return Section(fields, "?BQ", judge)


def _judge_kept(context: RankContext, program: Program, held: Bits, verdict: Verdict) -> None:
    everyone = verdict[_Kept]
    if len(set(everyone.edit)) > 1:
        gave, edit = np.array(everyone.gave), np.array(everyone.edit)
        cleared, edited = gave & (edit == GradEdit.ZEROED), gave & (edit == GradEdit.EDITED)
        if cleared.any() and (cleared != gave).any():
            raise Disagreement(f"Only {context.ranks_where(cleared)} cleared `.grad`. {CLEAR_ALIKE}")
        if verdict.reduces and not context.split.fsdp and edited.any() and (edited != gave).any():
            raise Disagreement(
                f"`.grad` was edited on {context.ranks_where(edited)}, while other ranks went on "
                "to another backward. Run all but each rank's last backward under optimizer.no_sync()."
            )
    uses = verdict.weight and not verdict.reduces
    if uses and len(set(compress(everyone.held, map(not_, verdict.headers.bystander)))) > 1:
        named = {f"the gradient of {spec.name}": "set" for spec in bits.pick(program.specs, held)}
        require_equal(context.control, everyone.held, named, CLEAR_ALIKE)


def _lacking_edits(verdict: Verdict) -> Sequence[bool]:
    """For each rank, whether its kept `.grad` may lack what the user did to the others'."""
    everyone, bystanders = verdict[_Kept], verdict.headers.bystander
    if len(set(everyone.edit)) == 1 and (all(everyone.gave) or everyone.edit[0] != GradEdit.ZEROED):
        return bystanders
    gave, edit = np.array(everyone.gave), np.array(everyone.edit)
    behind = (edit == GradEdit.NONE) & (gave & (edit != GradEdit.NONE)).any()
    return (bystanders | behind | (~gave & (edit == GradEdit.ZEROED))).tolist()


def share_kept(window: AccumulationWindow, verdict: Verdict) -> None:
    """Collective. Give bystanders the `.grad` of another rank, edits and all."""
    lacking = _lacking_edits(verdict) if verdict.weight else ()
    if all(lacking) or not any(lacking):
        return
    context, program, step = window.context, window.program, window.progress.step
    buckets = [b for b in program.optimized if not b.plan.consumed and not window.unreduced & b.mask]
    if not buckets:
        return
    with context.all_or_nothing():
        own = window.kept_in_optimizer() if context.rank == lacking.index(False) else 0
        used = on_any_rank(context, own, program.shared, window.progress.during("the edited gradients"))
        for bucket in buckets:
            holders = bucket.holders
            if len(set(behind := [lacking[member] for member in holders.members])) == 1:
                continue
            weights = [float(rank == behind.index(False)) for rank in range(holders.size)]
            scale = ReduceScale(holders.transport, step, weights, 1.0, weights[holders.rank], exact=True)
            grads = bucket.own_parts(list(map(window.gradients.take, bits.members(bucket.mask))))
            if used & bucket.mask:
                complete(bucket.reducer.reducing(grads, 0, scale, Use.WAITS, lane=0))
            window.publish(bucket, used)
    window.gradients.note_edits_shared()
