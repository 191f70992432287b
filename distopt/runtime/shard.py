"""The mark that tells one rank's part of a parameter's state from the whole."""

from dataclasses import dataclass
from typing import NoReturn

import torch

from distopt.errors import CheckpointError

SHARD = "shard"
MASTER = "master_weight"


@dataclass(frozen=True)
class Extent:
    """The elements `start:stop` of a tensor, counted in its memory order and as reals."""

    start: int
    stop: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __iter__(self) -> NoReturn:
        # torch.optim looks inside every iterable that it loads, so it cannot take a shard for the whole.
        raise CheckpointError(
            "This state dict is one rank's shard, and a plain optimizer needs the whole. Call "
            "optimizer.consolidate_state_dict() on every rank, and then optimizer.state_dict() on the first."
        )


torch.serialization.add_safe_globals([Extent])
