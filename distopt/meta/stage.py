"""The one protocol that every meta-optimizer follows. It is private; `register_stage` offers a part."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from distopt.errors import StrategyError
from distopt.functional.rules import Rule
from distopt.kernels.interface import Options, Trust
from distopt.plan import ParamSpec, Plan, Policy
from distopt.strategy import Resolution, format_ranks
from distopt.strategy.schema import Settings
from distopt.strategy.selectors import ParameterSelector

Block = TypeVar("Block")
Recipe = Callable[[Options], Trust]


class Job:
    """The settings of all ranks. Every rank holds the same job, so each reaches the same verdicts."""

    def __init__(self, resolution: Resolution) -> None:
        self.resolution = resolution
        self.settings = resolution.settings
        self.warnings = list(resolution.warnings)
        self._having: dict[str, list[int]] = {}

    def ranks(self, indices: Iterable[int]) -> str:
        return format_ranks([self.resolution.places[index].rank for index in indices])

    def having(self, key: str) -> list[int]:
        """The ranks on which the dotted `key` is set."""
        if key not in self._having:
            self._having[key] = [index for index, own in enumerate(self.settings) if lookup(own, key)]
        return self._having[key]

    def refusal(self, key: str, message: str, indices: Sequence[int] | None = None) -> StrategyError:
        indices = indices or self.having(key) or range(len(self.settings))
        return StrategyError(
            f"{self.resolution.where(indices[0], key)}: {key} on {self.ranks(indices)}: {message}"
        )

    def require_equal(self, key: str, values: Mapping[int, Any], why: str) -> None:
        """Refuse a key whose value differs between these ranks."""
        first = next(iter(values.values()))
        same = [index for index, value in values.items() if value == first]
        odd = [index for index, value in values.items() if value != first]
        if odd:
            # Point at the few ranks that an override singles out, unless the key is unset on them.
            unset = lookup(Settings.model_validate({}), key)
            named, others = sorted((odd, same), key=lambda side: (values[side[0]] == unset, len(side)))
            where = self.resolution.where(others[0], key)
            raise self.refusal(key, f"it differs from {self.ranks(others)} ({where}). {why}", named)

    def require_matches(
        self, key: str, selectors: Iterable[ParameterSelector], shapes: Mapping[str, Sequence[int]]
    ) -> None:
        for selector in selectors:
            if not any(selector.matches(name, len(shape)) for name, shape in shapes.items()):
                examples = ", ".join(list(shapes)[:3])
                raise self.refusal(
                    key,
                    f"{selector} matches none of the optimizer's parameters, whose names begin {examples}. "
                    "Correct it or remove it.",
                )


def lookup(settings: Settings, key: str) -> Any:
    """The value of a dotted key; None inside a block that is off."""
    value: Any = settings
    for name in key.split("."):
        value = getattr(value, name, None)
    return value


class Conflict(NamedTuple):
    """`mine` cannot run beside `other`, on any rank."""

    mine: str
    other: str
    why: str
    """Ends with the remedy."""


class Group(NamedTuple):
    """A parameter group, and how to read it."""

    values: Mapping[str, Any]
    rule: Rule | None
    optimizer: str
    started: bool
    """The user's optimizer holds state for it."""


@dataclass(frozen=True)
class Workload:
    """The model and the optimizer, as far as a stage may object to them."""

    specs: Sequence[ParamSpec]
    groups: Sequence[Group]
    ddp: bool
    comm_hook: bool

    @property
    def optimized(self) -> list[ParamSpec]:
        return [spec for spec in self.specs if spec.optimizer is not None]


class Update(Protocol):
    """An update whose gradient is reduced, and not yet applied. Nothing here waits for a device."""

    def clip(self, max_norm: float) -> None:
        """Scale the gradient down to this global norm."""

    def skip_if_nonfinite(self) -> None:
        """Let all ranks leave out the update if any gradient holds an inf or a NaN."""


class Outcome(Protocol):
    """An update that has been decided. Reading `applied` or `offender` may wait for a device."""

    flushed: bool

    @property
    def applied(self) -> bool: ...

    @property
    def offender(self) -> str | None:
        """The first parameter whose gradient made the ranks skip."""


class Replica(Protocol):
    """This rank's copy of the model, after an update."""

    model: Any

    @property
    def update_count(self) -> int: ...

    def synchronize(self) -> None: ...

    def average_weights(self) -> None: ...


class Stage(Generic[Block]):
    """A meta-optimizer. It exists on every rank if it is on for any; each method is optional."""

    key: ClassVar[str]
    per_rank: ClassVar[tuple[str, ...]] = ()
    """The fields that may differ between ranks; "enabled" stands for the block as a whole."""
    conflicts: ClassVar[tuple[Conflict, ...]] = ()
    follows_update = False
    """Has an `after_update`, for which the outcome must be known at once."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.blocks: list[Block | None] = [getattr(settings, self.key) for settings in job.settings]
        self.block: Block = next(block for block in self.blocks if block is not None)

    # Before the first step.

    def active(self, key: str) -> bool:
        """Whether the `mine` of one of this stage's conflicts is in force."""
        return bool(self.job.having(key))

    def shape(self, policy: Policy) -> None:
        """Amend the policy, or refuse. Earlier stages of the chain have had their turn."""

    def check(self, workload: Workload) -> None:
        """Refuse a model or an optimizer."""

    def describe(self, index: int) -> str | None:
        """This stage in the chain of one rank."""
        block: Any = self.blocks[index]
        if block is None:
            return None
        return label(self.key, block.model_dump(exclude_defaults=True))

    def notes(self, plan: Plan, workload: Workload) -> Iterable[str]:
        return ()

    # To a bucket.

    def recipe(self, spec: ParamSpec, owner: int) -> Recipe | None:
        """What gives a parameter its trust ratio. Parameters with equal recipes share kernel calls."""
        return None

    transform: Callable[[str, Tensor, Tensor], None] | None = None
    """Edits the reduced, clipped gradient of a whole tensor, given its name and weights."""

    # Around an update.

    def loss_scale(self) -> float:
        return 1.0

    def keeps_local(self, update_count: int) -> bool:
        """Whether the update after that many uses each rank's own gradient."""
        return False

    def before_update(self, update: Update) -> None: ...

    def learn(self, outcome: Outcome) -> None:
        """Called once per update with a gradient, at the latest before the next backward or step."""

    def after_update(self, replica: Replica, outcome: Outcome) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def label(key: str, options: Mapping[str, Any]) -> str:
    return f"{key}({', '.join(f'{name}={value}' for name, value in options.items())})" if options else key
