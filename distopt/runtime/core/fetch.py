"""What a rank asks for, what each owner answers, and how the answers become a whole tensor."""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distopt._compat.stand_in import StandIn
from distopt.errors import DistoptError
from distopt.runtime.core.boxes import boxes

# So many fetched tensors are cached, for a loop that goes through their rows.
_CACHED = 2


class Kind(Enum):
    GRADIENT = "the gradient"
    """Its versions are epochs."""
    STATE = "the state"
    """Its versions count the rewrites, such as loads, since the ranks last met outside backward."""
    BUFFERS = "the buffers"
    """Only kept ones have versions: an epoch, or that and the number of a forward in it."""


Version = tuple[Kind, Any]
Name = tuple[str, Hashable]
"""A parameter's name, and which of its tensors is meant."""


class Place(NamedTuple):
    """The elements from `start` on, in memory order, of the tensor's block that begins at `origin`."""

    start: int
    shape: Sequence[int]
    strides: Sequence[int]
    origin: Sequence[int]


class Part(NamedTuple):
    values: Any
    place: Place | None = None
    """Without one, the values are pickled. They may then be a function that gives a list of tensors."""
    readers: Container[int] | None = None
    """The ranks for which it belongs to the tensor of that name, unless those are all."""


Parts = Mapping[str, Mapping[Hashable, Part]]
"""By the two halves of a `Name`."""


class Question(NamedTuple):
    version: Version
    names: Sequence[Name]
    condense: Callable[[Name, Tensor], Any] | None = None
    """The owner applies it to its part, and sends only the result."""
    patience_s: float | None = None
    """If the version is not kept after so long, or by the owner's next handshake, the live parts will do."""
    epoch: int = 0
    waited_s: float = 0.0


class _Dense(NamedTuple):
    """Announces a tensor."""

    place: Place
    numel: int
    dtype: torch.dtype


def on_host(value: Any) -> Any:
    if callable(value):
        return [tensor.detach().to("cpu", copy=True) for tensor in value()]
    if isinstance(value, StandIn):
        return value.on_host()
    return value.detach().to("cpu") if isinstance(value, Tensor) else value


def answer_to(question: Question, parts: Parts, reader: int) -> tuple[dict[Name, Any], list[Tensor]]:
    """On an owner: what is pickled, and the tensors that follow."""
    found, tensors = {}, []
    for name in question.names:
        part = parts.get(name[0], {}).get(name[1])
        if part is None or (part.readers is not None and reader not in part.readers):
            continue
        if question.condense is not None:
            found[name] = question.condense(name, part.values)
        elif part.place is None:
            found[name] = on_host(part.values)
        elif part.values.numel():
            tensors.append(flat := on_host(part.values).resolve_conj().contiguous().view(-1))
            found[name] = _Dense(part.place, len(flat), flat.dtype)
    return found, tensors


def _fresh(like: Tensor) -> Tensor:
    """On the host. NumPy asks for huge pages, whose first use takes a fraction of the time."""
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    memory = torch.from_numpy(np.empty(like.nbytes, np.uint8)).view(like.dtype)
    return memory.as_strided(like.shape, like.stride()).data


class Reader:
    """What a tensor needs to fetch its elements. The other ranks keep their parts for as long as it lives.

    It asks through this rank's `Shelf`. `only` is the one rank to ask, or None for all.
    """

    def __init__(self, shelf: Any) -> None:
        self.shelf = shelf

    def values(self, question: Question, only: int | None, what: str) -> dict[Name, list[Any]]:
        """What each rank has under each name, in the order of the ranks' answers."""
        answers: dict[Name, list[Any]] = {}

        def note(found: Mapping[Name, Any]) -> list[Tensor]:
            for name, value in found.items():
                answers.setdefault(name, []).append(value)
            return []

        self.shelf.ask(question, only, what, note)
        return answers

    def whole(
        self, version: Version, name: Name, like: Tensor, only: int | None, device: torch.device, own: bool
    ) -> Tensor:
        """With the shape and strides of `like`. Unless it is to be the caller's `own`, it stays unchanged."""
        cache, key = self.shelf.cache, (version, name, device)
        if (whole := cache.pop(key, None)) is None:
            whole = self._assemble(version, name, like, only).to(device)
        if not own:
            cache[key] = whole
            while len(cache) > _CACHED:
                cache.popitem(last=False)
        return whole

    def _assemble(self, version: Version, name: Name, like: Tensor, only: int | None) -> Tensor:
        what, whole = f"{version[0].value} of {name[0]}", _fresh(like)
        flat, count = whole.as_strided([whole.numel()], [1]), 0
        others: list[tuple[Place, Tensor]] = []
        pickled: list[Tensor] = []

        def room(found: Mapping[Name, Any]) -> list[Tensor]:
            nonlocal count
            if not isinstance(part := found.get(name), _Dense):
                pickled.extend(found.values())
                return []
            place, count = part.place, count + part.numel
            if (place.shape, place.strides, part.dtype) == (whole.shape, whole.stride(), whole.dtype):
                return [flat[place.start : place.start + part.numel]]
            others.append((place, torch.empty(part.numel, dtype=part.dtype, device="cpu")))
            return [others[-1][1]]

        self.shelf.ask(Question(version, [name]), only, what, room)
        if pickled:
            return sum(pickled[1:], start=pickled[0].clone())
        if count != whole.numel():
            raise DistoptError(
                f"The ranks have only {count} of the {whole.numel()} elements of {what}, since its owners "
                "have freed or replaced it. Read or clone it sooner."
            )
        for place, values in others:
            block = torch.empty_strided(place.shape, place.strides, device="meta")
            for box in boxes(values, place.start, block):
                whole[box.moved(place.origin).slices].copy_(box.values)
        return whole
