"""As under DDP, the model's buffers come from one rank when a forward begins, if the last one has trained.

Until then they are each rank's own, so the loop may reduce them. After an update, a forward that trains takes
part in a broadcast, and so it does after a backward that is expected to be followed by another. Any other may
be a single rank's, so it fetches them instead. Where DDP has no say, as when a rank had no data, or where
forward is out of sight, they are copied in `step()`.
"""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distopt._compat.autograd import in_backward
from distopt._compat.calls import before_calls, is_compiled, was_traced
from distopt.runtime.buckets import replicas
from distopt.runtime.buckets.buffers import Buffers, describe, is_writable, preserved
from distopt.runtime.core.agreement import require_equal
from distopt.runtime.core.fetch import Kind, Part, Question
from distopt.runtime.core.header import Call, Op, Section, Verdict
from distopt.runtime.core.tensors import digest
from distopt.runtime.grads.window import AccumulationWindow
from distopt.runtime.setup.inventory import Inventory
from distopt.transport import Collective, Group, Pending

_SAME_SHAPE = (
    "Buffers are synced at each update, so they need one shape. List a cache that grows under `unshared`."
)
# The first rank may never begin a forward. After so long, it has made any edit that another rank has.
PATIENCE_S = 5.0
# The first rank keeps copies for the others for so many forwards between two handshakes.
_MOST_AHEAD = 256


class _Fields(NamedTuple):
    has_buffers: bool
    standing: int
    """They come from the first rank that has the highest."""
    seen: bool
    """The rank has seen a forward begin since the last update."""
    follows: bool
    early: int
    """A digest of their names and shapes."""
    late: int


_BEST = 3


class _Live(dict[str, dict[Any, Part]]):
    """Unlike a dict, it can be referred to weakly."""


class BufferSync:
    """It lasts as long as the optimizer. For the model's threads."""

    def __init__(self, window: AccumulationWindow, inventory: Inventory) -> None:
        """Collective."""
        self.window, self._context = window, window.context
        context = self._context
        # DDP syncs the buffers itself, in forward.
        self._model = nn.Module() if inventory.ddp else inventory.module
        self._buffers = Buffers(self._model, inventory.sharing.syncs_buffer)
        self.refresh = self._buffers.refresh
        self._source, self._late_agree, self._defers = 0, True, False
        self._due: dict[str, Tensor] | None = None
        """The buffers as they were in `step()`, until their broadcast has begun."""
        self._seen = self._ever_seen = self._taken = self._offered = False
        self._follows = False
        """The last forward has trained, and was not under `no_sync()`."""
        self.syncing: Callable[[], bool] = lambda: True
        self._forwards, self._reductions, self._expected = (0, 0), 0, 0
        self._epoch, self._live, self._sent = 0, _Live(), Pending()
        self._open: Callable[[], None] = lambda: None
        self._flats: list[Tensor] = []
        self._transport: Collective | None = None
        self._members = members = context.same_place
        """Along a tensor-parallel axis, buffers may be meant to differ."""
        self._first, self._among = members[0], context.among(members)
        if any(context.control.numbers(bool(self._buffers), "the other ranks' buffers")) and members[1:]:
            # On the buckets' own, it would have to queue behind an update that runs beside forward.
            data = self._among.group
            group = Group(
                data.ranks, data.rank, data.backend, data.timeout_s, False, data.options, data.device
            )
            self._transport = Collective(group)
            context.on_close(self._close)
            self._transport.prime(context.device)
            context.shelf.serve()
            context.offer(Kind.BUFFERS, self._live)

    def section(self, call: Call) -> Section:
        window, buffers = self.window, self._buffers
        if call.op.needs_gradients:
            self._taken = True  # It is too late for forward, and `step()` will see to them.
            self._broadcast()
            # `module.compile()` has pushed the gates aside, but the next ones will stand before it.
            self._seen |= not self._ever_seen and is_compiled(self._model)
            self._sent.wait()
        early, late = {}, {}
        if buffers and call.op is Op.UPDATE:
            early, late = describe(buffers.named()), describe(buffers.named(late=True))
        standing = (0 if window.bad_batch else 2) + (window.weight > 0)
        digests = digest(early) if early else 0, digest(late) % 2**32 if late else 0
        follows = self._follows and call.op is Op.BACKWARD and not window.bad_batch
        fields = _Fields(bool(buffers), standing, self._seen, follows, *digests)
        return Section(fields, "?B??QI", partial(self._judge, early))

    def _judge(self, early: Mapping[str, Any], verdict: Verdict) -> None:
        if not verdict.reduces:
            require_equal(self._context.control, verdict[_Fields].early, early, _SAME_SHAPE)

    @staticmethod
    def on_any_rank(verdict: Verdict) -> bool:
        return any(verdict[_Fields].has_buffers)

    def note_reduced(self, verdict: Verdict) -> None:
        """Expect as many backwards as the last update had."""
        self._reductions += 1
        if self._transport is None:
            return
        self._context.shelf.retain(Kind.BUFFERS, ())
        if self._reductions < self._expected and all(verdict[_Fields].follows):
            self.defer()
            self._open()
            self._close_gates()

    # In step().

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
        standings = list(map(everyone.standing.__getitem__, self._members))
        self._source, self._late_agree = standings.index(max(standings)), late_agree
        usual = min(everyone.standing) == _BEST and not self._context.ownership.drifts
        self._defers = usual and all(everyone.seen)
        self._reductions, self._expected = 0, self._reductions

    def _named(self) -> dict[str, Tensor]:
        named = self._buffers.named() | (self._buffers.named(late=True) if self._late_agree else {})
        return {name: buffer for name, buffer in named.items() if is_writable(buffer)}

    def sync(self) -> None:
        if self._defers:
            self.defer()
        elif self._buffers:
            context, what = self._context, self.window.progress.during("the buffers")
            replicas.broadcast(context, self._among, list(self._named().values()), self._source, what)
        self.window.note_buffers_synced()

    def defer(self) -> None:
        """All ranks call this after the same handshake."""
        if self._transport is not None and not self._context.ownership.drifts:
            self._due, self._taken, self._epoch = self._named(), False, self._context.shelf.epoch
            self._offered = False
            self._context.shelf.retain(Kind.BUFFERS, ())
            self._live[""] = {None: Part(self._now)}

    def watch(self) -> None:
        """Look out for the next forward, unless the compiler has hidden all so far."""
        self._open()
        self._ever_seen, self._seen, self._follows = self._ever_seen or self._seen, False, False
        if self._transport is None:
            return
        if self._ever_seen or not self.window.count or not was_traced(self._model):
            self._close_gates()

    def _close_gates(self) -> None:
        self._open = before_calls(self._buffers.owners(), self._enter, hide=not self._ever_seen)

    def _close_first_gate(self) -> None:
        self._open()
        self._open = before_calls([self._model], self._enter, hide=False)

    @contextlib.contextmanager
    def preserved(self, model: nn.Module) -> Iterator[None]:
        """Undoes whatever is done to the model's buffers inside."""
        before = self._taken, self._offered, self._follows
        try:
            with preserved(model):
                yield
        finally:
            self._taken, self._offered, self._follows = before

    # In forward.

    def _enter(self, module: nn.Module) -> Callable[[], None] | None:
        """Returns what is to be done after the module's call."""
        self._open()
        if self._context.worker.is_this_thread() or self._context.failure is not None:
            return None
        self._seen = self._ever_seen = True
        if in_backward():  # An activation checkpoint repeats a forward.
            return self._close_gates
        context, trains = self._context, torch.is_grad_enabled() and (module.training or self._model.training)
        with context.all_or_nothing():
            if self._due is None:
                if self._follows and module is self._model:
                    self._fetch_again(trains)
            elif trains:
                self._broadcast()
            elif not self._taken:
                self._fetch()
        usual = context.accumulation.steps == 1 and not context.ownership.drifts
        self._follows = trains and usual and module is self._model and self.syncing()
        if self._due is not None:
            return self._close_gates
        return self._close_first_gate if usual and module is self._model else None

    def _now(self) -> list[Tensor]:
        """The due buffers. One that has another shape by now is left out, with the old one in its place."""
        named = self._named()
        pairs = ((named.get(name, old), old) for name, old in (self._due or {}).items())
        return [new if (new.shape, new.dtype) == (old.shape, old.dtype) else old for new, old in pairs]

    def _offer(self, tensors: list[Tensor]) -> None:
        if not self._offered:
            self._offered = True
            self._context.shelf.keep((Kind.BUFFERS, self._epoch), {"": {None: Part(tensors.copy)}})

    def _fetch(self) -> None:
        context = self._context
        if context.rank == self._first:
            self._offer([buffer.detach().clone() for buffer in self._now()])
        else:
            question = Question((Kind.BUFFERS, self._epoch), [("", None)], patience_s=PATIENCE_S)
            (values,) = context.shelf.reader.values(question, self._first, "the buffers")["", None]
            replicas.overwrite(self._now(), values)
        self._taken = True

    def _fetch_again(self, trains: bool) -> None:
        """A rank keeps its own if the first rank runs no such forward."""
        shelf, named, (epoch, number) = self._context.shelf, self._named(), self._forwards
        epoch, number = self._forwards = shelf.epoch, number + 1 if epoch == shelf.epoch else 1
        version = Kind.BUFFERS, self._forwards
        if self._context.rank == self._first:
            copies = [buffer.detach().clone() for buffer in named.values()]
            parts = {"names": Part(tuple(named)), "values": Part(copies.copy)}
            shelf.keep(version, {} if self.window.bad_batch else {"": parts})  # type: ignore[dict-item]
            shelf.drop((Kind.BUFFERS, (epoch, number - _MOST_AHEAD)))
            return
        names = [("", "names"), ("", "values")]
        question = Question(version, names, patience_s=math.inf if trains else PATIENCE_S)
        if answers := shelf.reader.values(question, self._first, "the buffers"):
            for name, values in zip(*(answers[one][0] for one in names), strict=True):
                if (own := named.get(name)) is not None and (own.shape, own.dtype) == (
                    values.shape,
                    values.dtype,
                ):
                    replicas.overwrite([own], [values])

    def _broadcast(self) -> None:
        """The first rank does not wait, since its forward may be its own."""
        if self._due is None:
            return
        assert self._transport is not None
        context, what = self._context, self.window.progress.during("the first rank's buffers, for forward")
        messages = list(replicas.packed(context, self._now(), filled=context.rank == self._first))
        self._sent = Pending(
            self._transport.broadcast(one.flat.view(torch.uint8), 0, what) for one in messages
        )
        self._flats = [one.flat for one in messages]
        if context.rank == self._first:
            views = {
                id(buffer): view
                for one in messages
                for buffer, view in zip(one.tensors, one.views, strict=True)
            }
            self._offer([views[id(buffer)] for buffer in self._now()])
        else:
            with context.waiting():
                self._sent.wait()
            for one in () if self._taken else messages:
                replicas.overwrite(one.tensors, one.views)
        self._due = None
        self._open()

    def _close(self, together: bool) -> None:
        assert self._transport is not None
        self._open()
        now = [buffer.detach() for buffer in self._now()]
        self._live[""] = {None: Part(now.copy)}
        group, deadline = self._transport.group, time.monotonic() + PATIENCE_S
        works = [message.work for one in self._sent.messages for message in one.messages if message.work]  # type: ignore[attr-defined]
        while not (done := all(work.is_completed() for work in works)) and time.monotonic() < deadline:
            time.sleep(0.01)
        if not done or not (together or group.backend == "gloo"):
            group.abort()
        group.close()
