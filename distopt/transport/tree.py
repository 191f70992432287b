"""Combines a small value from every rank, in a few hops and over a few connections per rank.

Gloo's own all-gather and all-reduce go round a ring, which takes a hop for every rank.
"""

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from distopt.transport.base import Pending
from distopt.transport.group import Group, Message

FAN_OUT = 8
_LENGTH, _BODY = range(2, 4)
Value = TypeVar("Value")


def relatives(rank: int, size: int) -> tuple[int | None, list[range]]:
    """A rank's parent, and the runs of ranks below it. Each run's first rank is a child."""
    parent, run = None, range(size)
    while True:
        step = max(1, -(-(len(run) - 1) // FAN_OUT))
        runs = [run[start : start + step] for start in range(1, len(run), step)]
        if run[0] == rank:
            return parent, runs
        parent, run = run[0], runs[(rank - run[1]) // step]


class Tree:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.parent, self.runs = relatives(group.rank, group.size)
        self._last: Future | None = None

    def post(self, value: Value, merge: Callable[[Sequence[Value]], Value], what: str) -> Callable[[], Value]:
        """`merge` makes one value of those for adjacent runs of ranks. Returns what waits for the result."""
        earlier, future = self._last, Future[Value]()
        self._last = future

        def combine() -> None:
            try:
                if earlier is not None:
                    earlier.result()
                future.set_result(self._combine(value, merge, what))
            except BaseException as error:
                # The ranks beyond this one have no other way to hear of it.
                self.group.abort()
                future.set_exception(error)

        # Others wait for this rank to pass their values on, whatever it does next.
        threading.Thread(target=combine, name="distopt-tree", daemon=True).start()
        return future.result

    def _combine(self, value: Value, merge: Callable[[Sequence[Value]], Value], what: str) -> Value:
        relayed = f"{what}, which ranks pass on for one another"
        below = [pickle.loads(self._receive(run[0], relayed if run[1:] else what)) for run in self.runs]
        data = bytearray(pickle.dumps(merge([value, *below])))
        if self.parent is not None:
            Pending(self._send(data, self.parent, relayed)).wait()
            data = self._receive(self.parent, relayed)
        Pending(message for run in self.runs for message in self._send(data, run[0], what)).wait()
        return pickle.loads(data)

    def _send(self, data: bytearray, peer: int, what: str) -> list[Message]:
        length, body = torch.tensor([len(data)], device="cpu"), torch.frombuffer(data, dtype=torch.uint8)
        return [self.group.send(length, peer, _LENGTH, what), self.group.send(body, peer, _BODY, what)]

    def _receive(self, peer: int, what: str) -> bytearray:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self.group.receive(length, peer, _LENGTH, what).wait()
        data = bytearray(int(length))
        self.group.receive(torch.frombuffer(data, dtype=torch.uint8), peer, _BODY, what).wait()
        return data


class Rows(NamedTuple):
    """A row of bytes from each of some ranks. Only the columns in which they differ take room."""

    first: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, table: np.ndarray) -> "Rows":
        columns = np.flatnonzero((table != table[0]).any(axis=0))
        return cls(table[0].copy(), columns, table[:, columns])

    def table(self) -> np.ndarray:
        table = np.tile(self.first, (len(self.values), 1))
        table[:, self.columns] = self.values
        return table


def merge_rows(parts: Sequence[Rows]) -> Rows:
    return Rows.of(np.concatenate([part.table() for part in parts]))


Runs = list[tuple[bytes, int]]
"""Values, each with the number of consecutive ranks that have it."""


def merge_runs(parts: Sequence[Runs]) -> Runs:
    runs: Runs = []
    distinct: dict[bytes, bytes] = {}  # An object is pickled once, however often it occurs.
    for value, count in (run for part in parts for run in part):
        if runs and runs[-1][0] == value:
            count += runs.pop()[1]
        runs.append((distinct.setdefault(value, value), count))
    return runs
