"""A copy of an optimizer that distopt does not know, which runs that optimizer's own code on some buckets."""

import contextlib
import copy
import inspect
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from distopt._compat.autograd import version
from distopt._compat.distributed import step_without_hooks
from distopt.plan import ParamSpec
from distopt.runtime.buckets import lookups, stacks
from distopt.runtime.buckets.optimizer import BucketOptimizer, Updated
from distopt.runtime.buckets.optimizer_attributes import Attributes, attributes, translate
from distopt.runtime.buckets.store import Entry
from distopt.runtime.core.hyperparams import UpdateArgs, copy_group
from distopt.runtime.core.worker import on_default_stream


class Member(BucketOptimizer):
    """A bucket that a clone steps."""

    @abstractmethod
    def pairs(self) -> list[tuple[Tensor, Tensor, ParamSpec, Entry]]:
        """Each parameter that this rank owns, with its stand-in, its spec and its state."""

    @abstractmethod
    def take_state(self, state: Mapping[Tensor, Entry]) -> None: ...

    @abstractmethod
    def finish(self) -> Updated:
        """After the optimizer's step."""

    def watched(self) -> AbstractContextManager[Any]:
        """Around the optimizer's own code."""
        return contextlib.nullcontext()


class Habits(NamedTuple):
    """What an optimizer's `step` does beyond updating each tensor from its own gradient and state."""

    coupled: bool = False
    """What it does to a tensor depends on the other tensors that it sees."""
    in_groups: bool = False
    """What it writes into its groups depends on the tensors that it sees."""
    communicates: bool = False
    draws: frozenset[str] = frozenset()
    """The names of the global generators that it draws from."""
    draws_unseen: bool = False
    """Not all of its draws are operators of torch's."""
    unchecked: str | None = None
    """Why the rest may be incomplete."""
    no_empty_groups: bool = False
    """It fails on a group without parameters, as one does that stacks each group's tensors."""
    looks_up: bool = False
    """It looks its parameters up on the model's modules."""
    stacked: frozenset[str] = frozenset()
    """The keys under which it keeps the state of a whole group with that group's first parameter."""
    by_element: frozenset[str] | None = None
    """If it can run on a rank's part of the tensors that are cut: the keys of its state of their shape."""


def step_takes(cls: type[Optimizer], keyword: str) -> bool:
    parameters = inspect.signature(cls.step).parameters
    return keyword in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _other_state(optimizer: Optimizer) -> dict[str, Any]:
    other = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    return {"state": copy.deepcopy(other)} if other else {}


class OptimizerClone:
    """A shallow copy of the user's optimizer that sees some buckets' parameters, through stand-ins.

    Stand-ins share the weights' memory, and leave the real `.grad` to autograd. Every clone takes every step,
    on every rank, so that counters in the optimizer or in its groups agree everywhere. A clone that is
    `in_parts` has one bucket, and any other has all of its optimizer's.
    """

    def __init__(
        self,
        original: Optimizer,
        habits: Habits,
        in_parts: bool,
        model: nn.Module,
        like: "OptimizerClone | None" = None,
    ) -> None:
        self.original, self.habits, self.in_parts = original, habits, in_parts
        self._model = model
        self.members: list[Member] = []
        self.groups: list[int] = []
        """Which of the wrapper's groups are the original's."""
        self.written: dict[int, dict[str, Any]] = {}
        """What its own code last changed in each group."""
        self.runs = 0
        self._arrived = 0
        self._optimizer: Any = None
        self.attributes: Attributes = like.attributes if like else Attributes(original)
        self._carried: dict[str, Any] = {}
        """The attributes that are no counters, from the copy before a load."""
        self.stand_in_of: dict[int, Tensor] = {}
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
        """Go on from these counters, and from the start for any other."""
        if self._optimizer is not None:
            counted = self.counters()
            self._carried = {
                name: one for name, one in attributes(self._optimizer).items() if name not in counted
            }
        self._optimizer, self._counters = None, dict(counters)

    def take_edits(self, edits: Mapping[str, Any]) -> None:
        for name, value in edits.items():
            self._counters.pop(name, None)
            self._carried.pop(name, None)
            if self._optimizer is not None:
                vars(self._optimizer)[name] = translate(value, self.stand_in_of)

    def show_attributes(self) -> None:
        if self._optimizer is None:
            self.attributes.show(self.attributes.given | self._carried | self._counters)
        else:
            self.attributes.show(attributes(self._optimizer))

    def write_back(self, groups: Sequence[dict[str, Any]]) -> None:
        """Show in the user's groups what was last changed in their copies."""
        while self.written:
            group, values = self.written.popitem()
            groups[group].update(values)

    def _build(self) -> None:
        order = {
            id(p): index for group in self.original.param_groups for index, p in enumerate(group["params"])
        }
        pairs = [pair for member in self.members for pair in member.pairs()]
        pairs.sort(key=lambda pair: order.get(id(pair[0]), 0))
        self.stand_in_of = {id(param): stand_in for param, stand_in, _, _ in pairs}
        self.load(self.counters())
        self._optimizer = object.__new__(type(self.original))
        for name, value in (self.attributes.given | self._carried | self._counters).items():
            vars(self._optimizer)[name] = translate(value, self.stand_in_of)
        self._optimizer.state = defaultdict(dict, {stand_in: state for _, stand_in, _, state in pairs})
        self._optimizer.state.update(copy.deepcopy(self._counters.get("state", {})))
        self._stand_ins = {
            group: [(stand_in, spec.name) for _, stand_in, spec, _ in pairs if spec.group == group]
            for group in self.groups
        }
        self._built_for = self._revisions()

    def _revisions(self) -> list[Any]:
        return [len(self.groups), *((id(member), member.store.revision) for member in self.members)]

    def arrive(self, args: UpdateArgs) -> list[Updated]:
        """Step, once every member has set its gradients and called this."""
        self._arrived += 1
        if self._arrived < len(self.members):
            return []
        self._arrived, cls = 0, type(self.original)
        options = {key: value for key, value in args.step_options.items() if step_takes(cls, key)}
        with self._noise(args.step):
            self.run(lambda optimizer: step_without_hooks(optimizer, **options), args.hyper.copies)
        return [member.finish() for member in self.members]

    @contextlib.contextmanager
    def _noise(self, step: int) -> Iterator[None]:
        context, plan, habits = self.members[0].context, self.members[0].plan, self.habits
        draws = habits.draws | {"torch"} if habits.unchecked and not habits.communicates else habits.draws
        if not draws or (context.size == 1 and not self.in_parts):
            yield
        elif habits.draws and not self.in_parts and not context.ownership.drifts:
            with context.noise.of_first_rank(draws):
                yield
        else:
            with context.noise.keyed(draws) as seed:
                holders = self.members[0].holders
                owner = (
                    holders.members[holders.position * plan.sharded] if plan.sharded or plan.spread else None
                )
                owner = context.rank if plan.local else owner
                seed(step, self.members[0].specs[0].name, owner)
                yield

    def run(self, action: Callable[[Any], Any], groups: Sequence[Mapping[str, Any]]) -> Any:
        """Call `action` with the copy, which has the options of these groups."""
        if self._optimizer is None or self._built_for != self._revisions():
            self._build()
        shown = [group for group in self.groups if self._stand_ins[group] or not self.habits.no_empty_groups]
        given = {group: copy_group(groups[group]) for group in shown}
        self._optimizer.param_groups = [
            given[group] | {"params": [stand_in for stand_in, _ in self._stand_ins[group]]} for group in shown
        ]
        if "param_names" in self.original.param_groups[0]:
            for group, values in zip(shown, self._optimizer.param_groups, strict=True):
                values["param_names"] = [name for _, name in self._stand_ins[group]]
        self.runs += 1
        lookups.translate_overrides(self.original, self._optimizer, self.stand_in_of)
        with self.stream(), self._in_modules(), self._in_stacks(), self.members[0].watched():
            result = action(self._optimizer)
        for group, values in zip(shown, self._optimizer.param_groups, strict=True):
            self.written[group] = {
                key: value
                for key, value in copy_group(values).items()
                if key not in given[group]
                or values[key] is not given[group][key]
                or (isinstance(value, Tensor) and (version(values[key]) or key not in self.original.defaults))
            }
        for member in self.members:
            member.take_state(self._optimizer.state)
        return result

    @contextlib.contextmanager
    def _in_stacks(self) -> Iterator[None]:
        keys, state = self.habits.stacked, self._optimizer.state
        groups = [group["params"] for group in self._optimizer.param_groups if keys]
        for params in groups:
            stacks.put_together(params, [state[param] for param in params], keys)
        try:
            yield
        finally:
            for params in groups:
                stacks.take_apart(params, [state[param] for param in params], keys)

    def _in_modules(self) -> AbstractContextManager[None]:
        """On a single rank that takes whole steps, there is no probe to tell whether it looks there."""
        unprobed = self.members[0].context.size == 1 and not (self.in_parts or is_torchs(self.original))
        wanted = self.habits.looks_up or unprobed
        return lookups.in_modules(self._model, self.stand_in_of) if wanted else contextlib.nullcontext()

    def stream(self) -> AbstractContextManager[None]:
        """Some optimizers, such as bitsandbytes', always launch on the default stream."""
        device = self.members[0].context.device
        return contextlib.nullcontext() if is_torchs(self.original) else on_default_stream(device)
