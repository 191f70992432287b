"""This rank's place among the others, its connections to them, and whether those still work."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import compress, count
from typing import Any

import torch

from distopt.errors import CommunicationError, DistoptError, StrategyError
from distopt.meta import Chain
from distopt.plan import Cause, Spread
from distopt.runtime.core.fetch import Kind, Parts
from distopt.runtime.core.holders import Holders
from distopt.runtime.core.noise import Noise
from distopt.runtime.core.pipe import Pipe
from distopt.runtime.core.shelf import Shelf
from distopt.runtime.core.tensors import Scratch
from distopt.runtime.core.worker import CommWorker, has_thread
from distopt.transport import Control, Group, Transport, connect
from distopt.transport.block_sparse import BlockSparse
from distopt.transport.grouped import Grouped

# NCCL's kernel ends before its last data has reached the other ranks, and an abort drops what is under way.
GRACE_S = 1.0


class Disagreement(StrategyError):
    """Raised on every rank at the same point, so they are still in step and the optimizer stays usable."""


class Busy:
    """A context around each call that a signal handler must not enter distopt from. It is true inside.

    `after` is called when the outermost ends.
    """

    def __init__(self, after: Callable[[], None]) -> None:
        self._depth, self._after = 0, after

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._after()

    def __bool__(self) -> bool:
        return self._depth > 0


class RankContext:
    """Made once by `wrap`, and read on every thread. Only `failure`, `closed` and `busy` change."""

    def __init__(
        self,
        chain: Chain,
        control: Control,
        data: Group,
        choice: str,
        device: torch.device,
        pipe: Pipe | None = None,
    ) -> None:
        self.chain, policy, self.pipe = chain, chain.policy, pipe
        self.job_control = pipe.control if pipe else control
        """Among the ranks that have the whole model between them."""
        self.control, self.device = control, device
        self.rank, self.size = data.rank, data.size
        self.ownership, self.split, self.schedule = policy.ownership, policy.split, policy.schedule
        self.accumulation, self.timing = policy.accumulations[self.rank], policy.schedule.timings[self.rank]
        self.transport, self.table_transport = self._connect(data, choice)
        """The second reduces a bucket that is one embedding table."""
        self.solo = connect("p2p", Group([data.ranks[data.rank]], 0, data.backend, data.timeout_s))
        """Reduces gradients that stay on this rank."""
        self._choice, self._among = choice, {("", *range(self.size)): self.transport}
        batches, first_group = self.split.batches, self.rank < self.ownership.owners
        leads = not batches or batches[self.rank] == self.rank
        self.everyone = Holders(
            range(self.size), self.rank, self.ownership, self.transport, first_group, leads
        )
        self._holders: dict[Spread | None, Holders] = {None: self.everyone}
        self.scratch = Scratch(device)
        self.failure: BaseException | None = None
        self.closed = self._replaced = False
        self._on_close: list[Callable[[bool], None]] = []
        self.noise = Noise(control, device, lambda: self.worker.is_this_thread())
        self.worker: CommWorker = CommWorker(device, has_thread(device, data.backend), self.fail)
        self.waiting = self.worker.waiting
        """A context for whatever may block on another rank or on the worker."""
        self.shelf = Shelf(control.group, device, self.worker)
        self._offers: dict[Kind, Parts] = {}
        self.busy = Busy(self.shelf.settle)

    def _connect(self, data: Group, choice: str) -> tuple[Transport, Transport]:
        ownership, near = self.ownership, partial(connect, choice)
        if ownership.groups > 1:
            far = partial(connect, "p2p" if choice == "shared_memory" else choice)
            grouped = Grouped(data, ownership.owners, ownership.relayed, near, far)
            return grouped, grouped
        if choice == "shared_memory":
            self.control.use_pipes()
        transport = near(data)
        return transport, BlockSparse(data) if choice == "p2p" and self.size > 1 else transport

    def among(self, members: Sequence[int], purpose: str = "") -> Transport:
        """Collective among these ranks when it is first asked for. Each purpose has its own."""
        if (key := (purpose, *members)) not in self._among:
            self._among[key] = connect(self._choice, self.transport.group.part(members))
            self._among[key].prime(self.device)
        return self._among[key]

    def holders(self, spread: Spread | None) -> Holders:
        """Collective when it is first asked for."""
        if spread is not None and spread not in self._holders:
            members, counts = spread.reducers(self.rank), not (spread.averaged and spread.places[self.rank])
            self._holders[spread] = Holders(
                members,
                members.index(self.rank),
                self.ownership.among(members),
                self.among(members),
                counts,
                counts,
                self.among(spread.across(self.rank)) if spread.cut and spread.count > 1 else None,
            )
        return self._holders[spread]

    def namesake(self, spread: Spread | None) -> int:
        """The rank under whose name this one saves a tensor of which there are several."""
        if spread is None:
            return self.rank
        return (self.split.batches or [0] * self.size if spread.cut else spread.parts)[self.rank]

    @cached_property
    def same_batch(self) -> Transport | None:
        """To the other ranks of this one's tensor-parallel group."""
        batches = self.split.batches
        return (
            self.among([rank for rank, own in enumerate(batches) if own == batches[self.rank]])
            if batches
            else None
        )

    @cached_property
    def same_place(self) -> list[int]:
        """The ranks that are where this one is in its tensor-parallel group. Without any, all."""
        batches = self.split.batches
        return Spread(Cause.TENSOR, batches).across(self.rank) if batches else list(range(self.size))

    @property
    def over_a_link(self) -> bool:
        """Whether the worker's thread stands still for a round trip between hosts when it awaits a reply."""
        return self.worker.threaded and self.transport.overlaps and not self.chain.hardware.one_host

    def ranks(self, indices: Any) -> str:
        return self.chain.job.ranks(int(index) for index in indices)

    def ranks_where(self, flags: Iterable[Any]) -> str:
        return self.ranks(compress(count(), flags))

    def fail(self, error: BaseException) -> None:
        """Give up for good, and make the other ranks raise too rather than wait."""
        if self.failure is None:
            self.failure = error
            self.control.group.abort()
            self.shelf.fail()
            if self.pipe is not None:
                self.pipe.abort()
            self._abort()

    def _abort(self) -> None:
        for transport in list(self._among.values()):
            transport.abort()

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """For work that leaves the ranks out of step, or an update half done, if it is cut short."""
        try:
            with self.busy:
                yield
        except Disagreement:
            raise
        except BaseException as error:
            self.fail(error)
            if self.failure is not error and isinstance(error, CommunicationError):
                # The connection broke because the worker gave up; its reason is the one to show.
                raise self.failure from self.failure.__cause__  # type: ignore[misc,union-attr]
            raise

    def require_working(self) -> None:
        if self.closed and self._replaced:
            raise DistoptError(
                "This optimizer was closed by a later wrap() of its parameters. Use what that one returned, "
                "and build any scheduler anew."
            )
        if self.closed:
            raise DistoptError(
                "This optimizer is closed, and its state is gone. Save it, and call any method that needs "
                "it, before close(). To train on from a fresh state, wrap a new optimizer."
            )
        if self.failure is not None:
            raise DistoptError(
                "This optimizer cannot be used or saved any more, because a step broke off half-way "
                f"({type(self.failure).__name__}: {self.failure}). Restart from the last checkpoint."
            ) from self.failure

    def offer(self, kind: Kind, parts: Parts) -> None:
        """The cycle collector clears the shelf's weak reference before it closes a dropped optimizer."""
        self._offers[kind] = parts
        self.shelf.offer(kind, parts)

    def on_close(self, callback: Callable[[bool], None]) -> None:
        """It gets the argument of `close`."""
        self._on_close.append(callback)

    def note_replaced(self) -> None:
        self._replaced = True

    def close(self, together: bool) -> None:
        """Unless all ranks are known to close `together`, this waits for none of them."""
        if not self.closed:
            self.closed = True
            self.worker.close()
            self.control.group.close()  # First, so that a rank that waits for this one hears of it.
            if not (together or self.worker.threaded) and self.failure is None:
                self.worker.drain()  # The others, and the weights, need what was launched.
                if self.size > 1 or self.pipe is not None:
                    time.sleep(GRACE_S)
                self._abort()
            while self._on_close:
                self._on_close.pop()(together)
            if self.pipe is not None:
                self.pipe.close(together)
            self.shelf.close(self._offers)
            self._offers = {}
            while self._among:
                self._among.popitem()[1].close()
            for holders in self._holders.values():
                holders.transport, holders.across = self.solo, None
            self.scratch = Scratch(self.device)
            self.transport = self.table_transport = self.same_batch = self.solo
