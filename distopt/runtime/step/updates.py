"""Runs the pipelines of all buckets from the verdict on: inside `step()`, or behind the next forward pass."""

from collections import deque
from collections.abc import Iterator
from functools import partial

from distopt.plan import Timing
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.runtime.core.profiling import phase
from distopt.runtime.grads.window import AccumulationWindow
from distopt.runtime.step.pending_params import PendingParams
from distopt.runtime.step.pipeline import Passage, count
from distopt.transport import Pending, complete

# Over a link, forward has to wait for its first bucket. That is time for this many updates.
_UPDATES_AHEAD = 16
# Waking forward for fewer weights than this costs more than it lets forward gain.
TASK_BYTES = 1 << 20


def _tasks(passages: list[Passage]) -> Iterator[tuple[int, int]]:
    """The ranges of `passages` that the worker takes as one task: a bucket, or several small ones."""
    start = nbytes = 0
    for stop, passage in enumerate(passages, 1):
        nbytes += passage.bucket.nbytes
        if nbytes >= TASK_BYTES or stop == len(passages):
            yield start, stop
            start, nbytes = stop, 0


class Updates:
    """One step's, in the order in which forward needs the buckets. `weight` is that of all ranks' windows."""

    def __init__(self, window: AccumulationWindow, weight: float, args: UpdateArgs) -> None:
        self._context, self._program, self._args = window.context, window.program, args
        self._gathers: deque[Pending | None] = deque()
        self._passages: list[Passage] = []
        self._steps: list[Iterator[None]] = []
        updated = self._context.timing is Timing.BACKWARD and window.fixed is not None
        for bucket in window.program.in_forward_order():
            used = bucket.slots_of(window.contents.used)
            bucket.prepare(used)
            self._passages.append(passage := Passage(bucket, window.divisor(bucket, weight), used, args))
            if not updated:
                passage.edit()
            self._steps.append(iter(()) if updated else passage.updating())
        self._twice = deque(i for i, one in enumerate(self._passages) if one.bucket.optimizer.pauses > 1)
        self._last_resumed = -1
        if not updated:
            count(self._passages, args)

    def run(self, pending: PendingParams) -> None:
        if self._context.timing is Timing.FORWARD:
            self._run_behind_forward(pending)
        else:
            self._post_ahead(self._context.over_a_link)
            self._advance(slice(None), land=None)

    def _run_behind_forward(self, pending: PendingParams) -> None:
        context, passages = self._context, self._passages
        # A bucket's weights travel while later ones are updated, unless norms would queue behind them.
        # On a stream, forward would have to wait for all of those updates.
        on_a_link = context.transport.overlaps and context.worker.threaded
        waits = any(passage.bucket.specs[0].layerwise and not context.over_a_link for passage in passages)
        ahead = _UPDATES_AHEAD if on_a_link and not waits else 1
        context.worker.submit(partial(self._begin, ahead), ("update",))
        tasks = []
        for start, stop in _tasks(passages):
            buckets = [passage.bucket for passage in passages[start:stop]]
            phases = ("update", "gather") if any(bucket.plan.sharded for bucket in buckets) else ("update",)
            advance = partial(self._advance, slice(start + ahead, stop + ahead), len(buckets))
            task = context.worker.submit(advance, phases, reads=[self._args])
            tasks.append((task, tuple(bucket.flat_params for bucket in buckets)))
        pending.guard(tasks, possible=not self._program.memory.some_away)

    def _begin(self, ahead: int) -> None:
        self._post_ahead(True)
        self._advance(slice(ahead), land=0)

    def _post_ahead(self, receives: bool) -> None:
        # Gloo sends only once it has heard of the receive. Later, that would queue behind weights.
        if receives:
            for passage in self._passages:
                passage.expect()
        for passage, steps in zip(self._passages, self._steps, strict=True):
            if passage.bucket.optimizer.pauses:  # All buckets' norms then share one round trip.
                next(steps, None)

    def _advance(self, chosen: slice, land: int | None) -> None:
        """Update these buckets and start their gathers. Then wait for that many of the oldest, or for all."""
        for index in range(len(self._passages))[chosen]:
            # What a bucket sends back after its first pause travels while the next such bucket computes.
            while self._twice and self._last_resumed <= index:
                next(self._steps[following := self._twice.popleft()], None)
                self._last_resumed = following
            complete(self._steps[index])
            self._gathers.append(self._passages[index].gather())
        for _ in range(len(self._gathers) if land is None else land):
            if (gather := self._gathers.popleft()) is not None:
                with self._context.waiting(), phase("gather"):
                    gather.wait()
