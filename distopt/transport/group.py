"""A process group of distopt's own, on which every wait has a timeout and a name."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distopt._compat.distributed import default_store, is_registered, new_named_group
from distopt.errors import CommunicationError
from distopt.transport.rendezvous import fresh_name, may_be_restarted

_created: Counter[tuple[int, ...]] = Counter()
_UNUSED_TAG = 99


class Group:
    """The same ranks as a user's group, with connections of their own. `rank` is a position among them."""

    def __init__(self, ranks: Sequence[int], rank: int, backend: str, timeout_s: float) -> None:
        self.ranks, self.rank, self.size = list(ranks), rank, len(ranks)
        self.backend, self.timeout_s = backend, timeout_s
        self.handle: Any = None
        if self.size > 1:
            key = tuple(ranks)
            _created[key] += 1
            name = (
                "distopt-" + hashlib.blake2b(repr((key, _created[key])).encode(), digest_size=8).hexdigest()
            )
            with self.awaiting("all ranks to call wrap()"):
                if may_be_restarted():
                    name = "distopt-" + fresh_name(default_store(), name, rank, self.size, timeout_s)
                self.handle = new_named_group(self.ranks, backend, name, timedelta(seconds=timeout_s))

    def peers(self) -> list[int]:
        """The other ranks, starting after this one, so that not all ranks send to the same one first."""
        return [(self.rank + offset) % self.size for offset in range(1, self.size)]

    def send(self, tensor: Tensor, peer: int, tag: int, what: str) -> "Message":
        with self.awaiting(what, peer):
            return Message(self, self.handle.send([tensor], peer, tag), what, peer)

    def receive(self, tensor: Tensor, peer: int, tag: int, what: str) -> "Message":
        with self.awaiting(what, peer):
            return Message(self, self.handle.recv([tensor], peer, tag), what, peer)

    def start(self, what: str, collective: Any, *args: Any, **options: Any) -> "Message":
        """Begin one of torch.distributed's collectives."""
        with self.awaiting(what):
            return Message(self, collective(*args, **options, group=self.handle, async_op=True), what)

    @contextlib.contextmanager
    def awaiting(self, what: str, peer: int | None = None) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            who = "another rank" if peer is None else f"rank {self.ranks[peer]}"
            if "time" in str(error).lower() and "closure" not in str(error):
                verdict = (
                    f"{who} did not answer within {self.timeout_s:g} s. Check that every rank makes the same "
                    "calls; if one is only slow, raise `timeout_s`."
                )
            else:
                verdict = f"the connection to {who} broke. See that rank's own error, and restart the job."
            raise CommunicationError(
                f"Rank {self.ranks[self.rank]} waited for {what}, but {verdict}"
            ) from error

    def abort(self) -> None:
        """Break the connections, so that whoever waits on them fails now and not at the timeout."""
        if self.handle is None:
            return
        if self.backend != "gloo":
            self.handle.abort()
            return
        # Gloo has no abort, but closes all its connections when a receive times out.
        for peer in self.peers():
            with contextlib.suppress(RuntimeError):
                self.handle.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        if self.handle is not None and dist.is_initialized() and is_registered(self.handle):
            dist.destroy_process_group(self.handle)
        self.handle = None


class Message:
    """Something under way. Its tensors are in use until `wait` returns."""

    def __init__(self, group: Group, work: Any, what: str, peer: int | None = None) -> None:
        self.group, self.work, self.what, self.peer = group, work, what, peer

    def wait(self) -> None:
        """On NCCL and its like, this makes the current stream wait, and not the host."""
        # A second wait on one of Gloo's sends or receives would wait for another message.
        work, self.work = self.work, None
        if work is not None:
            with self.group.awaiting(self.what, self.peer):
                work.wait()
