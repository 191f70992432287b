"""Small messages between hosts, on a Gloo group of their own: reading one never waits for a device."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from distopt._compat.distributed import all_gather_single
from distopt.transport.base import Pending
from distopt.transport.group import Group

# Up to this many ranks, messages go straight to each peer: that is quicker, and a timeout can name the peer.
DIRECT_RANKS = 16
_ROWS, _OBJECTS = range(2)


def _bytes(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


class Control:
    """The `post_*` methods return at once, with a function that waits for the result."""

    def __init__(self, group: Group) -> None:
        self.group = group

    def post_rows(self, row: np.ndarray, what: str) -> Callable[[], np.ndarray]:
        """Every rank's `row`, stacked. The rows have one shape and dtype."""
        group = self.group
        rows = np.empty((group.size, *row.shape), row.dtype)
        rows[group.rank] = row
        parts = _bytes(rows).view(group.size, -1)
        own = parts[group.rank]
        if group.size <= DIRECT_RANKS:
            messages = [group.receive(parts[peer], peer, _ROWS, what) for peer in group.peers()]
            messages += [group.send(own, peer, _ROWS, what) for peer in group.peers()]
        else:
            messages = [group.start(what, all_gather_single, parts.view(-1), own.clone())]

        def result() -> np.ndarray:
            Pending(messages).wait()
            return rows

        return result

    def post_maximum(self, values: np.ndarray, what: str) -> Callable[[], np.ndarray]:
        """The largest of the ranks' integers, element by element."""
        values = values.astype(np.int32)
        if self.group.size <= DIRECT_RANKS:
            rows = self.post_rows(values, what)
            return lambda: rows().max(axis=0)
        message = self.group.start(what, dist.all_reduce, torch.from_numpy(values), op=dist.ReduceOp.MAX)

        def result() -> np.ndarray:
            message.wait()
            return values

        return result

    def exchange(self, value: Any, what: str) -> list[Any]:
        """Every rank's `value`."""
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
