"""One reduction of all buckets, which every rank joins: from its backward, or from a call that waits for it.

header    what each rank is doing, and with what weight        posted at the first gradient
buckets   in the common schedule, as each becomes ready        on the lane, beside backward
trailer   which parameters were used, and when each arrived    posted when backward ends
"""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from distopt.errors import DistoptError
from distopt.plan.layout import ITEM_BYTES
from distopt.runtime.bucket import Bucket
from distopt.runtime.consumed import add_gradients
from distopt.runtime.dense import DenseReducer
from distopt.runtime.header import Op
from distopt.runtime.hyper import Hyper, Order
from distopt.runtime.lane import Ticket
from distopt.runtime.opening import Opening
from distopt.runtime.phases import phase
from distopt.runtime.reducer import Terms
from distopt.runtime.window import Window
from distopt.transport import Pending, SharedMemory

_IN_FLIGHT_BYTES = 16 << 20
_NEAR_IN_FLIGHT_BYTES = 12 << 20
_PATIENCE_S = 0.05
_HEADER_PATIENCE_S = 2.0


class Round:
    def __init__(self, window: Window, opening: Opening, hooked: bool = False) -> None:
        self.window, self.site, self.opening = window, window.site, opening
        self.apart = window.apart()
        self.averaged = hooked and not self.site.chain.keeps_local(self.site.update_count)
        """The user's comm hook reduces, and gradients arrive as functions that wait for it."""
        self.hyper: Hyper | None = opening.hyper if self.site.policy.early and opening.closing else None
        """Set if this round settles the update."""
        self.updates = self.hyper is not None and self.site.timing == "backward"
        gathers = self.site.policy.gathers_early and self.site.policy.sharded
        self._phases = ("reduce", "update", "gather")[: 1 + self.updates + (self.updates and gathers)]
        self.late: dict[int, Tensor] = {}
        """Second gradients of parameters whose bucket had left."""
        self._grads: list[Any] = [None] * len(window.params)
        self._had = np.zeros(len(window.params), bool)
        self._used = np.zeros(len(window.params), bool)
        # A weight that an earlier micro-batch will move must stay until backward is done with it.
        awaited = opening.live | window.used if self.updates else opening.live
        self._awaited: list[bool] = awaited.tolist()
        self._missing = [int(awaited[bucket.indices].sum()) for bucket in window.buckets]
        self._arrival = np.zeros(len(window.buckets), np.int32)
        self._arrivals = self._next = 0
        self._launched = [False] * len(window.buckets)
        self._opened: Ticket | None = None
        self._in_flight: deque[tuple[Ticket, int]] = deque()
        # A link needs a bucket to work on at all times. Shared memory needs only a core.
        near = isinstance(self.site.transport, SharedMemory)
        self._allowance, self._spared = (_NEAR_IN_FLIGHT_BYTES, 0) if near else (_IN_FLIGHT_BYTES, 1)
        self._reduced: list[Bucket] = []
        self._unchanged: list[tuple[int, Tensor | None]] = []
        """Kept gradients that no rank had anything to add to."""
        self._unfinished: Callable[[], None] | None = None
        self._gathers: list[Pending] = []
        self._trailer: Callable[[], np.ndarray] | None = None
        self._posted, self._trailer_lock = threading.Event(), threading.Lock()

    # On the thread that runs backward.

    def deliver(self, index: int, grad: Any, had: bool) -> None:
        """Take a parameter's gradient, or the news that it has none."""
        position = self.window.bucket_of[index]
        if self._launched[position]:
            if had:
                self.late[index] = add_gradients(self.late[index], grad) if index in self.late else grad
            return
        if grad is not None:
            held = self._grads[index]
            self._grads[index] = grad if held is None else add_gradients(held, grad)
        if had:
            self._had[index] = True
        if self._awaited[index]:
            self._awaited[index] = False
            self._missing[position] -= 1
            if not self._missing[position]:
                self._arrivals += 1
                self._arrival[position] = self._arrivals
                self._launch_ready()

    def _launch_ready(self) -> None:
        schedule, lane = self.window.schedule, self.site.lane
        while self._next < len(schedule) and not self._missing[schedule[self._next]]:
            if not lane.threaded and not self.opening.arrives_within(_HEADER_PATIENCE_S):
                return  # A peer may be waiting for this rank's backward to go on.
            self._open()
            bucket = self.window.buckets[schedule[self._next]]
            if bucket.plan.sparse and not lane.threaded:
                return  # It makes the host wait for the other ranks' row counts.
            self._collect(bucket)
            if self.updates and not lane.threaded and self._known_use(bucket) is None:
                return  # Its update needs the trailer, for which only a thread can wait.
            self._launch(schedule[self._next])
            self._next += 1
            self._hold_back()

    def _open(self) -> None:
        if self._opened is None:
            self._opened = self.site.lane.submit(self.opening.read)

    def _collect(self, bucket: Bucket) -> None:
        """Add gradients from before this backward that it did not touch, and note what this rank uses."""
        gradients, indices = self.window.gradients, bucket.indices
        for index in bucket.members:
            if self._grads[index] is None and (grad := gradients.take(index)) is not None:
                if self.averaged and not bucket.plan.local:
                    raise DistoptError(
                        f"DDP does not pass the gradient of {self.window.specs[index].name} to the "
                        "comm hook, because it was frozen when DDP was built. "
                        "Build DDP again, or drop `comm_hook`."
                    )
                self._grads[index], self._had[index] = grad, True
        self._had[indices] = (self._had[indices] | gradients.zeroed[indices]) & bool(gradients.weight)
        self._used[indices] = self._had[indices] | self.window.folded[indices]

    def _launch(self, position: int) -> None:
        bucket, lane = self.window.buckets[position], self.site.lane
        self._launched[position] = True
        grads = [self._grads[index] for index in bucket.members]
        for index in bucket.members:
            self._grads[index] = None
        if self.updates:
            bucket.touch(self.opening.live[bucket.indices])
        lane.borrow(grads)
        ticket = lane.submit(partial(self._process, position, grads), *self._phases)
        self._in_flight.append((ticket, bucket.plan.size * ITEM_BYTES[bucket.plan.dtype]))

    def _hold_back(self) -> None:
        """Let the lane catch up, so that few gradients are alive at once and it finds them in the cache.

        The peers may be waiting for this rank inside a collective of the model's own, so the wait is short,
        and each one that runs out doubles the allowance. Timing thus decides memory, and never a result.
        """
        flying = self._in_flight
        while len(flying) > self._spared and (
            flying[0][0].done or sum(n for _, n in flying) > self._allowance
        ):
            oldest = flying[0][0]
            if not oldest.done:
                with self.site.waiting():
                    oldest.wait(_PATIENCE_S)
            if oldest.done:
                flying.popleft()
            else:
                self._allowance *= 2

    def finish(self, failed: bool = False) -> int:
        """Send what is left, and wait for all of it. Returns a rank whose backward `failed`, or -1."""
        window, lane = self.window, self.site.lane
        self._open()
        lane.wait(self._opened)
        if self.opening.error is not None:
            lane.join()
            raise self.opening.error
        rest = [*window.schedule[self._next :], *range(window.shared_buckets, len(window.buckets))]
        for position in rest:
            if not failed:
                self._collect(window.buckets[position])
            if self._missing[position] and self.opening.op is Op.BACKWARD:
                self._arrival[position] = len(window.buckets) + 1
        self._post_trailer(failed)
        for position in rest:
            self._launch(position)
        lane.submit(self._conclude)
        with self.site.waiting():
            lane.join()
            flags = self._flags()

        arrival = flags[len(window.shared) : -2]
        window.schedule.sort(key=arrival.__getitem__)
        window.used = np.where(window.consumed, window.used, False) | self._used_anywhere()
        window.reductions += 1
        window.contributed = (window.contributed & window.consumed) | self._had
        window.unsent[:] = False
        for bucket in self._reduced:
            if not bucket.plan.consumed:
                window.publish(bucket)
        for index, grad in self._unchanged:
            if grad is not None:  # A copy, since under DDP it lies in DDP's bucket.
                window.gradients.publish(index, grad / window.gradients.kept_scale)
        return int(flags[-1]) - 1

    def latecomer(self) -> str | None:
        """A parameter that, on some rank, got a gradient after its bucket had left."""
        position = int(self._flags()[-2]) - 1
        if position < 0:
            return None
        shared = self.window.shared
        return self.window.specs[shared[position]].name if position < len(shared) else "an ignored parameter"

    def _post_trailer(self, failed: bool) -> None:
        window = self.window
        late = [np.searchsorted(window.shared, index) + 1 for index in self.late]
        tail = [max(late, default=0), self.site.rank + 1 if failed else 0]
        flags = np.concatenate([self._used[window.shared], self._arrival[: window.shared_buckets], tail])
        self._trailer = self.site.control.post_maximum(flags, self.site.during("the end of backward"))
        self._posted.set()

    # On the lane.

    def _await_backward(self) -> None:
        while not self._posted.wait(0.1):
            self.site.require_working()

    def _flags(self) -> np.ndarray:
        self._await_backward()
        assert self._trailer is not None
        with self._trailer_lock:
            return self._trailer()

    def _used_anywhere(self) -> np.ndarray:
        return self.window.merge(self._used, self._flags()[: len(self.window.shared)].astype(bool))

    def _known_use(self, bucket: Bucket) -> np.ndarray | None:
        """Which of the bucket's parameters any rank used, if this rank can tell without the trailer."""
        indices = bucket.indices
        if (used := self._used[indices]).all():
            return used
        used = used | self.window.used[indices]
        frozen_everywhere = ~self.opening.live[indices] & self.opening.agreed_on_frozen
        return used if (used | frozen_everywhere | self.apart[indices]).all() else None

    def _terms(self, bucket: Bucket) -> Terms:
        site, rows = self.site, self.opening.rows
        fresh, scale = self.window.gradients.weight, site.chain.loss_scale()
        if self.apart[bucket.members[0]]:
            own = rows[site.rank]
            return Terms(site.alone, [float(own["mass"])], float(own["weight"]), fresh, scale)
        transport = site.for_tables if bucket.plan.table else site.transport
        return Terms(transport, self.opening.masses, self.opening.weight, fresh, scale, self.averaged)

    def _process(self, position: int, grads: list[Any]) -> None:
        if self.opening.error is not None:
            return
        bucket = self.window.buckets[position]
        terms = self._terms(bucket)
        live = self.opening.live[bucket.indices].any() if terms.alone else self.opening.live_buckets[position]
        if not bucket.plan.local and self.opening.live_buckets[position]:
            bucket.dormant = False
        if terms.averaged:
            grads[:] = [grad and grad() for grad in grads]
        if self.updates and self._known_use(bucket) is None:
            # Its owners may overwrite a weight that is frozen only here, and that backward still needs.
            self._await_backward()
        updated = False
        if live and any(terms.masses):
            updated = self._reduce(bucket, grads, terms)
            self._reduced.append(bucket)
        elif not bucket.plan.consumed and not terms.averaged:
            self._unchanged.extend(zip(bucket.members, grads, strict=True))
        grads.clear()
        if self.updates and self.opening.weight:
            writes = bucket.weights and bucket.weights.others and self.window.used[bucket.indices].any()
            if writes and not (live and any(terms.masses)):
                self._flags()  # No reduction has shown that the other ranks are done with these weights.
            self._update(bucket, terms.weight, updated)

    def _reduce(self, bucket: Bucket, grads: list[Any], terms: Terms) -> bool:
        """True if the bucket was updated in the same pass."""
        unsent, reducer = self.window.unsent[bucket.indices], bucket.reducer
        if terms.transport.overlaps and not self.site.policy.early and isinstance(reducer, DenseReducer):
            # This bucket travels while the one before is summed. Early gathers keep the link busy anyway.
            with phase("reduce"):
                finish = reducer.begin(grads, unsent, terms, False, len(self._reduced) % 2)
            self._finish_sum()
            self._unfinished = finish
            return False
        self._finish_sum()
        if self.updates and (used := self._known_use(bucket)) is not None:
            assert self.hyper is not None
            if bucket.reduce_into_update(grads, unsent, terms, used, Order(self.hyper)):
                return True
        with phase("reduce"):
            reducer.reduce(grads, unsent, terms, transient=self.updates and bucket.plan.consumed)
        return False

    def _finish_sum(self) -> None:
        finish, self._unfinished = self._unfinished, None
        if finish is not None:
            with phase("reduce"):
                finish()

    def _update(self, bucket: Bucket, weight: float, updated: bool) -> None:
        assert self.hyper is not None
        used = self._known_use(bucket)
        if used is None:
            used = (self._used_anywhere() | self.window.used)[bucket.indices]
        grad = bucket.reducer.result(weight)
        if not updated:
            bucket.update(grad, used, Order(self.hyper))
        if self.site.policy.gathers_early:
            self._gathers.append(bucket.gather(grad, used))

    def _conclude(self) -> None:
        self._finish_sum()
        for gather in self._gathers:
            with phase("gather"):
                gather.wait()
