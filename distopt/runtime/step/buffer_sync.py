"""At each update, the model's buffers come from one rank."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from distopt.runtime.buckets import replicas
from distopt.runtime.buckets.buffers import Buffers, describe
from distopt.runtime.core.agreement import require_equal
from distopt.runtime.core.header import Call, Op, Section, Verdict
from distopt.runtime.core.tensors import digest
from distopt.runtime.grads.window import AccumulationWindow
from distopt.runtime.setup.inventory import Inventory

_SAME_SHAPE = (
    "Buffers are synced at each update, so they need one shape. List a cache that grows under `unshared`."
)


class _Fields(NamedTuple):
    has_buffers: bool
    standing: int
    """They come from the first rank that has the highest."""
    early: int
    """A digest of their names and shapes."""
    late: int


class BufferSync:
    """For the model's threads."""

    def __init__(self, window: AccumulationWindow, inventory: Inventory) -> None:
        self._window, self._context = window, window.context
        # DDP syncs the buffers itself, in forward.
        self._buffers = Buffers(
            nn.Module() if inventory.ddp else inventory.module, inventory.sharing.syncs_buffer
        )
        self.refresh = self._buffers.refresh
        self._source, self._late_agree = 0, True

    def section(self, call: Call) -> Section:
        window, buffers = self._window, self._buffers
        early, late = {}, {}
        if buffers and call.op is Op.UPDATE:
            early, late = describe(buffers.named()), describe(buffers.named(late=True))
        standing = (0 if window.bad_batch else 2) + (window.weight > 0)
        fields = _Fields(
            bool(buffers), standing, digest(early) if early else 0, digest(late) % 2**32 if late else 0
        )
        return Section(fields, "?BQI", partial(self._judge, early))

    def _judge(self, early: Mapping[str, Any], verdict: Verdict) -> None:
        if not (verdict.reduces or verdict.only_norm):
            require_equal(self._context.control, verdict[_Fields].early, early, _SAME_SHAPE)

    @staticmethod
    def on_any_rank(verdict: Verdict) -> bool:
        return any(verdict[_Fields].has_buffers)

    def hear(self, verdict: Verdict) -> None:
        """Before an update: learn whose buffers to take, and whether all ranks have the same late ones."""
        everyone = verdict[_Fields]
        late_agree = len(set(everyone.late)) == 1
        if self._late_agree and not late_agree:
            names = ", ".join(self._buffers.named(late=True)) or "none"
            warnings.warn(
                f"The buffers that were registered after wrap() are not synced, because the ranks differ in "
                f"their names or shapes (this rank has {names}). Register them alike, or before wrap() and "
                "under `unshared`.",
                stacklevel=2,
            )
        self._source, self._late_agree = everyone.standing.index(max(everyone.standing)), late_agree

    def sync(self) -> None:
        if self._buffers:
            named = self._buffers.named() | (self._buffers.named(late=True) if self._late_agree else {})
            context, what = self._context, self._window.progress.during("the buffers")
            replicas.broadcast(context, context.transport, list(named.values()), self._source, what)
        self._window.note_buffers_synced()
