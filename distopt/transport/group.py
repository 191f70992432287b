"""A process group of distopt's own, on which every wait has a timeout and a name."""

import contextlib
import hashlib
import os
import pickle
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distopt._compat.distributed import (
    LAZY_GLOO,
    default_store,
    environment,
    is_registered,
    new_hidden_gloo,
    new_named_group,
)
from distopt.errors import CommunicationError
from distopt.transport import interface
from distopt.transport.pipes import Pipes
from distopt.transport.rendezvous import bound, fresh_name, may_be_restarted

_created: Counter[tuple[int, ...]] = Counter()
_GREETING_TAG, _UNUSED_TAG = 98, 99
# Up to this many ranks, Gloo may as well connect each to all the others.
MESH_RANKS = 16
# The back ends raise RuntimeError for everything, so only the text tells the causes apart.
_TIMED_OUT = re.compile("timed? ?out", re.IGNORECASE)
_PEER_GONE = re.compile("closed|closure|reset by peer|broken pipe|remote process exited", re.IGNORECASE)


@contextlib.contextmanager
def _patient_threads() -> Iterator[None]:
    """On Linux, threads that start in here do not push another off its core when they wake.

    Gloo's socket thread spins for as long as a sender holds their lock. With all cores busy it would often
    take that very sender's core, and spin for a whole time slice.
    """
    changed = False
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def pickled(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def sever(gloo: Any, peers: Sequence[int]) -> None:
    """Gloo has no abort, but closes all its connections when a receive times out."""
    for peer in peers:
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class Group:
    """The same ranks as a user's group, with connections of their own. `rank` is a position among them.

    Without `mesh`, a rank talks to few of the others, so a large Gloo group connects only those that do.
    `options` are those of the user's NCCL group, and `device` is the model's. A `hidden` group is for
    Gloo's sends and receives, and torch.distributed does not know of it.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        rank: int,
        backend: str,
        timeout_s: float,
        mesh: bool = True,
        options: Any = None,
        device: torch.device | None = None,
        hidden: bool = False,
    ) -> None:
        self.ranks, self.rank, self.size = list(ranks), rank, len(ranks)
        self.backend, self.timeout_s, self.options, self.device = backend, timeout_s, options, device
        self.mesh, self.lazy = mesh, not mesh and backend == "gloo" and self.size > MESH_RANKS
        self._connected: set[int] = set()
        self.handle: Any = None
        self.pipes: Pipes | None = None
        if self.size > 1:
            with self.starting():
                self._create(hidden)
                if self.lazy:  # `abort` needs connections to break. These form a ring, so it reaches all.
                    self.greet((rank - 1) % self.size, (rank + 1) % self.size, _GREETING_TAG)

    def _create(self, hidden: bool) -> None:
        key, store, timeout = tuple(self.ranks), default_store(), timedelta(seconds=self.timeout_s)
        _created[key] += 1
        name = "distopt-" + hashlib.blake2b(repr((key, _created[key])).encode(), digest_size=8).hexdigest()
        if may_be_restarted():
            name = "distopt-" + fresh_name(store, name, self.rank, self.size, self.timeout_s)
        if self.backend != "gloo":
            self.handle = new_named_group(
                self.ranks, self.backend, name, timeout, self.options, bound(self.device)
            )
            return
        settings = interface.gloo_settings(store, name, self.rank == self.size - 1, timeout)
        with environment(settings | {LAZY_GLOO: str(int(self.lazy))}), _patient_threads():
            if hidden:
                self.handle = new_hidden_gloo(name, self.rank, self.size, timeout, self.lazy)
            else:
                self.handle = new_named_group(self.ranks, self.backend, name, timeout)

    def part(self, members: slice | Sequence[int]) -> "Group":
        """Collective among those ranks. A group of them that is otherwise like this one."""
        chosen = range(self.size)[members] if isinstance(members, slice) else members
        ranks, own = [self.ranks[member] for member in chosen], self.ranks[self.rank]
        return Group(
            ranks, ranks.index(own), self.backend, self.timeout_s, self.mesh, self.options, self.device
        )

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around the first contact. Only the back end's own words tell why that failed."""
        try:
            yield
        except (RuntimeError, CommunicationError) as error:
            cause = error.__cause__ if isinstance(error, CommunicationError) else error
            variable = interface.VARIABLE if self.backend == "gloo" else "NCCL_SOCKET_IFNAME"
            raise CommunicationError(
                f"Rank {self.ranks[self.rank]} waited for all ranks to call wrap(), but could not connect to "
                f"them over {self.backend}: {cause}\nCheck that every rank calls wrap() within `timeout_s` "
                f"({self.timeout_s:g} s), and on GPUs that each has one of its own, with free memory. If the "
                f"hosts cannot reach each other, name their network interface in {variable}."
            ) from cause

    def greet(self, source: int, target: int, tag: int) -> None:
        """Connects this rank to both."""
        tokens, what = torch.zeros(2, device="cpu"), "the other ranks to connect"
        messages = [self.receive(tokens[:1], source, tag, what), self.send(tokens[1:], target, tag, what)]
        for message in messages:
            message.wait()

    def peers(self) -> list[int]:
        """The other ranks, starting after this one, so that not all ranks send to the same one first."""
        return [(self.rank + offset) % self.size for offset in range(1, self.size)]

    def send(self, tensor: Tensor, peer: int, tag: int, what: str) -> "Message":
        return self._post(self.handle.send, tensor, peer, tag, what)

    def receive(self, tensor: Tensor, peer: int, tag: int, what: str) -> "Message":
        return self._post(self.handle.recv, tensor, peer, tag, what)

    def receive_pickled(self, size: int, peer: int, tag: int, what: str) -> Any:
        """Wait for a value that is `size` bytes long when it is `pickled`."""
        self.receive(data := torch.empty(size, dtype=torch.uint8, device="cpu"), peer, tag, what).wait()
        return pickle.loads(data.numpy().data)

    def _post(self, call: Any, tensor: Tensor, peer: int, tag: int, what: str) -> "Message":
        try:
            work = call([tensor], peer, tag)
        except RuntimeError as error:
            raise self.explain(error, what, peer) from error
        self._connected.add(peer)
        return Message(self, work, what, peer)

    def start(self, what: str, collective: Any, *args: Any, **options: Any) -> "Message":
        """Begin one of torch.distributed's collectives."""
        try:
            return Message(self, collective(*args, **options, group=self.handle, async_op=True), what)
        except RuntimeError as error:
            raise self.explain(error, what, None) from error

    def explain(self, error: RuntimeError, what: str, peer: int | None) -> CommunicationError:
        timed_out = bool(_TIMED_OUT.search(str(error))) and "closure" not in str(error)
        if timed_out or _PEER_GONE.search(str(error)):
            return self.failure(what, peer, timed_out)
        return CommunicationError(
            f"Rank {self.ranks[self.rank]} waited for {what}, but {self.backend} failed on it: {error}"
        )

    def failure(self, what: str, peer: int | None, timed_out: bool) -> CommunicationError:
        who = "another rank" if peer is None else f"rank {self.ranks[peer]}"
        if timed_out:
            verdict = (
                f"{who} did not answer within {self.timeout_s:g} s. Check that every rank makes the same "
                "calls; if one is only slow, raise `timeout_s`."
            )
        else:
            verdict = f"the connection to {who} broke. See that rank's own error, and restart the job."
        return CommunicationError(f"Rank {self.ranks[self.rank]} waited for {what}, but {verdict}")

    def abort(self) -> None:
        """Break the connections, so that whoever waits on them fails now and not at the timeout."""
        handle = self.handle
        if self.pipes is not None:
            self.pipes.abort()
        if handle is None:
            return
        if self.backend != "gloo":
            # If NCCL cannot stop in time either, the error that led here is still the one to show.
            with contextlib.suppress(RuntimeError):
                if is_registered(handle):  # Or the user has destroyed all groups.
                    handle.abort()
            return
        # A receive would wait for a connection that is not there yet.
        sever(handle, list(self._connected) if self.lazy else self.peers())

    def close(self) -> None:
        """NCCL waits here for the host's other ranks, unless it has been aborted."""
        if self.handle is not None and dist.is_initialized() and is_registered(self.handle):
            dist.destroy_process_group(self.handle)
        self.handle = None
        if self.pipes is not None:
            self.pipes.close()
            self.pipes = None


class Message:
    """Something under way. Its tensors are in use until `wait` returns."""

    def __init__(self, group: Group, work: Any, what: str, peer: int | None = None) -> None:
        self.group, self.work, self.what, self.peer = group, work, what, peer

    def wait(self, seconds: float | None = None) -> None:
        """On NCCL and its like, this makes the current stream wait, and not the host.

        `seconds` take the place of the group's timeout.
        """
        # A second wait on one of Gloo's sends or receives would wait for another message.
        work, self.work = self.work, None
        if work is not None:
            try:
                work.wait(*([timedelta(seconds=seconds)] if seconds else []))
            except RuntimeError as error:
                raise self.group.explain(error, self.what, self.peer) from error
