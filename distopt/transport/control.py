"""Small messages between hosts, on a Gloo group of their own: reading one never waits for a device."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from distopt.transport.base import Pending
from distopt.transport.group import Group, pickled
from distopt.transport.pipes import LONGEST, Pipes
from distopt.transport.tree import Rows, Tree, merge_rows, merge_runs

_ROWS, _OBJECTS = range(2)


class Control:
    """The `post` methods return at once, with a function that waits for the result."""

    def __init__(self, group: Group) -> None:
        self.group = group
        # Among a few ranks, it is quicker to send to each peer, and a timeout can name the culprit.
        self._tree = Tree(group) if group.lazy else None

    def use_pipes(self) -> None:
        """Collective, among ranks of one host. Short rows then go through pipes, if all ranks can."""
        group, pipes, what = self.group, None, "the other ranks' pipes"
        if self._tree is not None or group.size == 1:
            return
        with contextlib.suppress(OSError):
            pipes = Pipes(group.rank, group.peers(), group.timeout_s, group.failure)
        everyone, connected = self.exchange(pipes and pipes.addresses, what), False
        if pipes is not None and all(everyone):
            with contextlib.suppress(OSError):
                pipes.connect({peer: everyone[peer][group.rank] for peer in group.peers()})
                connected = True
        if all(self.exchange(connected, what)):
            group.pipes = pipes

    def post(self, row: bytes, what: str) -> Callable[[], list[bytes]]:
        """Every rank's `row`. The rows are equally long, and not empty."""
        group, size = self.group, len(row)
        if group.pipes is not None and size <= LONGEST:
            return group.pipes.post(row, what)
        if self._tree is not None:
            merged = self._tree.post(Rows.of(np.frombuffer(row, np.uint8)[None]), merge_rows, what)
            return cache(lambda: list(map(bytes, merged().table())))
        rows = [bytearray(row) for _ in range(group.size)]
        parts = [torch.frombuffer(each, dtype=torch.uint8) for each in rows]
        messages = [group.receive(parts[peer], peer, _ROWS, what) for peer in group.peers()]
        messages += [group.send(parts[group.rank], peer, _ROWS, what) for peer in group.peers()]

        def result() -> list[bytes]:
            Pending(messages).wait()
            return list(map(bytes, rows))

        return result

    def post_merged(
        self, row: bytes, merge: Callable[[Sequence[bytes]], bytes], what: str
    ) -> Callable[[], bytes]:
        """What `merge` makes of all ranks' rows. It may be applied to some of them first."""
        if self._tree is not None:
            return self._tree.post(row, merge, what)
        rows = self.post(row, what)
        return lambda: merge(rows())

    def numbers(self, number: int, what: str) -> list[int]:
        """Every rank's `number`, from 0 to 2**64 - 1."""
        return np.frombuffer(b"".join(self.post(np.uint64(number).tobytes(), what)()), np.uint64).tolist()

    def exchange(self, value: Any, what: str) -> list[Any]:
        """Every rank's `value`. Equal ones may be one object."""
        if self._tree is not None:
            runs = self._tree.post([(pickle.dumps(value), 1)], merge_runs, what)()
            loads = cache(pickle.loads)
            return [item for data, count in runs for item in [loads(data)] * count]
        data = pickle.dumps(value)
        longest = max(self.numbers(len(data), what))
        return list(map(pickle.loads, self.post(data.ljust(longest, b"\0"), what)()))

    def first_complaint(self, messages: Sequence[str | None]) -> tuple[str, list[int]] | None:
        """Of a message or None from each rank: the first message, and the global ranks that have it."""
        first = next(filter(None, messages), None)
        pairs = zip(self.group.ranks, messages, strict=True)
        return (first, [rank for rank, message in pairs if message == first]) if first else None

    def collect(self, value: Any, root: int, what: str) -> list[Any]:
        """Every rank's `value` on `root`, and an empty list elsewhere."""
        group = self.group
        data = pickled(None if group.rank == root else value)
        sizes = self.numbers(len(data), what)
        if group.rank != root:
            group.send(data, root, _OBJECTS, what).wait()
            return []
        values = [value] * group.size
        for peer in group.peers():
            values[peer] = group.receive_pickled(sizes[peer], peer, _OBJECTS, what)
        return values
