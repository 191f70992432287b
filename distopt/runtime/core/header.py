"""The header with which every backward and every collective call begins.

It is a small core, and sections that their owners pack and judge. Every rank sees the same headers and draws
the same conclusions, so they go on, or raise, together.
"""

import functools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from itertools import compress, islice
from typing import Any, NamedTuple

from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import Disagreement
from distopt.runtime.core.hyperparams import Hyperparams


class Op(IntEnum):
    BACKWARD = 0
    MICRO_STEP = 1
    UPDATE = 2
    CLIP = 3
    CHECK = 4
    ADD_GROUP = 5
    SAVE = 6
    LOAD = 7
    SHOW = 8
    METHOD = 9
    WEIGH = 10
    EXPORT = 11

    @property
    def needs_gradients(self) -> bool:
        """A rank in such a call takes part in the reductions of ranks that are still in backward."""
        return self <= Op.CLIP


CALLS = {
    Op.BACKWARD: "backward",
    Op.MICRO_STEP: "a step() inside the accumulation window",
    Op.UPDATE: "step() or flush()",
    Op.CLIP: "clip_grad_norm_()",
    Op.CHECK: "check_replicas()",
    Op.ADD_GROUP: "add_param_group()",
    Op.SAVE: "distopt.save()",
    Op.LOAD: "distopt.load()",
    Op.EXPORT: "distopt.export()",
    Op.SHOW: "ema_weights()",
    Op.METHOD: "a method of the optimizer's own that moves weights",
    Op.WEIGH: "optimizer.backward()",
}


class Call(NamedTuple):
    """What this rank is about to do."""

    op: Op
    hyper: Hyperparams | None = None
    """Set if the call may begin an update."""
    weight: float | None = None
    """The sample weight that `WEIGH` announces."""
    reached: Bits = 0
    """The parameters that the running backward reaches."""
    kept: Bits = 0
    """The kept gradients that this rank holds, in a call that is about to use them."""


class Header(NamedTuple):
    """The core: which call a rank is in, with what sample weight, and what may travel."""

    op: int
    window: int
    """A `WindowState`. It tells a rank that has left out a `step()` for which no header was needed."""
    closing: bool
    """This micro-batch ends the window."""
    unsent: bool
    """The rank has gradients that are not reduced yet."""
    cleared: bool
    """The rank has cleared gradients that are."""
    bystander: bool
    """The rank's `.grad` lacks the edits that the others made after backward."""
    sent_weight: float
    window_weight: float
    trainable: int
    """A digest of the shared parameters that may get a gradient."""
    live: bytes
    """A bit for each shared bucket that may get a gradient."""
    reached: bytes
    """A bit for each shared parameter of `Call.reached`."""

    def section(self) -> "Section":
        return Section(self, f"2B4?2dQ{len(self.live)}s{len(self.reached)}s")


class Section(NamedTuple):
    """One owner's part of a header. Its size is the same in every call, and on every rank."""

    fields: Any
    """A named tuple."""
    layout: str
    """Of the fields, for `struct`."""
    judge: Callable[["Verdict"], None] | None = None
    """Raises a `Disagreement` on all ranks or on none. It may run on the worker, and so reads no window."""
    follow: Callable[["Verdict"], None] | None = None
    """Runs first of all, and whatever the verdict, on the same thread."""


def pack(sections: Sequence[Section]) -> bytes:
    return struct.pack(_layout(sections), *[value for section in sections for value in section.fields])


def _layout(sections: Iterable[Section]) -> str:
    return "<" + "".join([section.layout for section in sections])


class Verdict:
    """What follows from all ranks' headers. It does not change once `Handshake.read` has returned it."""

    def __init__(self, sections: Sequence[Section], rows: Sequence[bytes]) -> None:
        columns = zip(*struct.iter_unpack(_layout(sections), b"".join(rows)), strict=True)
        self._sections = {type(own): own._make(islice(columns, len(own))) for own, *_ in sections}
        self.headers = headers = self[Header]
        self.weight = float(sum(headers.window_weight))
        self.in_backward = Op.BACKWARD in headers.op
        self.reduces = self.in_backward or any(headers.unsent) or any(headers.cleared)
        self.live_buckets = bits.union(headers.live)
        self.agreed_on_frozen = len(set(headers.trainable)) == 1
        self.error: Disagreement | None = None
        self.cleared: Bits = 0
        """The parameters whose current micro-batch is to be taken out of the reduced total."""
        self.zeroed: Bits = 0
        """Those of them that then count as having a gradient of zero."""

    def __getitem__(self, fields: type) -> Any:
        """A section of all ranks: each of its fields is a tuple by rank."""
        return self._sections[fields]

    @functools.cached_property
    def reached(self) -> tuple[Bits, Bits]:
        """The parameters that backward reaches on all ranks, and those that it reaches on only some."""
        headers = self.headers
        # A rank that has run no backward has launched none of the model's collectives either.
        ran = map(operator.or_, map(Op.BACKWARD.__eq__, headers.op), headers.unsent)
        rows = [int.from_bytes(row, "little") for row in set(compress(headers.reached, ran))] or [0]
        everywhere = functools.reduce(operator.and_, rows)
        return everywhere, functools.reduce(operator.or_, rows) & ~everywhere
