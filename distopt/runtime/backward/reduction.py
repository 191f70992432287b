"""One reduction of all buckets, which every rank joins: from its backward, or from a call that waits for it.

header    what each rank is doing, and with what weight        posted at the first gradient
buckets   in the common order, as each becomes full            on the worker, beside backward
trailer   which parameters were used, and when each arrived    posted when backward ends
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import is_not
from typing import Any

from torch import Tensor

from distopt.errors import DistoptError
from distopt.runtime.backward.bucket_tasks import BucketTasks, ReductionJob, ReductionResult
from distopt.runtime.backward.handshake import Handshake
from distopt.runtime.backward.rereads import CHECKED_UPDATES, Rereads
from distopt.runtime.backward.trailer import Trailer
from distopt.runtime.buckets.bucket import Bucket, OptimizedBucket
from distopt.runtime.buckets.norms import SquaredNorms
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.header import Op, Verdict
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.runtime.core.worker import Task
from distopt.runtime.grads.placeholder import add_gradients
from distopt.runtime.grads.window import AccumulationWindow

_PATIENCE_S = 0.05


class Reduction:
    """The half that runs on the model's threads: it fills the buckets, and hands them to `BucketTasks`."""

    def __init__(
        self, window: AccumulationWindow, handshake: Handshake, update: UpdateArgs | None, hooked: bool
    ) -> None:
        """With an `update`, each bucket's whole pipeline runs at once."""
        self.window, self.handshake = window, handshake
        self.context, self.program = context, program = window.context, window.program
        self.by_comm_hook = hooked and not window.progress.keeps_local
        """The user's comm hook reduces."""
        self.rereads = Rereads(context, checks=window.count < CHECKED_UPDATES)
        self.late: dict[int, Tensor] = {}
        """Second gradients of parameters whose bucket had left."""
        awaited = handshake.live
        self._phases: tuple[str, ...] = ("reduce",)
        if update is not None:
            self._phases += ("update",)
            if context.schedule.gathers_in_backward and context.ownership.sharded:
                self._phases += ("gather",)
            # A weight that an earlier micro-batch will move must stay until backward is done with it.
            awaited |= window.contents.used
        weight, loss_scale = window.gradients.weight, context.chain.loss_scale() or 1.0
        self._tasks = BucketTasks(
            ReductionJob(handshake, window.contents, weight, loss_scale, self.by_comm_hook, update)
        )
        self._grads: list[Any] = [None] * len(program.params)
        self._awaited = bytearray(bits.flags(awaited, len(program.params)))
        self._missing = [(awaited & bucket.mask).bit_count() for bucket in program.buckets]
        """For each bucket, how many of its parameters are still awaited."""
        self._without: Bits = 0
        """Parameters that have no gradient on this rank, although they get one from the user's comm hook."""
        self._had: Bits = 0
        self._arrivals, self._filled = [0] * len(program.buckets), 0
        self._next = 0
        """In the program's order."""
        self._launched: Bits = 0
        self._opened: Task | None = None
        self._in_flight: deque[tuple[Task, int]] = deque()
        self._in_flight_bytes = 0
        self._allowance, self._spared = context.transport.in_flight
        if update is None:  # Beside a gradient that waits for `step()`, a little more weighs little.
            self._allowance *= 2
        if not context.worker.threaded:  # DDP holds all gradients anyway, so nothing is gained by waiting.
            flow = program.flow
            self._allowance, self._spared = (
                flow.nbytes,
                len(program.buckets) if handshake.ddp else flow.buckets,
            )

    @property
    def squares(self) -> SquaredNorms | None:
        """Once it is finished: this rank's part of the norms, if its updates have used the gradient up."""
        return self._tasks.result.squares

    def deliver(self, index: int, grad: Any) -> None:
        """Take a parameter's gradient, or None as the news that it has none."""
        if self._awaited[index]:
            self._awaited[index], self._grads[index] = False, grad
            position = self.program.bucket_of[index]
            self._missing[position] -= 1
            if not self._missing[position]:
                self._arrivals[position] = self._filled = self._filled + 1
                self._launch_full()
        elif grad is None:
            return
        elif not self._launched >> index & 1:
            held = self._grads[index]
            self._grads[index] = grad if held is None else add_gradients(held, grad)
        elif not self._without >> index & 1:
            self.late[index] = add_gradients(self.late[index], grad) if index in self.late else grad

    def deliver_from_comm_hook(self, index: int, result: Callable[[], Tensor], had: bool) -> None:
        """`result` waits for the user's comm hook. `had` says whether this rank gave that a gradient."""
        if not had:
            self._without |= 1 << index
        self.deliver(index, result)

    def _launch_full(self) -> None:
        order, threaded = self.program.order, self.context.worker.threaded
        while self._next < len(order) and not self._missing[(bucket := order[self._next]).position]:
            self._open()
            if not threaded and not self._leaves_alike(bucket):
                return
            used = self._collect(bucket)
            # Without a thread, the worker is this one, and may be asked.
            if not threaded and self._tasks.job.update and self._tasks.known_use(bucket, used) is None:
                return  # Its update needs the trailer, for which only a thread can wait.
            self._launch(bucket, used)
            self._next += 1
            self._hold_back()

    def _leaves_alike(self, bucket: Bucket) -> bool:
        """Whether all ranks launch a full bucket at this point of backward. If not, all wait for its end.

        Without a thread, the model's own collectives and the buckets' must be in one order on all ranks.
        """
        self.context.worker.wait(self._opened)
        verdict = self._tasks.verdict
        if bucket.plan.sparse or not verdict.agreed_on_frozen:
            return False  # For a sparse one, the host has to wait for the other ranks' row counts.
        everywhere, disputed = verdict.reached
        if not self.handshake.ddp:
            return not disputed & bucket.mask
        # DDP hands over whole buckets of its own, so one parameter may hold up any other. It also hands over
        # unused parameters, for which a rank that updates in backward has to await the trailer.
        if self.handshake.fixes and self._tasks.known_use(bucket, bucket.slots_of(everywhere)) is None:
            return False
        return not disputed

    def _open(self) -> None:
        if self._opened is None:
            self._opened = self.context.worker.submit(self._tasks.open)

    def _collect(self, bucket: Bucket) -> Bits:
        """Add older gradients that this backward did not touch. Returns the slots that this rank uses."""
        gradients = self.window.gradients
        had = bucket.params_of(bits.of(map(is_not, self._grads[bucket.members], repeat(None))))
        for index in bits.members(bucket.mask & ~had):
            if (grad := gradients.take(index)) is not None:
                if self.by_comm_hook and not bucket.plan.local:
                    raise DistoptError(
                        f"DDP does not pass the gradient of {self.program.specs[index].name} to the "
                        "comm hook, because it was frozen when DDP was built. "
                        "Build DDP again, or drop `comm_hook`."
                    )
                self._grads[index] = grad
                had |= 1 << index
        if gradients.weight:
            self._had |= had & ~self._without | gradients.zeroed & bucket.mask
        return bucket.slots_of(self._had | self.window.contents.folded)

    def _launch(self, bucket: Bucket, used: Bits) -> None:
        worker, grads = self.context.worker, bucket.own_parts(self._grads[bucket.members])
        self._grads[bucket.members] = [None] * len(grads)
        self._launched |= bucket.mask
        if self._tasks.job.update and isinstance(bucket, OptimizedBucket):
            live = bucket.slots_of(self.handshake.live)
            self.rereads.hand_over(bucket, live, at_once=not live & ~used)
        task = worker.submit(partial(self._tasks.process, bucket, grads, used), self._phases, reads=grads)
        # One oversized gradient is free. Backward had to make room for it, and would wait long for its end.
        free = bucket.plan.portions > 1 and all(nbytes for _, nbytes in self._in_flight)
        self._in_flight.append((task, 0 if free else bucket.nbytes))
        self._in_flight_bytes += self._in_flight[-1][1]

    def _hold_back(self) -> None:
        """Let the worker catch up, so that few gradients are alive at once and it finds them in the cache.

        Without a thread it is the model's stream that waits, and all ranks have launched the same buckets.
        With one, the peers may be waiting for this rank inside a collective of the model's own. So the wait
        is short, and each one that runs out doubles the allowance. Timing decides memory, and never a result.
        """
        while len(self._in_flight) > self._spared and self._in_flight_bytes > self._allowance:
            oldest, nbytes = self._in_flight[0]
            if not oldest.done:
                with self.context.waiting():
                    oldest.wait(_PATIENCE_S)
            if oldest.done:
                self.context.worker.let_go(oldest)
                self._in_flight.popleft()
                self._in_flight_bytes -= nbytes
            else:
                self._allowance *= 2

    def finish(self, failed: bool = False) -> tuple[Verdict, Trailer]:
        """Send what is left, wait for all of it, and enter the result in the window."""
        worker, program, tasks = self.context.worker, self.program, self._tasks
        self.rereads.end()
        self._open()
        worker.wait(self._opened)
        if tasks.verdict.error is not None:
            worker.join()
            raise tasks.verdict.error
        rest = [*program.order[self._next :], *program.unshared_buckets]
        used = [0 if failed else self._collect(bucket) for bucket in rest]
        for bucket in rest:
            if self._missing[bucket.position] and self.handshake.op is Op.BACKWARD:
                self._arrivals[bucket.position] = len(program.buckets) + 1
        late = min(max(self.late, default=-1), program.shared.bit_length())
        own_used, culprit = self._had | self.window.contents.folded, self.context.rank if failed else -1
        tasks.post_trailer(Trailer(own_used, late, culprit, self._arrivals[: len(program.order)]))
        for bucket, slots in zip(rest, used, strict=True):
            self._launch(bucket, slots)
            if program.averaged:  # FSDP's gradients are all there, and each is freed once it is copied.
                self._hold_back()
        worker.submit(tasks.conclude)
        with self.context.waiting():
            worker.join()
        self._enter(tasks.result)
        program.learn(tasks.result.trailer.arrivals, tasks.verdict.live_buckets)
        return tasks.verdict, tasks.result.trailer

    def _enter(self, result: ReductionResult) -> None:
        window, contents, consumed = self.window, result.contents, self.program.consumed
        # A kept gradient is reduced anew each time. A consumed one adds to the total.
        used, contributed = (
            contents.used & consumed | result.used,
            contents.contributed & consumed | self._had,
        )
        window.note_reduced(contents._replace(used=used, contributed=contributed, unsent=0))
        for bucket in result.reduced:
            if not bucket.plan.consumed:
                window.publish(bucket, used)
        for bucket, grads in result.unchanged:
            for index, grad in enumerate(grads, bucket.members.start):
                if grad is not None:  # A copy, since under DDP it lies in DDP's bucket.
                    own = bucket.adapters[index - bucket.members.start]
                    window.gradients.publish(index, [own.as_gradient(grad / window.gradients.kept_scale)])
