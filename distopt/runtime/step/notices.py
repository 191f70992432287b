"""What the ranks say in their headers that changes no update: a request to stop, and who has saved."""

import warnings
from enum import IntEnum
from typing import NamedTuple

from distopt.runtime import shard
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.header import Call, Section, Verdict


class Saved(IntEnum):
    """What a rank has done with its part of the state since the last update."""

    HOLDS_ALL = 0
    NOTHING = 1
    SHARD = 2


class _Fields(NamedTuple):
    stop: int
    """The requests that no update has reported yet. A count loses none that comes after the header."""
    saved: int


class Notices:
    """It lasts as long as the optimizer. For the model's threads, but `request_stop` is safe anywhere."""

    def __init__(self, context: RankContext) -> None:
        self._context, self._requests, self._heard = context, 0, 0
        self._partial = context.ownership.sharded and context.rank not in context.ownership.mirrors
        self._pickles = shard.pickles

    def request_stop(self) -> None:
        self._requests += 1

    def section(self, call: Call) -> Section:
        saved = Saved.NOTHING if shard.pickles == self._pickles else Saved.SHARD
        stop = min(self._requests - self._heard, 255)
        return Section(_Fields(stop, saved if self._partial else Saved.HOLDS_ALL), "2B")

    def hear(self, verdict: Verdict) -> bool:
        """After an update. Returns whether any rank has asked to stop."""
        context, headers = self._context, verdict[_Fields]
        self._heard += headers.stop[context.rank]
        if headers.saved[context.rank] == Saved.SHARD:
            self._pickles = shard.pickles
            owners = context.ownership.owners
            saved = {rank % owners for rank, own in enumerate(headers.saved) if own != Saved.NOTHING}
            if len(saved) < owners:
                savers = context.ranks_where(map(Saved.SHARD.__eq__, headers.saved))
                warnings.warn(
                    f"Only {savers} saved optimizer.state_dict(), which is one rank's shard: the rest of "
                    "the state is in no file. First call "
                    f"optimizer.consolidate_state_dict(to={context.control.group.ranks[context.rank]}) on "
                    "every rank, or use distopt.save().",
                    stacklevel=2,
                )
        return any(headers.stop)
