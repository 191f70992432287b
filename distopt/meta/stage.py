"""The one protocol that every meta-optimizer follows. It is private; `register_stage` offers a part.

A stage is one file: its block of the strategy, its refusals, its state and its behaviour. The runtime calls
these methods on all stages alike, and lends them itself through the small protocols below.
Strategies are read without torch, so a stage imports torch only for annotations or inside a method. One that
changes how a bucket itself works also has a class in `meta/buckets`, which it hands over by name.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from distopt.fields import Block
from distopt.meta.job import Job
from distopt.plan import ElementState, ParamSpec, Plan, Policy, Spread

if TYPE_CHECKING:
    from torch import Tensor

    from distopt.functional.rules import Rule
    from distopt.kernels.interface import Options, Trust

BlockT = TypeVar("BlockT")
Recipe = Callable[["Options"], "Trust"]
USERS_POSITION = 100
"""Where the stages of `register_stage` are in the chain."""


class Conflict(NamedTuple):
    """`mine` cannot run beside `other`, on any rank."""

    mine: str
    other: str
    why: str
    """Ends with the remedy."""


class Hardware(NamedTuple):
    """Where the ranks run. It is the same on all of them."""

    on_cpu: bool
    one_host: bool


class ParamGroup(NamedTuple):
    """A parameter group, and how to read it."""

    values: Mapping[str, Any]
    rule: Rule | None
    optimizer: str
    started: bool
    """The user's optimizer holds state for it."""
    state_format: str | None = None
    """The `state` argument of a class in `distopt.optim`."""


@dataclass(frozen=True)
class Workload:
    """The model and the optimizer, as far as a stage may object to them."""

    specs: Sequence[ParamSpec]
    groups: Sequence[ParamGroup]
    ddp: bool
    comm_hook: bool
    shapes: Callable[[], Mapping[str, Sequence[int]]] = dict
    """Gives those of all parameters and buffers, by name."""

    @property
    def unknown(self) -> list[str]:
        """The classes of the optimizers whose rule distopt does not know."""
        return list(dict.fromkeys(group.optimizer for group in self.groups if group.rule is None))

    @property
    def optimized(self) -> list[ParamSpec]:
        return [spec for spec in self.specs if spec.optimizer is not None]


class Gradient(Protocol):
    """The reduced gradient of an update that is not applied yet. Nothing here waits for a device.

    Tensors are 0-dim, and on the model's device. Whatever takes a norm is collective, and is only for a stage
    that `needs_whole_gradient`.
    """

    def measure(self) -> Tensor:
        """The global norm, with the edits that the loop and earlier stages have made."""

    def observed_norm(self) -> Tensor:
        """For a stage that `observes`: the global norm as backward left it, before any edit or clipping, and
        without a loss scale. It is the same on all ranks: if each updates by itself, their root mean square.
        """

    def report_each_norm(self) -> None:
        """For a stage that `observes`: let `last_step` have the norm of each parameter. It takes no norm."""

    def report(self, name: str, value: Tensor) -> None:
        """Send a number to the host, where `Outcome.reported` has it. No other stage may use the name."""

    def clamp(self, max_value: float) -> None:
        """Limit the magnitude of each element. This hides an inf from `skip_if_nonfinite`."""

    def clip(self, max_norm: float) -> None:
        """Scale the gradient down to this global norm, by torch's formula. If distopt has clipped before,
        the result is that of the tighter limit alone."""

    def skip_if(self, condition: Tensor) -> None:
        """Leave out the update if a bool is true. It must be the same on all ranks."""

    def skip_if_nonfinite(self) -> None:
        """Let all ranks leave out the update if any gradient holds an inf or a NaN."""


class BucketState(Protocol):
    """Flat tensors over the range of one bucket that this rank has state for."""

    def __getitem__(self, name: str) -> Tensor:
        """One of the stage's `element_state`."""

    def precise_weights(self) -> Tensor:
        """The master weights if there are any, and else the weights. Only read them."""


class Update(Protocol):
    """The update that a bucket has just had."""

    @property
    def step(self) -> int:
        """Its number, from 1. Skipped updates do not count."""

    @property
    def skip(self) -> Tensor | None:
        """Where a stage may skip, this is a flag. If that is 1, the update was skipped: change nothing."""


class Outcome(Protocol):
    """An update that has been decided. Reading any but `flushed` may wait for a device, once."""

    flushed: bool

    @property
    def applied(self) -> bool: ...

    @property
    def offender(self) -> str | None:
        """The first parameter whose gradient `skip_if_nonfinite` has found."""

    def reported(self, name: str) -> float | None:
        """What a stage has given to `Gradient.report`."""


class Replica(Protocol):
    """This rank's copy of the model, between updates."""

    model: Any

    @property
    def update_count(self) -> int: ...

    def synchronize(self) -> None:
        """Wait until the weights are those of the last update."""

    def average_weights(self) -> None:
        """Collective. Replace the weights with their mean over the ranks."""

    def showing(self, name: str, call: str) -> AbstractContextManager[None]:
        """Collective. A context in which the model holds this `element_state` in place of its weights.

        `call` is what the user has entered, for messages.
        """


class Stage(Generic[BlockT]):
    """A meta-optimizer. It exists on every rank if it is on for any; each method is optional."""

    key: ClassVar[str]
    schema: ClassVar[type[Block]]
    """The options under its key."""
    position: ClassVar[int]
    """Its place in the chain, lowest first. Stages below `USERS_POSITION` act on the gradient."""
    per_rank: ClassVar[tuple[str, ...]] = ()
    """The fields that may differ between ranks; "enabled" stands for the block as a whole."""
    conflicts: ClassVar[tuple[Conflict, ...]] = ()
    needs_whole_gradient: ClassVar[tuple[str, ...]] = ()
    """The dotted keys under which `before_update` takes a norm. No rank can then update during backward."""
    element_state: ClassVar[tuple[ElementState, ...]] = ()
    """What it keeps for each weight. The runtime allocates, shards, saves and reshards it."""
    observes = False
    """It wants each bucket's norms taken as the reduction leaves them, before the loop can edit them."""
    shards_gradients = False
    """It wants a rank to hold no more of the gradient than its own part."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.blocks: list[BlockT | None] = [getattr(settings, self.key) for settings in job.settings]
        self.block: BlockT = next(block for block in self.blocks if block is not None)

    # Before the first step.

    def check_chain(self, stages: Sequence[Stage]) -> None:
        """Refuse another stage."""
        for mine, other, why in self.conflicts:
            if self.job.having(mine):
                self.refuse_beside(other, mine, why)

    def refuse_beside(self, other: str, mine: str, why: str) -> None:
        if self.job.having(other):
            where = self.job.resolution.where(self.job.having(self.key)[0], self.key)
            raise self.job.refusal(other, f"this cannot run with {mine} ({where}): {why}")

    def shape(self, policy: Policy) -> Policy:
        """The policy with this stage's parts in it, or a refusal. Earlier stages have had their turn."""
        of_stages = policy.columns.of_stages + self.element_state
        return replace(policy, columns=replace(policy.columns, of_stages=of_stages))

    def fit(self, policy: Policy, hardware: Hardware) -> Policy:
        """The same for the choices that depend on the hardware. After this, the policy never changes."""
        return policy

    def spread(self, name: str, ndim: int) -> Spread | None:
        """How a parameter or a buffer is to differ between the ranks."""
        return None

    def check(self, workload: Workload) -> None:
        """Refuse a model or an optimizer."""

    def describe(self, index: int) -> str | None:
        """This stage in the chain of one rank."""
        block: Any = self.blocks[index]
        if block is None:
            return None
        return label(self.key, block.model_dump(exclude_defaults=True))

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        """For the printed plan."""
        return ()

    # Around backward.

    def loss_scale(self) -> float | None:
        return None

    def check_unweighted(self, by_hand: bool) -> None:
        """Refuse gradients that come from a plain `loss.backward()`, or were set `by_hand`."""

    def keeps_local(self, update_count: int) -> bool:
        """Whether the update after that many uses each rank's own gradient."""
        return False

    # To a bucket, under every timing. With `overlap`, these run on distopt's worker.

    recipe: Callable[[ParamSpec, int], Recipe | None] | None = None
    """What gives a parameter its trust ratio, by its owner. Those with equal recipes share kernel calls."""

    transform: Callable[[str, Tensor, Tensor], None] | None = None
    """Edits the reduced, clipped gradient of a whole tensor, given its name and weights."""

    after_bucket_update: Callable[[BucketState, Update], None] | None = None
    """Follows every update of every bucket, also of one that had no gradient. It may write only the
    stage's own `element_state`: the new weights may be with the other ranks already."""

    # Around an update.

    def before_update(self, gradient: Gradient) -> None:
        """Have a say in the verdict, once for each update. A rank that updates during backward asks for that
        as backward begins, and any other in `step()`."""

    def learn(self, outcome: Outcome) -> None:
        """Called once per update with a gradient, at the latest before the next backward, step or save."""

    after_update: Callable[[Replica, Outcome], None] | None = None
    """Ends each `step()` that closes a window. For it, the host waits until the outcome is known."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values, alike on all ranks, under keys that no other stage has. Give a sequence as a tuple,
        which torch's distributed checkpoints save as one value."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """`state` has all stages' keys, and lacks this one's if the saved run did not have it."""


def label(key: str, options: Mapping[str, Any]) -> str:
    return f"{key}({', '.join(f'{name}={value}' for name, value in options.items())})" if options else key
