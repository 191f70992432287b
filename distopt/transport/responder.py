"""Lets one rank ask others, whatever their main threads are doing.

Each rank has a Gloo group that torch.distributed does not know of, and a thread that waits on it. A call goes
round the ring of ranks, and the question and the answers travel directly. So a thread waits for one neighbour
only. Unlike a wait for any rank, that needs no full mesh of connections, and ends when a connection breaks.

A rank that will ask no more says goodbye. Its thread serves on until all have.
"""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.errors import CommunicationError, DistoptError
from distopt.transport import leaving
from distopt.transport.base import Pending
from distopt.transport.group import Group, Message, pickled

_CALL, _QUESTION, _ANSWER, _GREETING = range(4)
_ASK, _CONNECT, _GOODBYE = range(3)
_ALL = -1
_FOR_EVER_S = 1e9
Send = Callable[[Any, Sequence[Tensor]], None]
"""Takes an answer: anything that can be pickled, and dense tensors on the host."""


class NotYet(Exception):
    """Raised in place of an answer. A thread that waited would hold up every call that has to pass it."""


def _bytes(dense: Tensor) -> Tensor:
    return dense.view(-1).view(torch.uint8)


def _numbers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")


class Responder:
    """`answer` gets each question, the rank that asks and a `Send`, on the thread. It may raise instead.

    `end` is the last that the thread calls.
    """

    def __init__(
        self, like: Group, answer: Callable[[Any, int, Send], None], end: Callable[[], None]
    ) -> None:
        """Collective."""
        group = Group(like.ranks, like.rank, "gloo", like.timeout_s, mesh=False, hidden=True)
        self._group: Group | None = group
        self.timeout_s, self._process = group.timeout_s, os.getpid()
        self._asking, self._connected = threading.Lock(), threading.Event()
        if not group.lazy:
            self._connected.set()
        # Nobody waits for these, or the ring could jam. Each rank has at most three under way.
        self._calls: deque[Message] = deque(maxlen=4 * group.size)
        self._left = self.broken = False
        self._thread = threading.Thread(
            target=self._serve, args=(group, answer, end), name="distopt responder", daemon=True
        )
        self._thread.start()
        leaving.stay_for(self)

    # Any thread.

    @contextlib.contextmanager
    def ask(
        self, question: Any, only: int | None, room: Callable[[Any], list[Tensor]], what: str
    ) -> Iterator[list[int]]:
        """Ask `only` one rank, or all others. `room` gets each answer, and says where its tensors go.

        Those arrive while the body runs. It is given the ranks that have to be asked again.
        """
        if os.getpid() != self._process:
            raise DistoptError(
                f"A forked process cannot fetch {what} from the other ranks. Copy it before the fork, with "
                "clone() or copy.deepcopy()."
            )
        with self._asking:
            if (group := self._group) is None or self._left or self.broken:
                raise CommunicationError(
                    f"This rank cannot fetch {what}, because another rank has failed or has left the job. "
                    "See that rank's own error."
                )
            with self._or_abort():
                problems, tensors = self._ask(group, question, only, room, what)
            try:
                yield [peer for peer, problem in problems.items() if not problem]
            finally:
                with self._or_abort():
                    tensors.wait()
        for peer, problem in problems.items():
            if problem:
                raise CommunicationError(
                    f"Rank {group.ranks[peer]} cannot send its part of {what}: {problem}"
                )

    @contextlib.contextmanager
    def _or_abort(self) -> Iterator[None]:
        """The messages would be out of step."""
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def _ask(
        self, group: Group, question: Any, only: int | None, room: Callable[[Any], list[Tensor]], what: str
    ) -> tuple[dict[int, str], Pending]:
        if not self._connected.is_set():
            self._call(group, _CONNECT, group.rank)
            if not self._connected.wait(group.timeout_s):
                raise group.failure(what, None, timed_out=True)
        data, peers = pickled(question), group.peers() if only is None else [only]
        self._call(group, _ASK, group.rank, _ALL if only is None else only, len(data))
        messages, problems = [group.send(data, peer, _QUESTION, what) for peer in peers], {}
        for peer in peers:
            group.receive(size := _numbers(0), peer, _ANSWER, what).wait()
            problem, answer = group.receive_pickled(int(size), peer, _ANSWER, what)
            if problem is not None:
                problems[peer] = problem
                continue
            messages += [group.receive(_bytes(target), peer, _ANSWER, what) for target in room(answer)]
        return problems, Pending(messages)

    def _call(self, group: Group, kind: int, caller: int, only: int = _ALL, size: int = 0) -> None:
        call, following = _numbers(kind, caller, only, size), (group.rank + 1) % group.size
        self._calls.append(group.send(call, following, _CALL, "the next rank to pass on a call"))

    def leave(self) -> None:
        """Say goodbye. The garbage collector may call this, so it takes no lock."""
        if (group := self._group) is not None and not self._left and os.getpid() == self._process:
            self._left = True
            with contextlib.suppress(CommunicationError):
                self._call(group, _GOODBYE, group.rank)

    def abort(self) -> None:
        """Break the ring. That ends the thread of every rank."""
        self.broken = True
        if (group := self._group) is not None and os.getpid() == self._process:
            group.abort()

    def join(self, seconds: float) -> bool:
        """Whether the thread has ended by then."""
        if threading.current_thread() is not self._thread:
            self._thread.join(seconds)
        return not self._thread.is_alive()

    # Its own thread.

    def _serve(self, group: Group, answer: Callable[[Any, int, Send], None], end: Callable[[], None]) -> None:
        staying, before = group.size, (group.rank - 1) % group.size
        try:
            while staying:
                group.receive(call := _numbers(0, 0, 0, 0), before, _CALL, "a call").wait(_FOR_EVER_S)
                kind, caller, only, size = call.tolist()
                last = caller if kind != _ASK else (caller - 1) % group.size if only == _ALL else only
                if last != group.rank:
                    self._call(group, kind, caller, only, size)
                if kind == _GOODBYE:
                    staying -= 1
                elif kind == _CONNECT:
                    self._connect(group)
                elif only in (_ALL, group.rank):
                    self._reply(group, caller, size, answer)
            Pending(self._calls).wait()
        except Exception:
            self.abort()
        finally:
            self._group = None
            self._calls.clear()
            self._connected.set()
            end()

    def _connect(self, group: Group) -> None:
        """Gloo blocks until both sides connect, so all ranks do that in one order."""
        if not self._connected.is_set():
            for peer in sorted(group.peers()):
                group.greet(peer, peer, _GREETING)
            self._connected.set()

    def _reply(self, group: Group, caller: int, size: int, answer: Callable[[Any, int, Send], None]) -> None:
        what = "a rank to take what it has asked for"

        def send(value: Any, tensors: Sequence[Tensor], problem: str | None = None) -> None:
            data = pickled((problem, value))
            parts = (_numbers(len(data)), data, *map(_bytes, tensors))
            Pending([group.send(part, caller, _ANSWER, what) for part in parts]).wait()

        question = group.receive_pickled(size, caller, _QUESTION, what)
        try:
            answer(question, caller, send)
        except CommunicationError:
            raise
        except NotYet:
            send(None, (), "")
        except Exception as error:
            send(None, (), str(error) if isinstance(error, DistoptError) else repr(error))
