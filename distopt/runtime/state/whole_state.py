"""A tensor of the state that is spread over the ranks, as the user sees it, and the owners' side of that."""

import io
import pickle
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distopt._compat.stand_in import StandIn, is_foreach, written_names
from distopt._compat.tensors import tree_leaves
from distopt.runtime.buckets import parts
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.fetch import Kind, Name, Part, Place, Reader
from distopt.runtime.core.whole import Whole
from distopt.runtime.state.param_state import ParamState

_aten = torch.ops.aten
Edit = Callable[[Tensor], object]
OUTLINE = ("outline",)
"""The key under which the owner of an unknown optimizer's entry offers that, without its tensors' values."""


class Pending(NamedTuple):
    """What the user has done to a tensor, and its owners have yet to do to their parts."""

    whole: Tensor | None
    edits: list[Edit]


class StateSource(Whole):
    """It follows the state until it is told to `stay`. `open` has those that have something `Pending`."""

    def __init__(
        self, like: Tensor, device: torch.device, reader: Reader, name: Name, open_: dict[Name, "StateSource"]
    ) -> None:
        super().__init__(like, device)
        self._reader: Reader | None = reader
        self.name, self._open = name, open_
        self.edits: list[Edit] = []

    def fetch(self, device: torch.device, own: bool) -> Tensor:
        assert self._reader is not None
        version, own = self._reader.shelf.version(Kind.STATE), own or bool(self.edits)
        whole = self._reader.whole(version, self.name, self.like, None, device, own)
        for edit in self.edits:
            edit(whole)
        return whole

    def note_open(self) -> None:
        if self._reader is not None:
            self._open[self.name] = self

    def record(self, edit: Edit) -> None:
        """It treats all elements alike, so each owner can make it by itself."""
        self.note_open()
        self.edits.append(edit)
        self.follow(edit)

    def pending(self) -> Pending:
        return Pending(self.edited(), self.edits)

    def close(self) -> None:
        if self._reader is not None:
            super().close()
            self.edits = []

    def stay(self) -> None:
        """The state is about to get other values, and this keeps the ones that it has."""
        self.write(self.read(on_host=True) if self.value is None else self.value)
        self._reader, self.edits = None, []


def _alike(func: Any, rest: list[Any], kwargs: Mapping[str, Any], values: Tensor) -> None:
    func([values] if is_foreach(func) else values, *rest, **kwargs)


def _is_number(value: Any) -> bool:
    return not isinstance(value, Tensor) or (type(value) is Tensor and value.ndim == 0)


class WholeState(StandIn):
    def shortcut(self, func: Any, args: Any, kwargs: Any) -> Any:
        if written_names(func) != ["self"] or not all(map(_is_number, tree_leaves((args[1:], kwargs)))):
            return NotImplemented
        many = is_foreach(func)
        if not (
            many or torch.Tag.pointwise in func.tags or func.overloadpacket in (_aten.zero_, _aten.fill_)
        ):
            return NotImplemented
        # The edit is made later, so it keeps no tensor of the user's, and has to raise its errors now.
        given = [[*map(_frozen, one)] if isinstance(one, list) else _frozen(one) for one in args[1:]]
        for position, tensor in enumerate(args[0] if many else [self]):
            rest = [one[position : position + 1] if isinstance(one, list) else one for one in given]
            edit = partial(_alike, func, rest, kwargs)
            if not isinstance(tensor, StandIn):
                edit(tensor)
            elif tensor.covers and isinstance(tensor.source, StateSource):
                edit(torch.ones(1, dtype=tensor.dtype, device="cpu"))
                tensor.source.record(edit)
            else:
                edit(tensor.viewer(whole := tensor.source.open(blank=False)))
                tensor.source.write(whole)
        return None if many else self


def _frozen(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


# An unknown optimizer's entry may hold tensors anywhere, also in objects of its own.


class _Outliner(pickle.Pickler):
    """Pickles all but the tensors, which it lists."""

    def __init__(self, value: Any) -> None:
        super().__init__(file := io.BytesIO())
        self.tensors: list[Tensor] = []
        self.dump(value)
        self.outline = file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value)
        return len(self.tensors) - 1, tuple(value.shape), value.dtype, value.is_cpu


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, int | float | str | None):
        return []
    return [value] if isinstance(value, Tensor) else _Outliner(value).tensors


def outline_of(value: Any) -> tuple[bytes, list[int]] | None:
    """It changes when a list or an object does."""
    if isinstance(value, int | float | str | None):
        return None
    outliner = _Outliner(value)
    return outliner.outline, list(map(id, outliner.tensors))


def from_outline(outline: bytes, tensor: Callable[[int, Tensor, bool], Tensor]) -> Any:
    """`tensor` gets each one's number, a meta tensor like it, and whether it is on the host."""

    class Filler(pickle.Unpickler):
        def persistent_load(self, described: Any) -> Tensor:
            number, shape, dtype, on_host = described
            return tensor(number, torch.empty(shape, dtype=dtype, device="meta"), on_host)

    return Filler(io.BytesIO(outline)).load()


def own_tensors(
    state: ParamState, split: tuple[dict[str, Tensor], Entry] | None = None
) -> dict[Hashable, Tensor]:
    """This rank's elements of each tensor that is spread, by the second half of its `Name`."""
    flat, rest = split or state.split()
    found: dict[Hashable, Tensor] = {key: state.adapter.locate(held, 0)[0] for key, held in flat.items()}
    for key, value in rest.items() if not state.known else ():
        found |= {(key, number): tensor for number, tensor in enumerate(tensors_of(value))}
    return found


def offered(bucket: OptimizedBucket, slot: int) -> dict[Hashable, Part | None]:
    if not parts.is_scattered(bucket):
        return {}
    state, readers = ParamState(bucket, slot), parts.readers(bucket)
    flat, rest = state.split()
    found: dict[Hashable, Part | None] = {
        key: parts.part_of(bucket, slot, held, key) for key, held in flat.items()
    }
    if state.known or not state.writes():
        return found
    try:
        outlines = {key: _Outliner(value) for key, value in rest.items()}
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        return found | {OUTLINE: Part(f"it cannot be pickled ({error})", None, readers)}
    found[OUTLINE] = Part({key: one.outline for key, one in outlines.items()}, None, readers)
    for key, one in outlines.items():
        for number, tensor in enumerate(one.tensors):
            plain = type(tensor) is Tensor and tensor.layout == torch.strided
            strides = torch.empty(tensor.shape, device="meta").stride()
            place = Place(0, tensor.shape, strides, (0,) * tensor.ndim) if plain else None
            found[key, number] = Part(tensor, place, readers)
    return found
