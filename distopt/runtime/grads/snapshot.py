"""What a consumed gradient is at one moment, and its elements and norms from that."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distopt.errors import DistoptError
from distopt.runtime.core.fetch import Name, Question, Reader, Version
from distopt.runtime.core.tensors import widest_float
from distopt.runtime.grads.pending_edits import Replace, Steps, make, on_host


class Reduced(NamedTuple):
    """A gradient as it lies in the owners' buckets."""

    reader: Reader
    version: Version
    name: Name
    only: int | None
    """The one rank that has all of it."""
    bucket: int


class Snapshot(NamedTuple):
    """The sum of a reduced part, after some edits, and of a part that is this rank's own."""

    like: Tensor
    reduced: Reduced | None = None
    steps: Steps = ()
    own: Tensor | None = None
    refusal: str | None = None
    """Why there are no values."""

    def is_of(self, ledger: Any, index: int) -> bool:
        """Whether the `.grad` is still the same."""
        now = ledger.serve().snapshot(index)
        plain = self.own is None and now.own is None and self.refusal is None and now.refusal is None
        return plain and self.reduced == now.reduced and self.steps is now.steps

    def whole(self, device: torch.device, own: bool, raw: Tensor | None = None) -> Tensor:
        """`raw` has the reduced part, if that is at hand, and is then the caller's if it wants its `own`."""
        if self.refusal is not None:
            raise DistoptError(self.refusal)
        steps, changes = self.steps, bool(self.steps) or self.own is not None
        if steps and isinstance(steps[0], Replace):
            values, steps = steps[0].whole.to(device, copy=True), steps[1:]
        elif raw is not None:
            values = raw.to(device, copy=changes and not own)
        elif (reduced := self.reduced) is not None:
            values = reduced.reader.whole(reduced.version, reduced.name, self.like, reduced.only, device, own)
            values = (
                values.to_dense() if values.is_sparse else values.clone() if changes and not own else values
            )
        else:
            values = torch.zeros_like(self.like, device=device)
        make(steps, [values])
        values = values.to(self.like.dtype)
        return values if self.own is None else values.add_(self.own.to(device))


def _partial_norm(order: float, steps: Mapping[str, Steps], name: Name, values: Tensor) -> float:
    """On the owner."""
    values = values.values() if values.is_sparse else values
    if steps[name[0]]:
        make(steps[name[0]], [values := values.clone()])
    if not values.numel():
        return math.inf if order < 0 else 0.0
    wide = widest_float(values.device)
    return torch.linalg.vector_norm(
        values, order, dtype=wide.to_complex() if values.is_complex() else wide
    ).item()


def norms_from_owners(snapshots: Sequence[Snapshot], order: float) -> list[float]:
    """Of reduced parts. Each owner measures its own, so no elements travel. The host waits for its device."""
    places = [snapshot.reduced for snapshot in snapshots if snapshot.reduced is not None]
    steps = {place.name[0]: on_host(one.steps) for place, one in zip(places, snapshots, strict=True)}
    parts: dict[Name, list[float]] = {}
    for only in {place.only for place in places}:
        names = [place.name for place in places if place.only == only]
        question = Question(places[0].version, names, partial(_partial_norm, order, steps))
        parts |= places[0].reader.values(question, only, "a norm of the gradient")
    # Sorted, so that all ranks add in one order. Order 0 counts elements.
    with np.errstate(all="ignore"):
        return [float(np.linalg.norm(sorted(parts.get(place.name, [0.0])), order or 1)) for place in places]
