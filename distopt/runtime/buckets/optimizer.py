"""What updates one bucket, whatever the rule."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from distopt.plan import ParamSpec
from distopt.runtime.buckets.reducer import Unsummed
from distopt.runtime.buckets.store import Entry, Store
from distopt.runtime.buckets.team import Team
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.hyperparams import Hyperparams, UpdateArgs
from distopt.transport import Steps


class Updated(NamedTuple):
    """A store whose update is complete."""

    store: Store
    reseeded: bool
    """All of its masters have just followed their weights."""


class BucketOptimizer(ABC):
    """Updates the range that its store holds. It runs on the worker, or in `step()` while that is idle."""

    per_rank = False
    """The optimizer shares out its own work, so each rank has other state, although all have the weights."""
    team: Team | None = None
    pauses = 0
    """How often an update pauses for other ranks, as for their norms. Until the first it waits for none."""

    def __init__(self, store: Store, specs: Sequence[ParamSpec], context: RankContext) -> None:
        self.store, self.plan, self.specs, self.context = store, store.plan, specs, context
        self.holders = context.holders(self.plan.spread)
        self.all_slots = bits.first(len(specs))
        self.may_spoil = self.plan.consumed and context.schedule.fixed_in_backward
        """If not, the loop can still read the gradient after the update."""

    @property
    def by_element(self) -> Collection[str]:
        """The keys of an entry whose tensors are this rank's part of a whole, but lie outside the store."""
        return ()

    def own_entry(self, slot: int, entry: Mapping[str, Any]) -> Entry:
        """What this rank needs of a whole entry."""
        return dict(entry)

    def join(self, team: Team) -> None:
        """Before the first update, if the tensors have to be brought together."""
        self.team, self.pauses = team, 2

    def count(self, used: Bits, args: UpdateArgs) -> Tensor | None:
        """Before an `apply` that has a gradient. The caller adds the update to the counts that it returns."""
        return None

    def expect_edited_counts(self) -> None:  # noqa: B027
        """The user has been shown the live state."""

    @abstractmethod
    def apply(self, grad: Tensor | Unsummed | None, used: Bits, args: UpdateArgs) -> Steps[list[Updated]]:
        """Update the used slots from the held range's gradient. All ranks run these steps alike.

        An optimizer that has to see several buckets at once completes them all with the last.
        """

    def takes_factors(self, grad: Tensor) -> bool:
        """Whether `apply` can give each slot a factor of its own, inside its pass."""
        return False

    def forget_gradients(self) -> None:  # noqa: B027
        """Hold on to none of the memory that gradients were in."""

    def state_tensors(self) -> list[Tensor]:
        """Those in which the state lies. Step counts are too small to matter."""
        columns = (*self.store.of_optimizer.values(), *self.store.of_stages.values())
        return [one for column in columns for one in (column.stored, column.scales) if one is not None]

    def views_of_state(self) -> list[Tensor]:
        """Tensors that it keeps from update to update, and that may lie in the memory of those."""
        return []

    def takes_addends(self, hyper: Hyperparams, count: int) -> bool:
        """Whether `apply` can take an `Unsummed` gradient from this many ranks."""
        return False

    def allocate(self, states: Sequence[Mapping[str, float]]) -> None:
        """Create the state that the groups need now, such as a buffer once momentum is turned on."""
        self.store.allocate_for_stages()

    def keeps(self, slot: int) -> bool:
        """Whether this rank has any of the optimizer's state for a slot."""
        return self.store.has(slot)

    def gives(self, slot: int) -> bool | None:
        """Whether this rank is the one to save and to send what is never cut. None: the slot's owner is."""
        return None

    def has(self, name: str, slot: int) -> bool:
        """Whether that tensor of the store is in use for a slot."""
        return name in self.store.of_stages

    @abstractmethod
    def entry(self, slot: int) -> Entry:
        """One parameter's state. Its tensors are the live ones."""

    @abstractmethod
    def edit(self, slot: int, changed: Entry, removed: Collection[str], hyper: Hyperparams) -> None:
        """Change some of one parameter's entry. A flat tensor is given as this rank's range."""

    @abstractmethod
    def load(self, entries: Sequence[Mapping[str, Any]], hyper: Hyperparams) -> None:
        """Replace the state with one entry per slot, each either whole or this rank's shard."""
