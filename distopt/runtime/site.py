"""What the parts of one pipeline share: this rank's place, its connections, and whether they still work."""

import contextlib
import hashlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from distopt.errors import CommunicationError, DistoptError, StrategyError
from distopt.meta import Chain
from distopt.runtime.lane import Lane
from distopt.runtime.memory import Scratch
from distopt.transport import Control, Group, Transport, connect
from distopt.transport.grouped import Grouped
from distopt.transport.sparing import Sparing


def digest(value: Any) -> int:
    """64 bits that stand for bytes, or for the text of a value, and are the same in every process."""
    data = value if isinstance(value, bytes) else repr(value).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


class Disagreement(StrategyError):
    """Raised on every rank at the same point, so they are still in step and the optimizer stays usable."""


class Site:
    def __init__(
        self, chain: Chain, control: Control, data: Group, choice: str, device: torch.device
    ) -> None:
        self.chain, self.policy = chain, chain.policy
        self.control, self.device = control, device
        self.rank, self.size = data.rank, data.size
        self.position = self.rank % self.policy.owners
        """Which part of a bucket this rank holds. The first group's ranks stand for all that hold it."""
        if self.policy.groups > 1:
            far = partial(connect, "p2p" if choice == "shared_memory" else choice)
            self.transport: Transport = Grouped(
                data, self.policy.owners, self.policy.relayed, partial(connect, choice), far
            )
        else:
            self.transport = connect(choice, data)
        self.for_tables = (
            Sparing(data) if choice == "p2p" and self.policy.groups == 1 < self.size else self.transport
        )
        """Reduces a bucket that is one embedding table."""
        self.alone = connect("p2p", Group([data.ranks[data.rank]], 0, data.backend, data.timeout_s))
        self.scratch = Scratch(device)
        self.failure: BaseException | None = None
        self.closed = False
        self.update_count = 0
        self.behind: int | None = None
        """The step that the lane is still finishing, although `update_count` may include it."""
        self.lane = Lane(device, device.type == "cpu" or data.backend == "gloo", self.fail)
        self.waiting = self.lane.waiting
        """A context for whatever may block on another rank or on the lane."""

    @property
    def timing(self) -> str:
        return self.policy.timing[self.rank]

    def during(self, what: str) -> str:
        return f"{what} in step {self.behind or self.update_count + 1}"

    def ranks(self, indices: Any) -> str:
        return self.chain.job.ranks(int(index) for index in indices)

    def fail(self, error: BaseException) -> None:
        """Give up for good, and make the other ranks raise too rather than wait."""
        if self.failure is None:
            self.failure = error
            self.control.group.abort()
            self.transport.abort()

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """For work that leaves the ranks out of step, or an update half done, if it is cut short."""
        try:
            yield
        except Disagreement:
            raise
        except BaseException as error:
            self.fail(error)
            if self.failure is not error and isinstance(error, CommunicationError):
                # The connection broke because the lane gave up; its reason is the one to show.
                raise self.failure from self.failure.__cause__  # type: ignore[misc,union-attr]
            raise

    def require_working(self) -> None:
        if self.closed:
            raise DistoptError("This optimizer is closed. Build a new optimizer, and wrap that.")
        if self.failure is not None:
            raise DistoptError(
                "This optimizer cannot be used or saved any more, because a step broke off half-way "
                f"({type(self.failure).__name__}: {self.failure}). Restart from the last checkpoint."
            ) from self.failure

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.lane.close()
            self.control.group.close()
            self.transport.close()
            self.scratch = Scratch(self.device)
            self.transport = self.for_tables = self.alone
