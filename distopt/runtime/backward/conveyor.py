"""Keeps several buckets under way at one time, so that their round trips overlap."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from distopt.plan import Flow
from distopt.runtime.core.context import RankContext
from distopt.transport import complete


class Lead(NamedTuple):
    """A bucket waits for its messages once this many later buckets have been begun, or bytes of them sent."""

    buckets: int
    nbytes: int


ON_A_LINK = Lead(32, 16 << 20)


def lead_for(context: RankContext, flow: Flow) -> Lead:
    """The same on all ranks."""
    if context.over_a_link:
        return ON_A_LINK
    # On a thread, early gathers keep the transport busy anyway.
    ahead = not context.schedule.fixed_in_backward if context.worker.threaded else flow.lanes > 1
    return Lead(ahead, ahead)


class _Paused(NamedTuple):
    steps: Iterator[None]
    lane: int
    due: Lead


class Conveyor:
    """Takes turns among the buckets' `Steps`, in an order that depends on no timing. For the worker."""

    def __init__(self, lead: Lead, after_first_step: Callable[[], None]) -> None:
        self._lead, self._after_first_step, self._buckets, self._nbytes = lead, after_first_step, 0, 0
        self._paused: deque[_Paused] = deque()

    def add(self, work: Callable[[int], Iterator[None]], nbytes: int, overlaps: bool) -> None:
        """`work` is given a lane of scratch buffers, which is its own until it ends."""
        taken = {paused.lane for paused in self._paused}
        lane = next(lane for lane in count() if lane not in taken) if taken else 0
        if not (overlaps and self._lead.buckets):
            next(steps := work(lane), None)
            self._after_first_step()
            complete(steps)
            return
        self._buckets, self._nbytes = self._buckets + 1, self._nbytes + nbytes
        self._advance(work(lane), lane)
        self._after_first_step()
        while self._paused and self._is_due(self._paused[0].due):
            self._advance(*self._paused.popleft()[:2])

    def finish(self) -> None:
        while self._paused:
            self._advance(*self._paused.popleft()[:2])

    def _is_due(self, due: Lead) -> bool:
        return self._buckets >= due.buckets or self._nbytes >= due.nbytes

    def _advance(self, steps: Iterator[None], lane: int) -> None:
        for _ in steps:
            due = Lead(self._buckets + self._lead.buckets, self._nbytes + self._lead.nbytes)
            self._paused.append(_Paused(steps, lane, due))
            break
