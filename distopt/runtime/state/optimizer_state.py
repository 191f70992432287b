"""All of an optimizer's state, between two updates: by parameter, and how far training has come."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from distopt.errors import CheckpointError, DistoptError
from distopt.kernels.compact import NOISY
from distopt.meta import STAGE_STATE
from distopt.runtime.buckets import stacks
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.parts import LiveParts, is_scattered
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.fetch import Kind
from distopt.runtime.core.hyperparams import Hyperparams
from distopt.runtime.grads.window import AccumulationWindow, WindowState
from distopt.runtime.setup.inventory import Inventory
from distopt.runtime.shard import MOMENTUM, SHARD
from distopt.runtime.state import load, save
from distopt.runtime.state.param_state import SAME_BUILD, ParamState, states_of
from distopt.runtime.state.save import PROGRESS
from distopt.runtime.state.whole_state import offered

_ADDED = "added_options"
_STAGES = "distopt_stages"
"""torch.optim makes its state only where an entry is empty, so until then the stages' tensors go here."""


class Loading(NamedTuple):
    """A state dict that fits."""

    write: Callable[[], None]
    extras: dict[Any, Any]
    """What it has beyond the optimizer's own state, as `optimizer.state` is to show that."""


class OptimizerState:
    """What state dicts and checkpoints are made from and loaded into. The worker must be idle."""

    def __init__(self, window: AccumulationWindow, inventory: Inventory) -> None:
        self._window, self._inventory = window, inventory
        self._context, self._program, self._progress = window.context, window.program, window.progress
        self._parts = LiveParts(list(filter(is_scattered, self._program.optimized)), offered)
        self._context.offer(Kind.STATE, self._parts)

    def params(self) -> Iterator[ParamState]:
        return states_of(self._program.optimized)

    def empty_entries(self) -> dict[Tensor, Entry]:
        return {param: {} for group in self._inventory.groups for param in group["params"]}

    def entries(self) -> dict[Tensor, Entry]:
        """An entry for every parameter of the optimizer, with this rank's live tensors."""
        return self.empty_entries() | {state.param: state.entry() for state in self.params()}

    def expect_edited_counts(self) -> None:
        for bucket in self._program.optimized:
            bucket.optimizer.expect_edited_counts()

    def revision(self) -> Any:
        """Changes whenever `entries` would give other tensors. An unknown optimizer may at every step."""
        revisions = [(id(bucket), bucket.store.revision) for bucket in self._program.optimized]
        return revisions, [clone.runs for clone in self._program.clones]

    def keys_of(self, state: ParamState) -> set[str]:
        """Those of a known optimizer's entry that have a place in the buckets, or will get one."""
        group, rule = self._inventory.groups[state.spec.group], self._inventory.rules[state.spec.group]
        assert rule is not None
        return {"step", *state.flat_names(), *rule.state(group)}

    def edit(self, changes: Iterable[tuple[ParamState, Entry, Collection[str]]]) -> None:
        hyper = Hyperparams(self._inventory.groups, self._inventory.rules)
        self._progress.has_own_state = True
        for state, changed, removed in changes:
            state.edit(changed, removed, hyper)

    @property
    def rounds_by_count(self) -> bool:
        """The rounding of some state depends on its step count, so even SGD's has to be saved."""
        return any(bucket.plan.state_format in NOISY for bucket in self._program.optimized)

    def require_closed_window(self, action: str) -> None:
        self._window.require_own_weights(action, CheckpointError)
        if self._window.state is WindowState.FIXED:
            raise CheckpointError(f"The update has begun during backward. Call step() before {action}.")
        if self._window.micro_batches:
            raise CheckpointError(
                "An accumulation window is open, and its gradients are no part of the state. Before "
                f"{action}, wait for `optimizer.last_step.window_closed`, or call optimizer.flush()."
            )

    def has_gradients(self) -> bool:
        """Whether a backward has run since the last update, and was not cleared."""
        self._window.gradients.inspect()
        return self._window.gradients.counts and any(p.grad is not None for p in self._program.params)

    # Saving.

    def complete(self) -> None:
        """Create the state that the next update would: that of a thawed layer, or for a new momentum."""
        states = Hyperparams(self._inventory.groups, self._inventory.rules).states
        for bucket in self._program.optimized:
            if not bucket.plan.frozen or any(param.requires_grad for param in bucket.params):
                bucket.optimizer.allocate(states)

    def progress(self) -> dict[str, Any]:
        """What a run depends on besides its parameters' state and its groups."""
        values, optimizers = self._progress.state_dict(), self._inventory.optimizers
        if self._program.clones:
            self._program.follow_optimizers()
            # The numbers that unknown optimizers count in their attributes. A tuple is saved as one value.
            counters: list[Entry] = [{} for _ in optimizers]
            for clone in self._program.clones:
                initial = clone.attributes.given
                counters[optimizers.index(clone.original)] = {
                    name: value for name, value in clone.counters().items() if initial.get(name) != value
                }
            values["counters"] = tuple(counters)
        return values

    def as_torch_has_it(self, entries: Mapping[Tensor, Entry]) -> dict[Tensor, Entry]:
        """From whole entries, one for every parameter of the optimizer."""
        inventory, counted = self._inventory, self.rounds_by_count
        return {
            param: save.whole_entry(entries.get(param, {}), param, group, rule, counted)
            for group, rule in zip(inventory.groups, inventory.rules, strict=True)
            for param in group["params"]
        }

    def restacked(self, entries: Mapping[Any, Entry], convert: Callable[..., None]) -> dict[Any, Entry]:
        """Between distopt's layout and an optimizer's own, if that stacks the state of each group."""
        keys = {key for clone in self._program.clones for key in clone.habits.stacked}
        result = dict(entries)
        for params in (group["params"] for group in self._inventory.groups if keys):
            result.update({param: dict(entries.get(param, {})) for param in params})
            convert(params, [result[param] for param in params], keys)
        return result

    def yet_to_be_made(self) -> list[Tensor]:
        """The parameters for which torch.optim would have no entry, since it has not stepped."""
        if self._progress.update_count or self._progress.has_own_state:
            return []
        rules = self._inventory.rules
        return [
            one.param for one in self.params() if (rule := rules[one.spec.group]) and rule.name != "adagrad"
        ]

    def portable(self, split: Callable[[ParamState], tuple[dict[str, Tensor], Entry]]) -> dict[Tensor, Entry]:
        self.complete()
        drifts = self._context.ownership.drifts
        return self.empty_entries() | {
            one.param: save.portable(one, *split(one), drifts) for one in self.params()
        }

    def state_dict(
        self, entries: Mapping[Any, Any], in_groups: bool, unmade: Collection[Tensor] = ()
    ) -> dict[str, Any]:
        """In torch.optim's layout. With `in_groups`, the progress is in the first group as well.

        The entries that are `unmade` are left out, but for the stages' tensors.
        """
        numbers: dict[int, int] = {}
        groups = []
        for group in self._inventory.groups:
            own = [numbers.setdefault(id(param), len(numbers)) for param in group["params"]]
            groups.append({key: value for key, value in group.items() if key != "params"} | {"params": own})
        progress = self.progress()
        state = {numbers[id(key)] if isinstance(key, Tensor) else key: one for key, one in entries.items()}
        if in_groups:
            groups[0] |= self._progress_for_group()
        else:
            state = save.loose_state(progress) | state
        left_out = {number: state.pop(number) for number in (numbers[id(param)] for param in unmade)}
        staged = {
            number: {key: entry[key] for key in keys}
            for number, entry in left_out.items()
            if (keys := sorted(entry.keys() & STAGE_STATE))
        }
        return {"state": state, "param_groups": groups, PROGRESS: progress} | (
            {_STAGES: staged} if staged else {}
        )

    def _progress_for_group(self) -> Entry:
        """The progress again, if a run depends on it, since `get_state_dict` keeps only state and groups."""
        inventory, progress = self._inventory, self.progress()
        if self._program.clones:
            # An unknown optimizer may add keys to its groups, and a fresh one has none of those to be filled.
            given = [{"params", "param_names", *optimizer.defaults} for optimizer in inventory.optimizers]
            progress[_ADDED] = tuple(
                {
                    key: value
                    for key, value in group.items()
                    if key not in given[owner] and not callable(value)
                }
                for group, owner in zip(inventory.groups, inventory.owners, strict=True)
            )
        needed = progress.keys() != {"update_count"} or self._context.ownership.drifts
        return {PROGRESS: progress} if needed else {}

    # Loading.

    def adopt(self, buckets: Sequence[OptimizedBucket]) -> None:
        """Copy what state the user's optimizers have for these buckets into them."""
        inventory = self._inventory
        given = {
            param: entry for optimizer in inventory.optimizers for param, entry in optimizer.state.items()
        }
        fitted = self._fitted(buckets, given, inventory.groups)
        self._write(buckets, lambda state: fitted[state.param])
        if not inventory.cohort:
            self._progress.load_state_dict({"update_count": self._most_steps(fitted)})

    def fit_state_dict(
        self, state_dict: Mapping[str, Any], localise: Callable[[ParamState, Entry], Entry]
    ) -> Loading:
        """A whole state dict, or this rank's own shard. `localise` sees each entry first."""
        self.require_closed_window("load_state_dict()")
        inventory = self._inventory
        try:
            saved, states = (
                list(state_dict["param_groups"]),
                {**state_dict.get(_STAGES, {}), **state_dict["state"]},
            )
            keys = [list(group["params"]) for group in saved]
        except (AttributeError, KeyError, TypeError, ValueError, IndexError):
            raise CheckpointError(
                "This is not an optimizer's state dict. Pass what state_dict() returned."
            ) from None
        ours, theirs = [len(group["params"]) for group in inventory.groups], list(map(len, keys))
        if ours != theirs:
            raise CheckpointError(
                f"The state dict has groups of {theirs} parameters, and this optimizer of {ours}. "
                f"{SAME_BUILD}"
            )
        given = {
            param: load.overlaid(states.get(key) or {}, states.get(str(key)) or {})
            for group, names in zip(inventory.groups, keys, strict=True)
            for param, key in zip(group["params"], names, strict=True)
        }
        given |= {state.param: localise(state, given[state.param]) for state in self.params()}
        if added := (saved[0].get(PROGRESS) or {}).get(_ADDED):
            saved = [options | group for options, group in zip(added, saved, strict=True)]
        merged = self.merged_groups(saved)
        fitted = self._fitted(self._program.optimized, given, merged)
        values = state_dict.get(PROGRESS)
        if not values:
            # What came in a group may be stale: a plain optimizer keeps it there, and does not count on.
            values = dict(saved[0].get(PROGRESS) or {})
            if None not in inventory.rules or not values.get("update_count"):
                values["update_count"] = max(values.get("update_count", 0), self._most_steps(fitted))
        self.require_same_momentum(saved, merged, values)
        known = {form for names in keys for key in names for form in (key, str(key))}
        loose = {key: value for key, value in states.items() if key not in known}
        if loose and self._program.clones and len(inventory.optimizers) == 1:
            # torch.optim saves what an optimizer keeps for no parameter beside the parameters' entries.
            (counters,) = values.get("counters") or self.progress()["counters"]
            values = {**values, "counters": (counters | {"state": copy.deepcopy(loose)},)}
        extras = {} if self._program.clones else copy.deepcopy(loose)

        def write() -> None:
            with self._context.all_or_nothing():
                self.restore(merged, lambda state: fitted[state.param], values)

        return Loading(write, extras | self._extras(fitted))

    def _extras(self, fitted: Mapping[Tensor, Entry]) -> dict[Tensor, Entry]:
        def placed(value: Any) -> Any:
            return (
                value.to(self._context.device, copy=True)
                if isinstance(value, Tensor)
                else copy.deepcopy(value)
            )

        found = {}
        for state in (one for one in self.params() if one.known):
            entry = fitted[state.param]
            if keys := entry.keys() - {SHARD, MOMENTUM, "max_exp_avg_sq", *STAGE_STATE, *self.keys_of(state)}:
                found[state.param] = {key: placed(value) for key, value in entry.items() if key in keys}
        return found

    def merged_groups(self, saved: Sequence[Mapping[str, Any]]) -> list[Entry]:
        """The groups as they will be with the saved options. Raises if those do not fit."""
        merged = []
        for index, (group, old, rule) in enumerate(
            zip(self._inventory.groups, saved, self._inventory.rules, strict=True)
        ):
            options = {key: value for key, value in old.items() if key not in ("params", PROGRESS)}
            merged.append(group | copy.deepcopy(options))
            if rule is None and "step" not in old:
                # Some optimizers count in their groups, from their first step on.
                merged[-1].pop("step", None)
            try:
                if rule is not None:
                    rule.validate(merged[-1])
            except DistoptError as error:
                raise CheckpointError(f"Group {index} of the saved state does not fit: {error}") from None
        return merged

    def require_same_momentum(
        self, saved: Sequence[Mapping[str, Any] | None], merged: Sequence[Entry], values: Mapping[str, Any]
    ) -> None:
        """LARS may keep the learning rate inside the buffer, and SGD does not. Their buffers look alike."""
        for index, (old, group, rule) in enumerate(zip(saved, merged, self._inventory.rules, strict=True)):
            if old is None or rule is None or not values["update_count"] or MOMENTUM not in rule.state(group):
                continue
            trust = rule.trust(group)
            ours = bool(self._progress.state_dict().get("lr_in_momentum") or (trust and trust.lr_in_momentum))
            theirs = bool(values.get("lr_in_momentum") or old.get("lr_in_momentum"))
            if ours != theirs:
                raise CheckpointError(
                    f"The saved momentum of group {index} {'includes' if theirs else 'does not include'} the "
                    f"learning rate, and this optimizer's {'does' if ours else 'does not'}. Load it "
                    + ("under LARS with `lr_in_momentum` true." if theirs else "with `lr_in_momentum` false.")
                )

    def restore(
        self, groups: Sequence[Entry], entry_of: Callable[[ParamState], Entry], progress: Mapping[str, Any]
    ) -> None:
        """Overwrite everything. The entries are asked for one bucket at a time."""
        load.set_groups(self._inventory, groups)
        self._progress.has_own_state = False
        self._write(self._program.optimized, entry_of)
        self._progress.load_state_dict(progress)
        if counters := dict(enumerate(progress.get("counters", ()))):
            self._program.follow_optimizers()
            for clone in self._program.clones:
                clone.load(counters.get(self._inventory.optimizers.index(clone.original), {}))
            self._program.write_back(self._inventory.groups)

    def _fitted(
        self, buckets: Sequence[OptimizedBucket], given: Mapping[Tensor, Entry], groups: Sequence[Entry]
    ) -> dict[Tensor, Entry]:
        rules, given = self._inventory.rules, self.restacked(given, stacks.take_apart)
        return {
            state.param: load.fit(
                given.get(state.param, {}), state, groups[state.spec.group], rules[state.spec.group]
            )
            for state in states_of(buckets)
        }

    def _write(self, buckets: Sequence[OptimizedBucket], entry_of: Callable[[ParamState], Entry]) -> None:
        hyper = Hyperparams(self._inventory.groups, self._inventory.rules)
        for bucket in buckets:
            entries = list(map(entry_of, states_of([bucket])))
            self._progress.has_own_state |= any(one.keys() - STAGE_STATE - {SHARD, "step"} for one in entries)
            bucket.optimizer.load(entries, hyper)

    def _most_steps(self, entries: Mapping[Tensor, Entry]) -> int:
        """The update count of a state that does not tell it. All ranks must arrive at the same."""
        steps = (entries[state.param].get("step") for state in self.params() if not state.spec.local)
        counts = (
            s for s in steps if isinstance(s, int | float) or (isinstance(s, Tensor) and s.numel() == 1)
        )
        return max(map(int, counts), default=0)
