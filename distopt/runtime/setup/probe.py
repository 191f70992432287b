"""Finds out what an unknown optimizer does, by stepping copies on some tensors, together and apart."""

import contextlib
import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.plan import ParamSpec
from distopt.plan.storage import Columns
from distopt.runtime.buckets import stacks
from distopt.runtime.buckets.optimizer_clone import Habits, is_torchs
from distopt.runtime.buckets.optimizer_piecewise import WHOLE_TENSORS
from distopt.runtime.core.hyperparams import copy_group
from distopt.runtime.setup.by_element import keys_by_element
from distopt.runtime.setup.trial_optimizer import STEPS, Communicates, Dummy, TrialOptimizer

_MOST_TENSORS, _LONGEST_SIDE = 8, 16
# An optimizer that fails on small tensors is tried on real shapes, up to this size.
_MOST_REAL_NUMEL = 1 << 20
_ROUNDINGS = 32


class Effect(NamedTuple):
    """Of one call of an optimizer's own method."""

    moves_weights: bool = True
    changes_state: bool = True
    needs_all: bool = False
    """Its result depends on which tensors it sees."""


def same(first: Any, second: Any) -> bool:
    """To rounding. Objects that are not plain data count as equal."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if first.shape != second.shape or not first.numel():
            return first.shape == second.shape
        eps = torch.finfo(first.dtype).eps if first.is_floating_point() or first.is_complex() else 0
        first, second = (one.detach().to_dense().cpu().to(torch.complex128) for one in (first, second))
        tolerance = _ROUNDINGS * eps * first.abs().nan_to_num(0, 0, 0).max().item()
        return torch.allclose(first, second, 0, tolerance, equal_nan=True)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return len(first) == len(second) and same(list(first.values()), list(second.values()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, float) and isinstance(second, int | float):
        return not abs(first - second) > _ROUNDINGS * torch.finfo(torch.float32).eps * abs(first)
    return first == second if isinstance(first, int | str | None) else True


def _outcomes(trial: TrialOptimizer, position: int) -> dict[tuple[str, Any], Any]:
    """All that its steps have done for one tensor."""
    dummy, param = trial.dummies[position], trial.params[position]
    group = trial.groups[dummy.group]
    entries = {one: dict(trial.optimizer.state[one]) for one in group["params"]}
    stacks.take_apart(list(entries), own := list(entries.values()), stacks.stacked_keys(list(entries), own))
    state = entries[param]
    outcomes = {("tensor", key): value for key, value in state.items()} | {("tensor", None): param.data}
    outcomes |= {("group", key): value for key, value in copy_group(group).items()}
    return outcomes


def _differences(
    together: TrialOptimizer, again: TrialOptimizer, alone: Sequence[TrialOptimizer]
) -> set[str]:
    """Where it shows that a tensor was alone. What differs between equal runs, such as a time, does not."""
    found = set()
    for position, trial in enumerate(alone):
        own, repeated = _outcomes(trial, 0), _outcomes(again, position)
        for key, value in _outcomes(together, position).items():
            if same(value, repeated.get(key)) and not (key in own and same(value, own[key])):
                found.add(key[0])
    return found


def _kind(group: Mapping[str, Any]) -> Any:
    """What may send a group down another branch of `step`."""
    words = {
        key: one if isinstance(one, str | bool | None) else ... for key, one in group.items() if key != "name"
    }
    return tuple(words.items()), len({param.shape for param in group["params"]}) == 1


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings(), torch.inference_mode(False):
        warnings.simplefilter("ignore")
        yield


class Probe:
    """Of one optimizer, whose parameters are `members`. It runs nothing until it is asked."""

    def __init__(
        self,
        optimizer: Optimizer,
        members: Sequence[tuple[Tensor, ParamSpec]],
        columns: Columns,
    ) -> None:
        self._optimizer, self._members, self._columns = optimizer, members, columns
        self._working: Sequence[Dummy] = ()
        """Those on which a copy has run."""
        self._empty_groups = True

    def _choices(self) -> Iterator[list[Dummy]]:
        """From the cheapest to the most like the real ones."""
        yield self._dummies(self._smallest(math.inf), real=False)
        yield self._dummies(self._smallest(_MOST_REAL_NUMEL), real=True)
        # Some take neighbours in their list for a pair, such as the two factors of a LoRA.
        specs = {id(param): spec for param, spec in self._members}
        listed = [p for group in self._optimizer.param_groups for p in group["params"] if id(p) in specs]
        first = [(param, specs[id(param)]) for param in listed[:_MOST_TENSORS]]
        if all(param.numel() <= _MOST_REAL_NUMEL for param, _ in first):
            yield self._dummies(first, real=True)

    @cached_property
    def _groups(self) -> dict[int, int]:
        groups = enumerate(self._optimizer.param_groups)
        return {id(param): index for index, group in groups for param in group["params"]}

    def _smallest(self, most: float) -> list[tuple[Tensor, ParamSpec]]:
        """Two of each group and number of dimensions."""
        chosen, taken = [], Counter[tuple[int, int]]()
        for param, spec in sorted(self._members, key=lambda pair: (pair[1].frozen, pair[0].numel())):
            kind = self._groups[id(param)], param.ndim
            if taken[kind] < 2 and 0 < param.numel() <= most:
                taken[kind] += 1
                chosen.append((param, spec))
        if len(chosen) <= _MOST_TENSORS:
            return chosen
        # Of many groups, most differ only in numbers. A pair stays for each kind, if any group has one.
        kinds: dict[Any, tuple[int, int]] = {}
        for own in sorted(taken, key=taken.__getitem__):
            kinds[_kind(self._optimizer.param_groups[own[0]]), own[1]] = own
        kept = set(kinds.values())
        return [
            (param, spec)
            for position, (param, spec) in enumerate(chosen)
            if min(position, len(chosen) - 1 - position) < _MOST_TENSORS // 2
            or (self._groups[id(param)], param.ndim) in kept
        ]

    def _dummies(self, chosen: Sequence[tuple[Tensor, ParamSpec]], real: bool) -> list[Dummy]:
        dummies = []
        for number, (param, spec) in enumerate(chosen):
            shape = tuple(side if real else min(side, _LONGEST_SIDE) for side in param.shape)
            dtype = (
                param.dtype if param.is_complex() else getattr(torch, self._columns.state_dtype(spec.dtype))
            )
            device = torch.device("cpu") if param.is_meta else param.device
            state = (
                self._optimizer.state.get(param, {}) if real and not (param.is_meta or spec.dtensor) else {}
            )
            group = self._groups[id(param)]
            dummies.append(Dummy(param, spec.name, number, group, shape, dtype, device, spec.sparse, state))
        return dummies

    @cached_property
    def habits(self) -> Habits:
        if is_torchs(self._optimizer):
            return Habits()
        habits = Habits(unchecked="it has no parameters to try it on")
        with _quietly():
            for dummies in filter(None, self._choices()):
                try:
                    return self._examine(dummies)
                except Communicates:
                    return Habits(communicates=True, unchecked="it calls torch.distributed")
                except Exception as error:
                    cause = " ".join(f"{type(error).__name__}: {error}".split())[:120]
                    habits = Habits(unchecked=f"a copy of it failed on made-up tensors ({cause})")
        return habits

    def _trained(self, dummies: Sequence[Dummy], **options: Any) -> TrialOptimizer:
        return TrialOptimizer(self._optimizer, dummies, self._empty_groups).train(**options)

    def _takes_empty_groups(self, dummies: Sequence[Dummy]) -> bool:
        """A rank may own no tensor of a group. True also if it fails either way."""
        for empty in (True, False):
            with contextlib.suppress(Exception):
                trial = TrialOptimizer(self._optimizer, dummies, empty)
                groups = trial.optimizer.param_groups
                if empty:
                    groups += [
                        one | {key: [] for key in {"params", "param_names"} & one.keys()} for one in groups
                    ]
                trial.train(1)
                return empty
        return True

    def _examine(self, dummies: Sequence[Dummy]) -> Habits:
        self._empty_groups = self._takes_empty_groups(dummies)
        together = self._trained(dummies)
        habits = Habits(
            draws=frozenset(together.draws),
            draws_unseen=together.draws_unseen,
            no_empty_groups=not self._empty_groups,
            looks_up=together.looks_up,
            stacked=frozenset(key for pair in together.of_groups() for key in stacks.stacked_keys(*pair)),
        )
        self._working = dummies
        if together.draws_unseen:
            return habits._replace(unchecked="its random numbers hide what else it does")
        found = self._compare(together)
        if any(dummy.dtype.itemsize < 4 for dummy in dummies):  # There, rounding hides a weak coupling.
            with contextlib.suppress(Exception):
                found |= self._compare(
                    self._trained([dummy._replace(dtype=torch.float32) for dummy in dummies])
                )
        return habits._replace(coupled="tensor" in found, in_groups="group" in found)

    def _compare(self, together: TrialOptimizer) -> set[str]:
        again = self._trained(together.dummies)
        try:
            alone = [self._trained([dummy]) for dummy in together.dummies]
        except Exception:
            return {"tensor"}  # It cannot do without the others.
        found = _differences(together, again, alone)
        # A limit on the global norm, or a check for overflow, only shows beside a gradient that is far out.
        with contextlib.suppress(Exception):
            for factor in (1e9, math.inf):
                for trial in (together, again, *alone):
                    trial.shock(factor)
                found |= _differences(together, again, alone)
        return found

    def by_element(self) -> frozenset[str] | None:
        """If it treats each element of the tensors that are cut by itself: the keys of its state for them."""
        cut = {
            (self._groups[id(p)], p.shape, spec.shape, p.dtype): (p, spec)
            for p, spec in self._members
            if spec.joint
        }
        if not cut or self.habits.unchecked or any(param.is_complex() for param, _ in cut.values()):
            return None
        if getattr(self._optimizer, WHOLE_TENSORS, False):
            return None
        wholes = (
            one._replace(device=torch.device("meta"), state={})
            for one in self._dummies([*cut.values()], True)
        )
        real = zip(wholes, (spec.shape for _, spec in cut.values()), strict=True)
        with _quietly():
            small = self._dummies([next(iter(cut.values()))], real=False)[0]
            keys = keys_by_element(self._optimizer, small, real, self._empty_groups)
        # The copies have begun without state, and one that the constructor makes may be of another kind.
        entries = (self._optimizer.state.get(param, {}) for param, _ in cut.values())
        held = {key for entry in entries for key, one in entry.items() if getattr(one, "ndim", 0)}
        return keys if keys is not None and held <= keys else None

    @cached_property
    def uses_closure(self) -> bool:
        """Whether `step` goes by the loss that a closure returns, or runs it more than once."""
        calls: list[None] = []

        def trained(dummies: Sequence[Dummy], loss: float) -> TrialOptimizer:
            return self._trained(dummies, closure=lambda: calls.append(None) or torch.tensor(loss))  # type: ignore[func-returns-value]

        if is_torchs(self._optimizer) or not (dummies := next(self._choices())):
            return False
        with _quietly(), contextlib.suppress(Exception, Communicates):
            small, large = trained(dummies, 1e-3), trained(dummies, 1e3)
            return len(calls) > 2 * STEPS or not (small.draws_unseen or same(small.params, large.params))
        return False

    @cached_property
    def _witnesses(self) -> list[TrialOptimizer]:
        """On all made-up tensors, and on the last alone."""
        if self.habits.communicates or not self._working:
            return []
        witnesses = []
        with _quietly(), contextlib.suppress(Exception):
            for dummies in (self._working, self._working[-1:]):
                witnesses.append(self._trained(dummies))
        return witnesses

    def effect(
        self,
        action: Callable[[Any, Mapping[int, Tensor]], Any],
        groups: Sequence[Mapping[str, Any]],
        counters: Mapping[str, Any],
    ) -> Effect:
        """Try a method on the copies. They are the same on all ranks, also on one that owns no tensor.

        `action` gets a copy, and by the id of each real parameter what stands for it there.
        """
        if not self._witnesses:
            return Effect()
        first = self._witnesses[0]
        weights = [param.detach().clone() for param in first.params]
        state, results = copy.deepcopy([first.optimizer.state[param] for param in first.params]), []
        for witness in self._witnesses:
            witness.set_groups(groups)
            vars(witness.optimizer).update({key: value for key, value in counters.items() if key != "state"})
            stand_ins = {id(param): witness.params[-1] for param, _ in self._members}
            try:
                results.append(witness.run(lambda optimizer: action(optimizer, stand_ins)))  # noqa: B023
            except (Exception, Communicates):
                return Effect()
        moves = not all(map(torch.equal, weights, first.params))
        if moves:  # Start anew, or a method that copies into the weights would next seem to do nothing.
            for witness in self._witnesses:
                for dummy, param in zip(witness.dummies, witness.params, strict=True):
                    param.data.copy_(dummy.values() / 64)
        changes = not same(state, [first.optimizer.state[param] for param in first.params])
        return Effect(moves, changes, not same(results[0], results[-1]))
