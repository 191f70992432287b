"""A request to stop, which rides in the headers so that all ranks hear of it after one update."""

from typing import NamedTuple

from distopt.runtime.core.header import Call, Section, Verdict


class _Fields(NamedTuple):
    stop: int
    """The requests that no update has reported yet. A count loses none that comes after the header."""


class Notices:
    """It lasts as long as the optimizer. For the model's threads, but `request_stop` is safe anywhere."""

    def __init__(self, rank: int) -> None:
        self._rank, self._requests, self._heard = rank, 0, 0

    def request_stop(self) -> None:
        self._requests += 1

    def section(self, call: Call) -> Section:
        return Section(_Fields(min(self._requests - self._heard, 255)), "B")

    @staticmethod
    def asked(verdict: Verdict) -> bool:
        return any(verdict[_Fields].stop)

    def hear(self, verdict: Verdict) -> bool:
        """After an update. Returns whether any rank has asked to stop."""
        self._heard += verdict[_Fields].stop[self._rank]
        return self.asked(verdict)
