"""Updates by an optimizer that distopt does not know: its own `step`, on a rank's whole tensors."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt._compat.distributed import step_without_hooks
from distopt.plan import BucketPlan, ParamSpec
from distopt.runtime.hyper import Hyper, Order, copy_group
from distopt.runtime.memory import Form
from distopt.runtime.shard import MASTER, SHARD
from distopt.runtime.site import Site
from distopt.runtime.updater import Updater

REPLACED = ("step", "state_dict", "load_state_dict", "add_param_group")


def obstacle(optimizer: Optimizer, apart: bool) -> str | None:
    """Why an optimizer cannot be wrapped, or cannot see its parameters `apart`, where that is known."""
    if isinstance(optimizer, torch.optim.LBFGS):
        return "it searches along a line through all parameters at once. Use another optimizer"
    if any(isinstance(value, Optimizer) for value in vars(optimizer).values()):
        return "it steps another optimizer, out of distopt's sight. Wrap the inner one"
    if apart and any(group.get("max_grad_norm") for group in optimizer.param_groups):
        return "`max_grad_norm` is a norm of all gradients at once. Set it to None, and use `clip`"
    return None


def _translate(value: Any, stand_ins: Mapping[int, Tensor]) -> Any:
    """A twin's own copy of an attribute, with each parameter, or id of one, replaced by its stand-in."""

    def swap(item: Any) -> Any:
        if isinstance(item, Tensor):
            return stand_ins.get(id(item), item)
        return id(stand_ins[item]) if type(item) is int and item in stand_ins else item

    if isinstance(value, Tensor):
        return swap(value) if isinstance(value, torch.nn.Parameter) else value.clone()
    if isinstance(value, dict):
        result = copy.copy(value)
        result.clear()
        result.update((swap(key), swap(item)) for key, item in value.items())
        return result
    return type(value)(map(swap, value)) if type(value) in (list, tuple, set, frozenset) else value


def _other_state(optimizer: Optimizer) -> dict[str, Any]:
    other = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    return {"state": copy.deepcopy(other)} if other else {}


class Twin:
    """A shallow copy of the user's optimizer that sees some buckets' parameters, through stand-ins.

    Stand-ins share the weights' memory, and leave the real `.grad` to autograd. Every twin takes every step,
    on every rank, so that counters in the optimizer or in its groups agree everywhere.
    """

    def __init__(self, original: Optimizer, like: "Twin | None" = None) -> None:
        self.original = original
        self.members: list[ForeignUpdater] = []
        self.groups: list[int] = []
        self.written: dict[int, dict[str, Any]] = {}
        """What the last step changed in each group."""
        self._ready: list[ForeignUpdater] = []
        self._optimizer: Any = None
        # One that joins in mid-run starts from the counters that the others have reached.
        self._counters: dict[str, Any] = like.counters() if like else _other_state(original)

    def counters(self) -> dict[str, Any]:
        """Numbers among the attributes, and under "state" whatever it keeps there for no parameter."""
        if self._optimizer is None:
            return dict(self._counters)
        numbers = {
            name: value for name, value in vars(self._optimizer).items() if isinstance(value, int | float)
        }
        return numbers | _other_state(self._optimizer)

    def load(self, counters: Mapping[str, Any]) -> None:
        """Go on from the original's attributes and these counters."""
        self._optimizer, self._counters = None, dict(counters)

    def write_back(self, groups: Sequence[dict[str, Any]]) -> None:
        """Show in the user's groups what the last step changed in their copies."""
        while self.written:
            group, values = self.written.popitem()
            groups[group].update(values)

    def _build(self) -> None:
        pairs = [pair for member in self.members for pair in member.pairs()]
        stand_ins = {id(param): stand_in for param, stand_in, _, _ in pairs}
        self._counters = self.counters()
        self._optimizer = object.__new__(type(self.original))
        for name, value in (vars(self.original) | self._counters).items():
            if name not in (*REPLACED, "state", "param_groups"):
                vars(self._optimizer)[name] = _translate(value, stand_ins)
        self._optimizer.state = defaultdict(dict, {stand_in: state for _, stand_in, _, state in pairs})
        self._optimizer.state.update(copy.deepcopy(self._counters.get("state", {})))
        self._stand_ins = {
            group: [(stand_in, spec.name) for _, stand_in, spec, _ in pairs if spec.group == group]
            for group in self.groups
        }
        self._built_for = self._revisions()

    def _revisions(self) -> list[Any]:
        return [len(self.groups), *((id(member), member.revision) for member in self.members)]

    def arrive(self, member: "ForeignUpdater", hyper: Hyper) -> None:
        """Step, once every member has set its gradients."""
        self._ready.append(member)
        if len(self._ready) < len(self.members):
            return
        self._ready = []
        if self._optimizer is None or self._built_for != self._revisions():
            self._build()
        given = {group: copy_group(hyper.copies[group]) for group in self.groups}
        self._optimizer.param_groups = [
            given[group] | {"params": [stand_in for stand_in, _ in self._stand_ins[group]]}
            for group in self.groups
        ]
        if "param_names" in self.original.param_groups[0]:
            for group, values in zip(self.groups, self._optimizer.param_groups, strict=True):
                values["param_names"] = [name for _, name in self._stand_ins[group]]
        step_without_hooks(self._optimizer)
        for group, values in zip(self.groups, self._optimizer.param_groups, strict=True):
            self.written[group] = {
                key: value
                for key, value in copy_group(values).items()
                if key not in given[group]
                or values[key] is not given[group][key]
                or (key == "step" and isinstance(value, Tensor))
            }
        for member in self.members:
            member.finish(self._optimizer.state)


class ForeignUpdater(Updater):
    def __init__(
        self,
        plan: BucketPlan,
        specs: Sequence[ParamSpec],
        forms: Sequence[Form],
        weights: Tensor,
        site: Site,
        params: Sequence[Tensor],
    ) -> None:
        super().__init__(plan, specs, forms, weights, site)
        self.params = params
        self.twin: Twin
        self.states: dict[int, dict[str, Any]] = {
            slot: {} for slot in range(len(specs)) if not self.partial or self.extent(slot).stop
        }
        self._stand_ins: dict[int, Tensor] = {}
        self._homes: dict[int, Tensor] = {}
        self._seen = -1

    def _refresh(self) -> None:
        if self._seen != self.revision:
            held = self.weights[self.start : self.stop] if self.masters is None else self.masters
            for slot in self.states:
                self._homes[slot] = self.forms[slot].view(self.part(held, slot))
                stand_in = self._stand_ins.setdefault(slot, torch.nn.Parameter(self._homes[slot]))
                stand_in.data = self._homes[slot]
                vars(stand_in).update(vars(self.params[slot]))
            self._seen = self.revision

    def pairs(self) -> list[tuple[Tensor, Tensor, ParamSpec, dict[str, Any]]]:
        self._refresh()
        slots = sorted(self.states, key=lambda slot: self.plan.slots[slot].param)
        return [
            (self.params[slot], self._stand_ins[slot], self.specs[slot], self.states[slot]) for slot in slots
        ]

    def entry(self, slot: int) -> dict[str, Any]:
        return {**self.states.get(slot, {}), **super().entry(slot)}

    def load(self, entries: Sequence[Mapping[str, Any]], hyper: Hyper) -> None:
        super().load(entries, hyper)
        for slot in self.states:
            options = hyper.copies[self.specs[slot].group]
            step_on_device = bool(options.get("capturable") or options.get("fused"))
            # State from a run without masters has the weights' dtype, and from here on needs the masters'.
            widen = MASTER not in entries[slot] or entries[slot][MASTER].dtype != self.dtype
            self.states[slot] = {
                key: self._placed(value, widen) if key != "step" or step_on_device else copy.deepcopy(value)
                for key, value in entries[slot].items()
                if key not in (SHARD, MASTER)
            }

    def _placed(self, value: Any, widen: bool) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._placed(item, widen) for item in value)
        if type(value) is dict:
            return {key: self._placed(item, widen) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        dtype = self.dtype if widen and value.dtype == self.weights.dtype else value.dtype
        return value.detach().to(self.site.device, dtype, copy=True)

    def apply(self, grad: Tensor | None, used: np.ndarray, order: Order) -> None:
        # The optimizer's own step cannot be told to do nothing, so here the host has to know.
        if order.skip is not None and order.skip.item():
            return
        if grad is not None and used.any() and self.states:
            self.make_masters()
            self._refresh()
            self.reseed_masters()
            grad = grad.to(self.dtype)
            if order.coefficient is not None:
                grad = grad.mul_(order.coefficient) if self.plan.consumed else grad * order.coefficient
            for slot, stand_in in self._stand_ins.items():
                if used[slot]:
                    stand_in.grad = grad if grad.is_sparse else self.forms[slot].view(self.part(grad, slot))
        self.twin.arrive(self, order.hyper)

    def finish(self, state: Mapping[Tensor, dict[str, Any]]) -> None:
        moved = False
        for slot, stand_in in self._stand_ins.items():
            moved, stand_in.grad = moved or stand_in.grad is not None, None
            self.states[slot] = state[stand_in]
            if stand_in.data_ptr() != self._homes[slot].data_ptr():  # The step assigned to `.data`.
                stand_in.data = self._homes[slot].copy_(stand_in)
        if moved and self.masters is not None:
            self.weights[self.start : self.stop] = self.masters
