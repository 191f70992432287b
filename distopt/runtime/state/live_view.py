"""`optimizer.state`: ordinary dicts, in which the user may edit, replace and remove anything."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from distopt._compat.autograd import version
from distopt.errors import DistoptError
from distopt.kernels.coded import plain
from distopt.meta import STAGE_STATE
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.fetch import Name
from distopt.runtime.state.handouts import Handouts, in_entry, make_all
from distopt.runtime.state.optimizer_state import OptimizerState
from distopt.runtime.state.param_state import ParamState
from distopt.runtime.state.whole_state import Pending, WholeState, outline_of, own_tensors, tensors_of

_MISSING = object()


class _Change(NamedTuple):
    state: ParamState
    changed: Entry
    removed: set[str]


class LiveView:
    """It lasts as long as the optimizer. For the model's threads, while the worker is idle."""

    def __init__(self, context: RankContext) -> None:
        self._shelf, self.handouts = context.shelf, Handouts(context)
        self.restart()

    def restart(self) -> None:
        """Forget what was shown, and what the user has done to that."""
        self.entries: dict[Any, Any] = defaultdict(dict)
        """What has no place in the buckets, such as a key of the user's own, lives only here."""
        self._given: dict[Tensor, Entry] = {}
        """What distopt has put there."""
        self._marks: dict[int, tuple[Any, Any]] = {}
        """By id, those values that can change inside, each with what shows that."""
        self._seen: list[Any] = []
        self._revision: Any = None
        self._when_fixed: int | None = None

    @property
    def in_use(self) -> bool:
        return bool(self._given or self.handouts.open)

    # Showing.

    def live(self, state: OptimizerState, fixed: bool) -> dict[Any, Any]:
        """`fixed` says that backward has made the update that `step()` is yet to end."""
        if self._revision != state.revision():
            state.expect_edited_counts()
            self._show(state)
        if fixed and self._when_fixed is None:
            self._when_fixed = self._versions()
        return self.entries

    def _show(self, state: OptimizerState) -> None:
        """What the user has replaced or removed stays so."""
        states, untouched, marks = list(state.params()), self._is_untouched(), self._marks
        shown, self._marks = state.empty_entries() | self.handouts.entries(states), {}
        for param, fresh in shown.items():
            given, self._given[param] = self._given.get(param), fresh
            if given is None or param in self.entries:
                entry, given = self.entries.setdefault(param, {}), given or {}
                for key in [*fresh, *given.keys() - fresh.keys()]:
                    if entry.get(key, _MISSING) is given.get(key, _MISSING):
                        entry.update({key: fresh[key]}) if key in fresh else entry.pop(key)
        for own in states:
            for value in shown[own.param].values() if own.known or own.scattered else ():
                if (mark := _mark(value)) is not None:
                    self._marks[id(value)] = marks.get(id(value), (value, mark))
        self._revision, self._seen = state.revision(), self._items() if untouched else [_MISSING]

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """Around a move of the state to other memory, which is not the user's doing."""
        same = [key for key, (value, mark) in self._marks.items() if _mark(value) == mark]
        yield
        self._marks |= {key: (self._marks[key][0], _mark(self._marks[key][0])) for key in same}

    def _items(self) -> list[Any]:
        entries = [one for one in self.entries.values() if isinstance(one, dict)]
        return [*self.entries, *chain.from_iterable(entries), *chain.from_iterable(map(dict.values, entries))]

    def _is_untouched(self) -> bool:
        items = self._items()
        same = len(items) == len(self._seen) and all(map(is_, items, self._seen))
        return same and all(_mark(value) == mark for value, mark in self._marks.values())

    def _versions(self) -> int:
        values = chain.from_iterable(map(dict.values, self._given.values()))
        return sum(version(value) for value in values if isinstance(value, Tensor))

    # What the user has done.

    def _changes(self, state: OptimizerState) -> Iterator[_Change]:
        for own in () if self._is_untouched() else state.params():
            given, entry = self._given.get(own.param, {}), self.entries.get(own.param, {})
            if own.known:
                entry = {key: entry[key] for key in state.keys_of(own) if entry.get(key) is not None}
            changed = {
                key: value for key, value in entry.items() if self._differs(value, given.get(key, _MISSING))
            }
            # The stages' tensors are no part of the optimizer that the user means to reset.
            if (removed := given.keys() - entry.keys() - STAGE_STATE) or changed:
                yield _Change(own, changed, removed)

    def _differs(self, value: Any, given: Any) -> bool:
        return value is not given or (id(value) in self._marks and _mark(value) != self._marks[id(value)][1])

    def extras(self, state: OptimizerState) -> dict[Any, Any]:
        """Keys of the user's own: beside a known optimizer's in an entry, or beside the parameters."""
        found = {key: value for key, value in self.entries.items() if not isinstance(key, Tensor)}
        for own in state.params() if self.entries else ():
            entry = self.entries.get(own.param, {})
            if own.known and (keys := entry.keys() - state.keys_of(own)):
                found[own.param] = {key: value for key, value in entry.items() if key in keys}
        return found

    def whole(self, state: OptimizerState) -> dict[Any, Any]:
        """The state as torch.optim saves it, but by parameter."""
        entries = self.handouts.entries(list(state.params()))
        saved: dict[Any, Any] = state.as_torch_has_it(entries)
        for own, changed, removed in self._changes(state):
            saved[own.param] = {
                key: one for key, one in saved[own.param].items() if key not in removed
            } | changed
        for key, value in self.extras(state).items():
            saved[key] = saved[key] | value if isinstance(key, Tensor) else value
        return saved

    def is_edited(self, state: OptimizerState) -> bool:
        return bool(self.handouts.edited() or self.extras(state) or any(self._changes(state)))

    def as_edited(self, state: OptimizerState) -> Callable[[ParamState], tuple[dict[str, Tensor], Entry]]:
        """`ParamState.split`, with the user's edits made on copies. Other ranks may not be as far."""
        changes, pending = {one.state.spec.name: one for one in self._changes(state)}, self.handouts.edited()
        names = changes.keys() | {name for name, _ in pending}

        def split(own: ParamState) -> tuple[dict[str, Tensor], Entry]:
            flat, rest = own.split()
            if own.spec.name not in names:
                return flat, rest
            flat, rest = {key: plain(one).clone() for key, one in flat.items()}, copy.deepcopy(rest)
            make_all(pending, own, own_tensors(own, (flat, rest)))
            _, changed, removed = changes.get(own.spec.name, (own, {}, ()))
            for key, value in changed.items():
                is_flat = key in STAGE_STATE or key in own.by_element or (own.known and key != "step")
                (flat if is_flat else rest)[key] = _own(own, key, value)
            for key in removed:
                (flat if key in flat else rest).pop(key, None)
            return flat, rest

        return split

    def flush(self, state: OptimizerState) -> bool:
        """Let the buckets have all that the user has done. Returns whether there was anything."""
        changes = [
            change._replace(
                changed={key: _own(change.state, key, one) for key, one in change.changed.items()}
            )
            for change in self._changes(state)
        ]
        pending = self.handouts.take_pending()
        if not (changes or pending):
            return False
        self._let_replaced_go(changes)
        names = {name for name, _ in pending} | {change.state.spec.name for change in changes}
        with self._shelf.rewriting(names):
            self.handouts.write(pending, (own for own in state.params() if own.spec.name in names))
            state.edit(changes)
        self._revision = None
        # For an unknown optimizer that would be a fetch, and it waits until the user looks again.
        if self._given and not any(own.scattered and not own.known for own in state.params()):
            self._show(state)
        return True

    def _let_replaced_go(self, changes: list[_Change]) -> None:
        """From here on, the user's values count as given."""
        replaced = set()
        for own, changed, removed in changes:
            given, entry = self._given[own.param], self.entries.get(own.param, {})
            for key in (*changed, *removed):
                self._marks.pop(id(given.get(key)), None)
                if isinstance(given.get(key), Tensor) or given.get(key) is not entry.get(key):
                    replaced.add((own.spec.name, key))
                given.pop(key, None)
                given.update({key: entry[key]} if key in entry else {})
            if own.param not in self.entries:
                del self._given[own.param]
        self._seen = self._items()
        self.handouts.let_go(lambda name: in_entry(name) in replaced)

    def load(self, state: OptimizerState, state_dict: Mapping[str, Any]) -> None:
        """Tensors that are loaded into their own place are not fetched."""
        staying: set[Name] = set()
        loading = state.fit_state_dict(state_dict, partial(self.handouts.own_part, staying=staying))
        pending = self.let_go(staying)
        with self._shelf.rewriting():
            loading.write()
        self.handouts.write(pending, ())
        self.entries.update(loading.extras)

    def let_go(self, staying: Container[Name] = ()) -> dict[Name, Pending]:
        """Before the whole state is overwritten. Returns the edits that are dropped."""
        pending = self.handouts.take_pending()
        self.restart()
        self.handouts.let_go(lambda name: name not in staying)
        return pending

    def edited_too_late(self) -> bool:
        """Whether the state was edited in place after backward had made the update."""
        before, self._when_fixed = self._when_fixed, None
        return before is not None and before != self._versions()


def _mark(value: Any) -> Any:
    """Changes if a tensor is given other memory, or a copy of a list or an object is edited."""
    if isinstance(value, Tensor):
        return value.data_ptr() if type(value) is Tensor else None
    return outline_of(value)


def _own(state: ParamState, key: str, value: Any) -> Any:
    """What this rank keeps of a value that the user has put into an entry."""
    if key == "step" and state.known:
        return float(value)
    if state.known or key in STAGE_STATE or (key in state.by_element and value is not None):
        own = state.of(key)
        if not isinstance(value, Tensor) or value.shape != own.param.shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise DistoptError(
                f"The {key} of {state.spec.name} in optimizer.state is {found}, and should be a tensor of "
                f"the shape {tuple(own.param.shape)}. Replace it with one, or delete it to start anew."
            )
        return own.own_range(value.detach()).clone()
    if not (state.scattered and state.present):
        return value
    live, memo = own_tensors(state), {}
    for tensor in tensors_of(value):
        name = getattr(getattr(tensor, "source", None), "name", ("", None))
        stays = isinstance(tensor, WholeState) and tensor.is_root and in_entry(name) == (state.spec.name, key)
        memo[id(tensor)] = live[name[1]] if stays and name[1] in live else tensor.detach().clone()
    return copy.deepcopy(value, memo)
