"""The tensors of the state that the user is given. Each follows the state until something replaces it."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import TensorWeakRef

from distopt._compat.stand_in import StandIn
from distopt._compat.tensors import tree_map
from distopt.errors import DistoptError
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.fetch import Kind, Name, Question
from distopt.runtime.core.tensors import with_own_storage
from distopt.runtime.state import save
from distopt.runtime.state.param_state import ParamState
from distopt.runtime.state.whole_state import (
    OUTLINE,
    Pending,
    StateSource,
    WholeState,
    from_outline,
    own_tensors,
)


def in_entry(name: Name) -> tuple[str, Hashable]:
    """The parameter, and the key of its entry under which that tensor is."""
    return name[0], name[1][0] if isinstance(name[1], tuple) else name[1]


def _make(pending: Pending, state: ParamState, key: Hashable, own: Tensor) -> Tensor:
    """On this rank's part."""
    if pending.whole is None:
        for edit in pending.edits:
            edit(own)
        return own
    if isinstance(key, str):
        return own.copy_(state.adapter.locate(state.of(key).own_range(pending.whole), 0)[0])
    return own.copy_(pending.whole)


def make_all(pending: dict[Name, Pending], state: ParamState, tensors: dict[Hashable, Tensor]) -> None:
    for key, own in tensors.items():
        if (name := (state.spec.name, key)) in pending:
            _make(pending[name], state, key, own)


class Handouts:
    """It lasts as long as the optimizer. For the model's threads, while the worker is idle."""

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self._plain: dict[Name, TensorWeakRef] = {}
        self._sources: weakref.WeakValueDictionary[Name, StateSource] = weakref.WeakValueDictionary()
        self.open: dict[Name, StateSource] = {}

    def entries(self, states: Sequence[ParamState]) -> dict[Tensor, Entry]:
        """Each parameter's, with whole shapes. Only an unknown optimizer's keys and numbers are fetched."""
        shelf = self._context.shelf
        away = [(state.spec.name, OUTLINE) for state in states if state.scattered and not state.known]
        question, what = Question(shelf.version(Kind.STATE), away), "the keys of the optimizer's state"
        outlines = shelf.reader.values(question, None, what) if away else {}
        return {
            one.param: self._entry(one, outlines.get((one.spec.name, OUTLINE), [{}])[0]) for one in states
        }

    def _entry(self, state: ParamState, outlines: dict[str, bytes] | str) -> Entry:
        if isinstance(outlines, str):
            raise DistoptError(
                f"The state of {state.spec.name} cannot travel between the ranks, because {outlines}. Use "
                "local_state_dict(), or a strategy without `sharded`."
            )
        flat, entry = state.split()
        if state.scattered and not state.known:
            entry = {
                key: from_outline(one, partial(self._inner, state, key)) for key, one in outlines.items()
            }
        elif state.known:
            entry["step"] = self._local((state.spec.name, "step"), lambda: entry["step"])
        for key, held in flat.items():
            name, own = (state.spec.name, key), state.of(key)
            if state.scattered:
                entry[key] = self._whole(name, own.like_whole(held.dtype), self._context.device)
            else:
                entry[key] = self._local(name, partial(own.adapter.view, held))
        return entry

    def _inner(self, state: ParamState, key: str, number: int, like: Tensor, on_host: bool) -> Tensor:
        device = torch.device("cpu") if on_host else self._context.device
        return self._whole((state.spec.name, (key, number)), like, device)

    def _whole(self, name: Name, like: Tensor, device: torch.device) -> Tensor:
        source = self._sources.get(name)
        if source is None or (source.like.shape, source.like.dtype) != (like.shape, like.dtype):
            source = self._sources[name] = StateSource(
                like, device, self._context.shelf.reader, name, self.open
            )
        return WholeState(source)

    def _local(self, name: Name, view: Callable[[], Tensor]) -> Tensor:
        if (tensor := self._plain[name]() if name in self._plain else None) is None:
            # With a storage of its own, it is saved by itself, and has a version that no update changes.
            tensor = values if isinstance(values := view(), StandIn) else with_own_storage(values)
            self._plain[name] = TensorWeakRef(tensor)
        return tensor

    def tensors(self) -> Iterator[Tensor]:
        """The plain ones behind those that are over this rank's own memory."""
        for tensor in (one() for one in self._plain.values()):
            column = getattr(tensor, "source", None)
            own = [getattr(column, name, None) for name in ("stored", "scales")] if column else [tensor]
            yield from (one for one in own if one is not None)

    def is_own(self, name: Name, value: Any) -> bool:
        """Whether it is the tensor that follows that part of the state."""
        if isinstance(value, WholeState):
            return value.is_root and value.source is self._sources.get(name)
        return name in self._plain and value is not None and self._plain[name]() is value

    def own_part(self, state: ParamState, entry: Entry, staying: set[Name]) -> Entry:
        """An entry that is to be loaded, with this rank's parts for the tensors that are in their place.

        Those are then `staying` in the state.
        """
        tensors = cache(partial(own_tensors, state))

        def local(key: str, value: Any) -> Any:
            name = getattr(getattr(value, "source", None), "name", (state.spec.name, key))
            if in_entry(name) != (state.spec.name, key) or not self.is_own(name, value):
                return value
            staying.add(name)
            if not isinstance(value, WholeState) or (part := tensors().get(name[1])) is None:
                return value
            if name in self.open:
                part = _make(self.open[name].pending(), state, name[1], part.clone())
            return (
                save.as_shard(state.of(key), part) if name[1] == key and key not in state.by_element else part
            )

        return {key: tree_map(partial(local, key), value) for key, value in entry.items()}

    def edited(self) -> dict[Name, Pending]:
        pending = {name: source.pending() for name, source in self.open.items()}
        return {name: own for name, own in pending.items() if own.whole is not None or own.edits}

    def take_pending(self) -> dict[Name, Pending]:
        """For `write`. It no longer holds the tensors, so that `let_go` sees who else does."""
        pending = self.edited()
        while self.open:
            name, source = self.open.popitem()
            if name not in pending:
                source.close()
        return pending

    def write(self, pending: dict[Name, Pending], states: Iterable[ParamState]) -> None:
        """On this rank's parts of these parameters' state."""
        for state in states if pending else ():
            make_all(pending, state, own_tensors(state))
        for source in filter(None, map(self._sources.get, pending)):
            source.close()

    def let_go(self, is_replaced: Callable[[Name], bool]) -> None:
        """Those that the user still holds keep their values, as they would in torch."""
        for name in list(filter(is_replaced, self._sources)):
            if (source := self._sources.pop(name, None)) is not None:
                source.stay()
        for name in list(filter(is_replaced, self._plain)):
            if isinstance(tensor := self._plain.pop(name)(), StandIn):
                tensor.become(tensor.actual())
            elif tensor is not None:
                tensor.data = tensor.clone()
