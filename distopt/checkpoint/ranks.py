"""Steps that succeed or fail on all ranks together, however long a rank's disk takes."""

import contextlib
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from distopt.checkpoint.progress import Bar, Meter, Stopped
from distopt.errors import CheckpointError, DistoptError
from distopt.fields import format_ranks
from distopt.strategy.schema import LONGEST_WAIT_S
from distopt.transport import Control, Group

Result = TypeVar("Result")
Tell = Callable[[Result], Any]
Guard = Callable[[], AbstractContextManager[Any]]
_BEAT_S = 0.25
_STATUS = struct.Struct("<??QQ")
_TITLES = {"save": "Saving", "load": "Loading", "export": "Exporting"}
_REMEDIES = {
    "save": "Earlier checkpoints are intact. Mend the cause, such as a full disk, and save again.",
    "load": "Check the files and the file system, or load an older checkpoint.",
    "export": "An earlier export is intact. Mend the cause, such as a full disk, and export again.",
}


def _nothing(_: Any) -> None:
    return None


def _detached(work: Callable[[], Result]) -> Future[Result]:
    """Work on a thread that nobody has to wait for, since a disk may never answer."""
    outcome = Future[Result]()
    threading.Thread(target=_settle, args=[outcome, work], name="distopt-disk", daemon=True).start()
    return outcome


def _settle(outcome: Future[Result], work: Callable[[], Result]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


class Ranks(AbstractContextManager["Ranks"]):
    """`guard` surrounds whatever leaves the ranks out of step if it is cut short. Use it in a `with`."""

    def __init__(self, control: Control, guard: Guard, action: str, shown: bool = True) -> None:
        self.control, self.guard, self.action = control, guard, action
        self.rank, self.size, self.timeout_s = control.group.rank, control.group.size, control.group.timeout_s
        self.meter, self._what = Meter(), f"the other ranks to {action} a checkpoint"
        self._bar = Bar(_TITLES[action]) if shown and not self.rank else None

    @classmethod
    def alone(cls, action: str, shown: bool = True) -> "Ranks":
        return cls(Control(Group([0], 0, "gloo", LONGEST_WAIT_S)), contextlib.nullcontext, action, shown)

    def __exit__(self, *_: object) -> None:
        self.meter.stopped = True
        if self._bar is not None:
            self._bar.close()

    def run(self, work: Callable[[], Result], tell: Tell[Result] = _nothing) -> tuple[Result, list[Any]]:
        """This rank's result, and what each rank tells of its own. If one rank raises, all do."""
        result: Any = None
        cause = None
        with self.guard():
            try:
                result = work()
                told, message = tell(result), None
            except Stopped:  # Another rank has the reason.
                told = message = None
            except Exception as error:
                cause, told, message = error, None, self._explain(error)
            everyone = self.control.exchange((message, told), self._what)
        if complaint := self.control.first_complaint([message for message, _ in everyone]):
            message, ranks = complaint
            where = f"On {format_ranks(ranks)}: " if len(ranks) < self.size else ""
            raise CheckpointError(where + message) from (None if isinstance(cause, DistoptError) else cause)
        return result, [told for _, told in everyone]

    def on_disk(self, work: Callable[[], Result], tell: Tell[Result] = _nothing) -> tuple[Result, list[Any]]:
        """Like `run`, for work that needs no particular thread, and may be left behind.

        It may take as long as the meter moves. If that stands still for the timeout, all ranks raise.
        """
        with self.guard():
            outcome = _detached(work)
            self._watch(outcome)

        def result() -> Result:
            if not outcome.done():
                raise CheckpointError(
                    f"Could not {self.action} the checkpoint, because the disk or the store has not answered "
                    f"for {self.timeout_s:g} s. Try again, and if it is only slow, raise `timeout_s`."
                )
            return outcome.result()

        return self.run(result, tell)

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Like `on_disk`, for work of the first rank alone. All get its result."""
        return self.on_disk(lambda: None if self.rank else work(), lambda own: own)[1][0]

    def clean_up(self, work: Callable[[], object]) -> None:
        """After a failure. The first rank does it, and does not wait long: the disk may be the cause."""
        if not self.rank:
            wait([_detached(work)], self.timeout_s / 2)

    def here(self, work: Callable[[], Result]) -> Result:
        """Like `run`, for long work on this thread. The others wait for as long as the meter moves."""
        outcome = Future[Result]()
        with self.guard():
            watch = _detached(lambda: self._watch(outcome))
            _settle(outcome, work)
            watch.result()
        return self.run(outcome.result)[0]

    def _watch(self, outcome: Future[Any]) -> None:
        """Tell each other how far each is, until all have ended or got stuck."""
        meter, stuck = self.meter, False
        meter.moved = time.monotonic()
        while True:
            done = bool(wait([outcome], 0 if stuck else min(_BEAT_S, self.timeout_s / 10)).done)
            stuck = not done and (stuck or time.monotonic() - meter.moved > self.timeout_s)
            failed = done and outcome.exception() is not None
            own = _STATUS.pack(done or stuck, failed, meter.done, meter.total)
            over, failures, dones, totals = zip(
                *map(_STATUS.unpack, self.control.post(own, self._what)()), strict=True
            )
            if all(over):
                return
            meter.stopped |= any(failures)
            if self._bar is not None:
                self._bar.show(sum(dones), sum(totals))

    def _explain(self, error: Exception) -> str:
        if isinstance(error, DistoptError):
            return str(error)
        cause = f"{type(error).__name__}: {error}"
        return f"Could not {self.action} the checkpoint ({cause}). {_REMEDIES[self.action]}"
