"""This rank's parts of the gradient and the state, as any rank can fetch them.

The rule that makes it safe: a rank changes its parts only after a handshake, for which it needs every reader.
The *epoch* counts the handshakes. A question names the reader's, and the owner waits until it has done all
that follows from that one. What has to change at another time, or to outlast a handshake, is copied first,
and is *kept* under the number of its version.
"""

import contextlib
import threading
import time
import weakref
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.errors import DistoptError
from distopt.runtime.core.fetch import Kind, Parts, Question, Reader, Version, answer_to, on_host
from distopt.runtime.core.worker import CommWorker, Mark
from distopt.transport import Group, NotYet, Responder, Send

_KEPT_STATES = 2
# An owner waits so long, and then tells the reader to ask again.
_MOMENT_S = 0.02
# close() waits this long for the other ranks to close too, so that the memory is free when it returns.
_CLOSING_S = 1.0
# torch deals out a few streams of each priority in turn. With one of NCCL's or FSDP's, a new stream could
# be the very one whose collective awaits the reader.
_PRIORITY = -2


def _saved(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    if type(values) is Tensor and values.layout == torch.strided and values.numel() and not values.any():
        return torch.zeros((), dtype=values.dtype, device="cpu").expand(values.shape)
    return values.detach().to("cpu", copy=True)


def copied(parts: Parts, copy: Callable[[Any], Any] = _saved) -> Parts:
    return {
        name: {key: part._replace(values=copy(part.values)) for key, part in own.items()}
        for name, own in parts.items()
    }


class Shelf:
    """Its methods are for the model's threads, but the worker may `keep`. The responder's thread answers."""

    def __init__(self, group: Group, device: torch.device, worker: CommWorker) -> None:
        self._group, self.device, self._worker = group, device, worker
        self.epoch = self._posted = self._settled = 0
        self._rewrites = 0
        self._live: dict[Kind, Callable[[], Parts | None]] = {}
        self._kept: dict[Version, tuple[Parts, Mark]] = {}
        self._mark = Mark()
        self._changed = threading.Condition()
        """Also held while a part is being sent."""
        self._closed = self._has_left = self._is_over = False
        self._problem: str | None = None
        self._stream: Any = None
        self._responder: Responder | None = None
        self.cache: OrderedDict[Any, Tensor] = OrderedDict()
        self._reader: Reader | None = Reader(self)

    @property
    def reader(self) -> "Reader":
        assert self._reader is not None
        return self._reader

    def serve(self) -> None:
        """Collective. From now on, other ranks can fetch."""
        if self._responder is None and self._group.size > 1:
            self._responder = Responder(self._group, self._answer, self._clear)
            weakref.finalize(self.reader, self._responder.leave).atexit = False

    def offer(self, kind: Kind, parts: Parts) -> None:
        """They are held weakly, since they lead to the model."""
        self._live[kind] = weakref.ref(parts)

    def version(self, kind: Kind) -> Version:
        return kind, self._rewrites if kind is Kind.STATE else self.epoch

    # From epoch to epoch.

    def note_posting(self) -> None:
        self.settle()
        self._posted += 1

    def note_heard(self, met: bool) -> None:
        """All ranks have posted their headers. If they have `met`, none will read the state as it was."""
        self.epoch = self._posted
        self.cache.clear()
        if met and self._rewrites:
            self.retain(Kind.STATE, ())
            self._rewrites = 0

    def settle(self, anew: bool = False) -> None:
        """All that follows from the last handshake has been done, or been given to the worker."""
        if anew or self._settled != self.epoch:
            mark = self._worker.mark()
            with self._changed:
                self._settled, self._mark = self.epoch, mark
                self._changed.notify_all()

    def keep(self, version: Version, parts: Parts) -> None:
        mark = self._worker.mark_here()
        with self._changed:
            self._kept[version] = parts, mark
            self._changed.notify_all()

    def drop(self, version: Version) -> None:
        with self._changed:
            self._kept.pop(version, None)

    def retain(self, kind: Kind, numbers: Collection[Any]) -> None:
        """Drop the other kept versions."""
        if self._kept:
            with self._changed:
                pairs = self._kept.items()
                self._kept = {key: own for key, own in pairs if key[0] is not kind or key[1] in numbers}

    @contextlib.contextmanager
    def rewriting(self, names: Collection[str] | None = None) -> Iterator[None]:
        """Around a change of some parameters' state that all ranks make, but each in its own time."""
        if self._responder is not None and (live := self._live[Kind.STATE]()):
            self.keep(self.version(Kind.STATE), copied({name: live[name] for name in names or live}))
            with self._changed:
                # The first version stays, since a reader that is behind is most likely there.
                if (number := self._rewrites - _KEPT_STATES) > 0 and (Kind.STATE, number) in self._kept:
                    first, mark = self._kept[Kind.STATE, 0]
                    later, _ = self._kept.pop((Kind.STATE, number))
                    self._kept[Kind.STATE, 0] = {**later, **first}, mark
        try:
            yield
        finally:
            self.cache.clear()
            with self._changed:
                self._rewrites += 1
                self.settle(anew=True)

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """Around a change of where the parts are, but not of their values."""
        with self._changed:
            yield
            self.settle(anew=True)

    # The end.

    def fail(self) -> None:
        self._problem = "a step broke off half-way. Restart from the last checkpoint."
        if self._responder is not None:
            self._responder.abort()

    def close(self, offers: dict[Kind, Parts]) -> None:
        """The parts stay, without the model, until no rank can ask for them."""
        reader, self._reader = weakref.ref(self.reader), None
        self.cache.clear()
        if self._problem is None and (self._responder is not None or reader() is not None):
            self.settle(anew=True)
            last = {kind: copied(parts, lambda values: values) for kind, parts in offers.items()}
            if reader() is not None and Kind.STATE in last:  # It may be held for long.
                last[Kind.STATE] = copied(last[Kind.STATE], on_host)
            self._live = {kind: last.get(kind).copy for kind in last}  # type: ignore[union-attr]
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._has_left = reader() is None
        if self._is_over and self._has_left:
            self._clear()

    def _clear(self) -> None:
        """No rank can ask any more."""
        with self._changed:
            if self._closed:
                self._live, self._kept = {}, {}
            self._is_over = True

    def await_others(self) -> None:
        if self._responder is not None and (self._has_left or self._problem):
            self._responder.join(_CLOSING_S)

    # Answering.

    def _find(self, question: Question) -> tuple[Parts, Mark]:
        (kind, number), patience = question.version, question.patience_s

        def is_there() -> bool:
            if self._settled < question.epoch or question.version in self._kept:
                return self._settled >= question.epoch
            if patience is not None:
                return self._closed or self._posted > question.epoch or question.waited_s > patience
            return kind is not Kind.STATE or self._rewrites >= number or self._settled > question.epoch

        def is_hopeless() -> bool:
            return self._closed or self._problem is not None or question.waited_s > self._group.timeout_s

        if not self._changed.wait_for(lambda: is_there() or is_hopeless(), _MOMENT_S):
            raise NotYet
        if self._problem is not None or not is_there():
            raise DistoptError(
                self._problem
                or "it has not got as far as the rank that asks. Call step() and load_state_dict() on every "
                "rank, run the same training forwards there, and if a rank is only slow, raise `timeout_s`."
            )
        live = None
        if kind in self._live:  # If the parts are gone, the optimizer is about to be closed.
            self._changed.wait_for(lambda: self._closed or self._live[kind]() is not None, _CLOSING_S * 10)
            live = self._live[kind]() if kind in self._live else None
        now = {Kind.GRADIENT: self._settled, Kind.STATE: self._rewrites}.get(kind, number)
        if question.version in self._kept:
            parts, mark = self._kept[question.version]
            if kind is Kind.STATE:  # A rewrite keeps only what it changes.
                later = [own for key, (own, _) in self._kept.items() if key[0] is kind and key[1] >= number]
                return ChainMap(*later, live or {}), self._mark  # type: ignore[arg-type]
            return parts, mark
        if now != number or live is None:
            raise DistoptError("it has gone on, and has other values by now. Read or clone them sooner.")
        return live, self._mark

    def _answer(self, question: Question, reader: int, send: Send) -> None:
        with self._changed, torch.no_grad(), contextlib.ExitStack() as stack:
            parts, mark = self._find(question)
            mark.wait(self._group.timeout_s)
            if self._problem is not None:
                raise DistoptError(self._problem)
            if self.device.type != "cpu":  # The model's stream may be in a collective that awaits the reader.
                if reader != self._group.rank:
                    torch.accelerator.set_device_index(self.device)
                self._stream = self._stream or torch.Stream(self.device, priority=_PRIORITY)
                stack.enter_context(self._stream)
            send(*answer_to(question, parts, reader))

    # Asking.

    def ask(
        self, question: Question, only: int | None, what: str, room: Callable[[Any], list[Tensor]]
    ) -> None:
        def take(found: Any, tensors: Sequence[Tensor]) -> None:
            for target, values in zip(room(found), tensors, strict=True):
                target.copy_(values)

        rank, epoch, start, asked = self._group.rank, self.epoch, time.monotonic(), [only]
        self.settle()
        while asked:
            only, question = asked.pop(), question._replace(epoch=epoch, waited_s=time.monotonic() - start)
            with contextlib.ExitStack() as stack:
                if only != rank and self._responder is not None:
                    stack.enter_context(self._worker.waiting())
                    asked += stack.enter_context(self._responder.ask(question, only, room, what))
                try:
                    if only in (None, rank):
                        self._answer(question, rank, take)
                except NotYet:
                    asked.append(rank)
                except DistoptError as error:
                    raise DistoptError(f"This rank cannot read its part of {what}: {error}") from None
