"""The worker's half of a reduction: it takes a frozen job, works on each bucket, and returns a result."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from distopt.runtime.backward.conveyor import Conveyor, lead_for
from distopt.runtime.backward.handshake import Handshake
from distopt.runtime.backward.trailer import Trailer
from distopt.runtime.buckets.bucket import Bucket, OptimizedBucket
from distopt.runtime.buckets.norms import SquaredNorms
from distopt.runtime.buckets.reducer import ReduceScale, Use
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.header import Verdict
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.runtime.core.profiling import phase
from distopt.runtime.grads.window import Contents
from distopt.runtime.step import pipeline
from distopt.transport import Pending


class ReductionJob(NamedTuple):
    """All that the worker may know of the window. The handshake is the worker's until `open` has run."""

    handshake: Handshake
    contents: Contents
    micro_batch_weight: float
    loss_scale: float
    by_comm_hook: bool
    """The user's comm hook reduces, and gradients arrive as functions that wait for it."""
    update: UpdateArgs | None
    """Set if each bucket is to be updated as soon as it is reduced."""


class ReductionResult(NamedTuple):
    contents: Contents
    """The job's, less what the ranks have cleared."""
    trailer: Trailer
    used: Bits
    """Has a gradient in this reduction, from any rank."""
    reduced: list[Bucket]
    unchanged: list[tuple[Bucket, list[Tensor | None]]]
    """Kept gradients that no rank had anything to add to."""
    squares: SquaredNorms | None


class BucketTasks:
    """The worker runs `open`, `process` for each bucket, and `conclude`. A model's thread calls
    `post_trailer`, and reads `verdict` and `result` once it has waited for the task that sets them."""

    verdict: Verdict
    result: ReductionResult

    def __init__(self, job: ReductionJob) -> None:
        self.job, self.context, self.program = job, job.handshake.context, job.handshake.program
        self._reduced: list[Bucket] = []
        self._unchanged: list[tuple[Bucket, list[Tensor | None]]] = []
        self._conveyor = Conveyor(lead_for(self.context, self.program.flow), self.context.worker.note_read)
        self._gathers: list[Pending | None] = []
        self._posted = threading.Event()
        self._trailer: Trailer | None = None

    def post_trailer(self, own: Trailer) -> None:
        program, what = self.program, f"the end of backward in step {self.job.handshake.step}"
        row = own._replace(used=program.widened(own.used)).pack(program.widest)
        self._own_used = own.used
        self._merged = self.context.control.post_merged(row, partial(Trailer.merge, program.widest), what)
        self._posted.set()

    def open(self) -> None:
        """Read the headers, and decide all that holds for every bucket."""
        context, job = self.context, self.job
        self.verdict = verdict = job.handshake.read()
        self._contents = job.contents
        self._squares = None
        if job.update is not None and context.chain.observers:
            self._squares = SquaredNorms(len(self.program.norm_names), context.device)
        if verdict.cleared:
            for bucket in self.program.buckets:
                bucket.reducer.drop(bucket.slots_of(verdict.cleared))
            contents = job.contents.without(verdict.cleared)
            self._contents = contents._replace(used=contents.used | verdict.zeroed)
        sent, step, own = (
            verdict.headers.sent_weight,
            job.handshake.step,
            (job.micro_batch_weight, job.loss_scale),
        )
        self._usual = ReduceScale(context.transport, step, sent, verdict.weight, *own, job.by_comm_hook)
        self._of_tables = ReduceScale(
            context.table_transport, step, sent, verdict.weight, *own, job.by_comm_hook
        )
        rank = context.rank
        self._solo = ReduceScale(context.solo, step, [sent[rank]], verdict.headers.window_weight[rank], *own)

    def process(self, bucket: Bucket, grads: list[Any], own_used: Bits) -> None:
        """Reduce a bucket, and update it if the job says so. `own_used` has the slots that this rank used."""
        job, verdict = self.job, self.verdict
        if verdict.error is not None:
            return
        if job.handshake.unreduced & bucket.mask:
            scale = self._solo
        elif bucket.plan.spread is not None:
            holders, usual = bucket.holders, self._usual
            weights = [usual.rank_weights[member] for member in holders.members]
            scale = replace(
                usual, transport=holders.transport, rank_weights=weights, gain=bucket.plan.spread.gain
            )
        else:
            scale = self._of_tables if bucket.plan.table else self._usual
        live = job.handshake.live & bucket.mask if scale.solo else verdict.live_buckets >> bucket.position & 1
        if scale.by_comm_hook:
            grads[:] = [grad and grad() for grad in grads]
        unsent, reduces = bucket.slots_of(self._contents.unsent), bool(live and scale.contributors)
        if reduces:
            self._reduced.append(bucket)
        elif not bucket.plan.consumed and not scale.by_comm_hook:
            self._unchanged.append((bucket, grads.copy()))
        overlaps = scale.transport.overlaps
        sent_bytes = bucket.plan.gradients.nbytes(bucket.plan.size, bucket.plan.dtype)
        if job.update is not None and verdict.weight and isinstance(bucket, OptimizedBucket):
            given = grads if reduces else None
            work = partial(self._whole_pipeline, bucket, given, unsent, scale, own_used, job.update)
            self._conveyor.add(work, sent_bytes, overlaps)
        elif reduces:
            work = partial(pipeline.reducing, bucket, grads, unsent, scale, Use.WAITS)
            self._conveyor.add(work, sent_bytes, overlaps)
        else:
            self._conveyor.add(lambda _: iter(()), sent_bytes, overlaps)  # Another rank may update it.
        grads.clear()

    def _whole_pipeline(
        self,
        bucket: OptimizedBucket,
        grads: list[Any] | None,
        unsent: Bits,
        scale: ReduceScale,
        own_used: Bits,
        args: UpdateArgs,
        lane: int,
    ) -> Iterator[None]:
        """`grads` is None if no rank has any: only earlier micro-batches can then move the bucket."""
        used, earlier = self.known_use(bucket, own_used), bucket.slots_of(self._contents.used)
        if used is None:
            # Its owners may overwrite a weight that is frozen only here, and that backward still needs.
            self._await_backward()
        if grads is not None:
            use = Use.UNSUMMED if used and bucket.takes_unsummed(scale, args) else Use.AT_ONCE
            yield from pipeline.reducing(bucket, grads, unsent, scale, use, lane)
        elif earlier and bucket.flat_params.shared_weights is not None:
            self._used_anywhere()  # No reduction has shown that the other ranks are done with these weights.
        if used is None:
            used = bucket.slots_of(self._used_anywhere()) | earlier
        if self._squares is not None:
            with phase("norm"):
                pipeline.observe(bucket, self._squares, scale.window_weight, used, scale.solo)
                self._squares.take()
        passage = pipeline.Passage(bucket, scale.window_weight, used, args)
        passage.edit()
        pipeline.count([passage], args)
        yield from passage.updating()
        if self.context.schedule.gathers_in_backward:
            self._gathers.append(passage.gather())

    def known_use(self, bucket: Bucket, own_used: Bits) -> Bits | None:
        """The slots that any rank used, if this rank can tell without the trailer.

        A worker that is only a stream runs on the model's thread, which may then call this too.
        """
        if own_used == bucket.all_slots:
            return own_used
        used, handshake = own_used | bucket.slots_of(self._contents.used), self.job.handshake
        frozen_everywhere = ~handshake.live if self.verdict.agreed_on_frozen else 0
        return (
            used
            if used | bucket.slots_of(frozen_everywhere | handshake.unreduced) == bucket.all_slots
            else None
        )

    def _await_backward(self) -> None:
        while not self._posted.wait(0.1):
            self.context.require_working()

    def _used_anywhere(self) -> Bits:
        """Waits until backward has ended on all ranks."""
        if self._trailer is None:
            self._await_backward()
            with self.context.waiting():
                self._trailer = Trailer.unpack(self._merged())
        used = self.program.narrowed(self._trailer.used)
        return bits.where(self.job.handshake.unreduced, self._own_used, used)

    def conclude(self) -> None:
        self._conveyor.finish()
        for gather in filter(None, self._gathers):
            with phase("gather"):
                gather.wait()
        used = self._used_anywhere()
        assert self._trailer is not None
        self.result = ReductionResult(
            self._contents, self._trailer, used, self._reduced, self._unchanged, self._squares
        )
