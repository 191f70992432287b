"""What an optimizer shows of the state in its flat buffers, and for how long that holds."""

import contextlib
from collections.abc import Iterator
from itertools import chain
from operator import is_
from typing import Any, NoReturn

from torch import Tensor

from distopt._compat.autograd import as_plain_tensors, version
from distopt.errors import DistoptError
from distopt.kernels.coded import Coded
from distopt.runtime.shard import SHARD
from distopt.runtime.state.optimizer_state import OptimizerState
from distopt.runtime.state.param_state import ParamState
from distopt.runtime.state.state_shard import StateShard

Entries = dict[Tensor, dict[str, Any]]
_IN_PLACE = (
    "which does not reach the flat buffers that hold the state. Edit its tensors in place, as with zero_() "
    "or copy_(), or use load_state_dict()."
)


class _NotHere(DistoptError, KeyError):
    pass


class _ShardEntry(dict[str, Any]):
    """An unknown optimizer's state of a parameter is on one rank only."""

    def __missing__(self, key: str) -> NoReturn:
        raise _NotHere(
            f"This rank's shard of the state has no {key} for that parameter. Look it up with get()."
        )

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class _Shown:
    """All entries as the user gets them, and what tells whether they still lead to the flat buffers."""

    def __init__(self, state: OptimizerState) -> None:
        self.revision, self.seen = state.revision(), False
        self.entries: Entries = state.empty_entries()
        self._views: dict[str, Tensor] = {}
        self._tensors: list[Tensor] = []
        for param in state.params():
            self.entries[param.param] = self._entry(param)
        self._items, self._addresses = self._all_items(), self._all_addresses()

    def _entry(self, state: ParamState) -> dict[str, Any]:
        entry, flat = state.entry(), state.flat_names()
        for key, value in entry.items():
            label = f"The {key} of {state.spec.name}"
            if key in flat:  # `.data` has a version of its own, which no update changes.
                entry[key] = StateShard.of(value.data, label) if SHARD in entry else value.data
            if (key in flat and not isinstance(value, Coded)) or (state.known and key == "step"):
                self._views[label] = entry[key]
            if isinstance(value, Tensor):
                self._tensors.append(entry[key])
        return _ShardEntry(entry) if SHARD in entry else entry

    def _all_items(self) -> list[Any]:
        entries = self.entries.values()
        return [*self.entries, *chain.from_iterable(entries), *chain.from_iterable(map(dict.values, entries))]

    def _all_addresses(self) -> list[int]:
        with as_plain_tensors():
            return list(map(Tensor.data_ptr, self._views.values()))

    def versions(self) -> int:
        with as_plain_tensors():
            return sum(map(version, self._tensors))

    def lost_edit(self) -> str | None:
        items, addresses = self._all_items(), self._all_addresses()
        if len(items) != len(self._items) or not all(map(is_, items, self._items)):
            return f"An entry of optimizer.state was replaced or removed, {_IN_PLACE}"
        if addresses == self._addresses:
            return None
        rows = zip(self._views, addresses, self._addresses, strict=True)
        label = next(label for label, now, before in rows if now != before)
        return f"{label} was given other memory, as by assigning to its `.data`, {_IN_PLACE}"


class LiveView:
    """What `optimizer.state` has handed out, and the consolidated state for as long as it is current."""

    def __init__(self) -> None:
        self._shown: _Shown | None = None
        self._when_fixed: int | None = None
        self.whole: Entries | None = None
        self._unseen = False

    def hold(self, whole: Entries | None) -> None:
        self.whole = whole

    def live(self, state: OptimizerState, fixed: bool) -> Entries:
        """`fixed` says that backward has made the update that `step()` is yet to end."""
        if self._shown is None or self._shown.revision != state.revision():
            self.require_intact()
            self._shown, self._when_fixed = _Shown(state), None
        if not self._unseen and not self._shown.seen:
            self._shown.seen = True
            state.expect_edited_counts()
        if fixed and self._when_fixed is None:
            self._when_fixed = self._shown.versions()
        return self._shown.entries

    def forget(self) -> None:
        self._shown = self._when_fixed = self.whole = None

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """Around torch's own look at the state, for which later steps need not pay."""
        shown, self._unseen = self._shown, True
        try:
            yield
        finally:
            self._unseen = False
            if shown is None:
                self._shown = self._when_fixed = None

    def require_intact(self) -> None:
        """An assignment or a `del` in what `live` gave would change nothing, so say so."""
        if self._shown is not None and (problem := self._shown.lost_edit()) is not None:
            self._shown = self._when_fixed = None
            raise DistoptError(problem)

    def edited_too_late(self) -> bool:
        """Whether the state was edited after backward had made the update."""
        before, self._when_fixed = self._when_fixed, None
        return before is not None and self._shown is not None and before != self._shown.versions()
