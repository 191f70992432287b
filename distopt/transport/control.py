"""Small messages between hosts, on a Gloo group of their own: reading one never waits for a device."""

import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from distopt.transport.base import Pending
from distopt.transport.group import Group
from distopt.transport.tree import Rows, Tree, merge_rows, merge_runs

_ROWS, _OBJECTS = range(2)


def _bytes(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


class Control:
    """The `post_*` methods return at once, with a function that waits for the result."""

    def __init__(self, group: Group) -> None:
        self.group = group
        # Among a few ranks, it is quicker to send to each peer, and a timeout can name the culprit.
        self._tree = Tree(group) if group.lazy else None

    def post_rows(self, row: np.ndarray, what: str) -> Callable[[], np.ndarray]:
        """Every rank's `row`, stacked. The rows have one shape and dtype."""
        group = self.group
        if self._tree is not None:
            merged = self._tree.post(Rows.of(_bytes(row).numpy()[None]), merge_rows, what)
            return cache(lambda: merged().table().view(row.dtype).reshape(group.size, *row.shape))
        rows = np.empty((group.size, *row.shape), row.dtype)
        rows[group.rank] = row
        parts = _bytes(rows).view(group.size, -1)
        own = parts[group.rank]
        messages = [group.receive(parts[peer], peer, _ROWS, what) for peer in group.peers()]
        messages += [group.send(own, peer, _ROWS, what) for peer in group.peers()]

        def result() -> np.ndarray:
            Pending(messages).wait()
            return rows

        return result

    def post_maximum(self, values: np.ndarray, what: str) -> Callable[[], np.ndarray]:
        """The largest of the ranks' integers, element by element."""
        values = values.astype(np.int32)
        if self._tree is not None:
            return self._tree.post(values, np.maximum.reduce, what)
        rows = self.post_rows(values, what)
        return lambda: rows().max(axis=0)

    def exchange(self, value: Any, what: str) -> list[Any]:
        """Every rank's `value`. Equal ones may be one object."""
        if self._tree is not None:
            runs = self._tree.post([(pickle.dumps(value), 1)], merge_runs, what)()
            loads = cache(pickle.loads)
            return [item for pickled, count in runs for item in [loads(pickled)] * count]
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        longest = self.post_maximum(np.array([len(data)]), what)()[0]
        rows = self.post_rows(np.pad(data, (0, longest - len(data))), what)()
        return [pickle.loads(row.tobytes()) for row in rows]

    def collect(self, value: Any, root: int, what: str) -> list[Any]:
        """Every rank's `value` on `root`, and an empty list elsewhere."""
        group = self.group
        data = np.frombuffer(bytearray(pickle.dumps(None if group.rank == root else value)), np.uint8)
        sizes = self.post_rows(np.array([len(data)]), what)()
        if group.rank != root:
            group.send(_bytes(data), root, _OBJECTS, what).wait()
            return []
        values = [value] * group.size
        for peer in group.peers():
            data = np.empty(sizes[peer, 0], np.uint8)
            group.receive(_bytes(data), peer, _OBJECTS, what).wait()
            values[peer] = pickle.loads(data.data)
        return values
