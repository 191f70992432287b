"""Where a bucket's state lives: the optimizer's and the stages', as flat tensors beside the weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distopt.kernels.coded import Column, PackedColumn, StateColumn
from distopt.kernels.compact import pack, unpack
from distopt.plan import MASTER, BucketPlan, ParamSpec
from distopt.runtime.core.holders import Holders
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.shard import SHARD, Extent

Entry = dict[str, Any]
"""The state of one parameter."""


def own_range(adapter: ParamAdapter, extent: Extent, whole: Tensor) -> Tensor:
    """The reals of a tensor with the parameter's shape that lie in this extent. It may be a view."""
    return adapter.flat(adapter.own_part(whole))[extent.start : extent.stop]


class Weights:
    """The weights that an update moves. These are the model's own, but a stage's bucket may have others."""

    def __init__(self, of_model: Tensor) -> None:
        self.of_model = self.moved = self.newest = of_model
        """Outside an update, `newest` is the one of the other two that has the weights in full."""

    def allocate(self) -> dict[str, Tensor]:
        """Before the first update. Returns the element state that is kept here, as copies of the model's."""
        return {}

    def follow_model(self) -> None:
        """Let `moved` have what the user has done to the model."""

    def show(self) -> None:
        """Outside an update: let the model have what has been done to `moved`."""


class Store:
    """Holds the state of the range `start:stop` of a bucket, each `Column` whole and in its own form."""

    def __init__(
        self,
        plan: BucketPlan,
        adapters: Sequence[ParamAdapter],
        specs: Sequence[ParamSpec],
        flat: Tensor,
        holders: Holders,
        weights: type[Weights],
    ) -> None:
        self.plan, self.adapters, self.specs = plan, adapters, specs
        self.start, self.stop = plan.held(holders.rank, holders.ownership)
        self.partial = plan.sharded and holders.rank not in holders.ownership.mirrors
        """Other ranks hold the rest."""
        self.model_weights = flat[self.start : self.stop]
        self.keeper = weights(self.model_weights)
        self.weights, self.device = self.keeper.moved, self.keeper.moved.device
        self.dtype: torch.dtype = getattr(torch, plan.state_dtype)
        """Of the gradient that an update takes."""
        self.of_optimizer: dict[str, Column] = {}
        self.of_stages: dict[str, Column] = {}
        self.stage_dtypes = {name: getattr(torch, dtype) for name, dtype, _ in plan.stage_state}
        self._starts = {name: start for name, _, start in plan.stage_state}
        self._copies = {MASTER}
        """These start as copies of the weights, and every update checks them against those."""
        self._unstarted: set[str] = set()
        """Stages' tensors that may have NaN where they are to start from the weights. Until the first
        update the user may still load other weights, and a NaN says so in a saved state too."""
        self.revision = 0
        """Grows whenever the state is in other tensors than before."""
        if not plan.frozen:
            self.allocate_for_stages()

    def __getitem__(self, name: str) -> Tensor:
        return self.of_stages[name].stored

    def dtype_of(self, name: str) -> torch.dtype:
        """The dtype in which one of the stages' or the optimizer's tensors is loaded."""
        return self.stage_dtypes.get(name, torch.float32 if self.plan.state_format else self.dtype)

    @property
    def masters(self) -> Tensor | None:
        """As a kernel takes them: fp32, or the low bits of packed ones."""
        return self[MASTER] if MASTER in self.of_stages else None

    def precise_weights(self) -> Tensor:
        """If the masters are packed, this is a copy."""
        if (masters := self.masters) is None:
            return self.weights
        return unpack(self.weights, masters) if self.plan.packed else masters

    def follow_model(self) -> None:
        """Outside an update: let `weights` and the masters have what the model has now."""
        self.keeper.follow_model()
        self.reseed_masters()

    def replace_weights(self, precise: Tensor) -> None:
        """Outside an update. `precise` is on the model's device."""
        high, low = pack(precise) if self.plan.packed else (precise, precise)
        for target, values in ((self.model_weights, high), (self.masters, low)):
            if target is not None and target is not values:
                target.copy_(values)

    def allocate_for_stages(self) -> None:
        """A bucket that was frozen at `wrap` needs this before its first update."""
        if len(self.of_stages) == len(self.stage_dtypes):
            return
        kept = self.keeper.allocate()
        self.weights, self._copies = self.keeper.moved, {MASTER, *kept}
        for name, dtype in self.stage_dtypes.items():
            if name == MASTER and self.plan.packed:
                self.of_stages[name] = PackedColumn(self._zeros(torch.int16), self.keeper.newest)
            else:
                self.of_stages[name] = Column(kept[name] if name in kept else self._zeros(dtype))
                self._restart(name, self[name], self.model_weights)
            self._await_start(name)
        self.revision += 1

    def _zeros(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros(len(self.weights), dtype=dtype, device=self.device)

    def _restart(self, name: str, held: Tensor, weights: Tensor) -> None:
        if name in self._copies:
            held.copy_(weights)
        else:
            held.fill_(torch.nan if (start := self._starts[name]) is None else start)

    def _await_start(self, name: str) -> None:
        if name not in self._copies and self._starts[name] is None:
            self._unstarted.add(name)

    def current(self, name: str) -> Tensor:
        """A stage's tensor, with the weights wherever it has not started yet."""
        held = self[name] if name in self.of_stages else self.model_weights
        if name not in self._unstarted:
            return held
        return torch.where(held.isnan(), self.model_weights.to(held.device), held)

    def start_from_weights(self) -> None:
        """Every update calls this before it moves the weights."""
        for name in self._unstarted:
            self[name].copy_(self.current(name))
        self._unstarted.clear()

    def allocate(self, name: str, slots: Iterable[int], start: float) -> None:
        """Begin one of the optimizer's tensors for these slots."""
        if name not in self.of_optimizer:
            self.of_optimizer[name] = self._new_state(name)
        for slot in slots:
            self.column(name, slot).fill(start)
        self.revision += 1

    def _new_state(self, name: str) -> Column:
        if self.plan.state_format is None:
            return Column(self._zeros(self.dtype))
        column = StateColumn.zeros(self.plan.state_format, name, len(self.weights), self.device)
        # There is no complex bf16, so a complex parameter can only show such state as fp32.
        shown_wide = column.stored.dtype == torch.bfloat16 and any(one.complex for one in self.adapters)
        return column if shown_wide or column.scales is not None else Column(column.stored)

    def reseed_masters(self) -> None:
        """Follow the weights wherever something else has changed them. Kernels do this inline."""
        if (masters := self.masters) is not None and not self.plan.packed:
            torch.where(masters.to(self.weights.dtype) == self.weights, masters, self.weights, out=masters)

    def extent(self, slot: int) -> Extent:
        _, first, last = self.plan.slots[slot]
        low, high = max(first, self.start), min(last, self.stop)
        start, stop = (low - first, high - first) if low < high else (0, 0)
        return Extent(start, stop, tuple(self.adapters[slot].shape), self.adapters[slot].strides)

    def has(self, slot: int) -> bool:
        return not self.partial or bool(self.extent(slot).stop)

    def holds(self, slot: int) -> bool:
        """Of a tensor that has one owner. Unlike `has`, it is true of a part without elements too."""
        return not self.partial or self.start <= self.plan.slots[slot].start < self.stop

    def _range(self, slot: int) -> slice:
        extent = self.extent(slot)
        offset = self.plan.slots[slot].start - self.start if extent.stop else 0
        return slice(offset + extent.start, offset + extent.stop)

    def part(self, held: Tensor, slot: int) -> Tensor:
        """What a tensor over the held range has of one slot."""
        return held[self._range(slot)]

    def column(self, name: str, slot: int) -> Column:
        return (self.of_stages if name in self.of_stages else self.of_optimizer)[name][self._range(slot)]

    def field(self, name: str, slot: int) -> Tensor:
        """What this rank has of one tensor in a slot's state."""
        return self.column(name, slot).tensor()

    def geometry(self, name: str, slot: int) -> tuple[ParamAdapter, Extent]:
        """What that tensor is like as a whole, and which of its elements `field` has."""
        return self.adapters[slot], self.extent(slot)

    def entry(self, slot: int, names: Iterable[str] = ()) -> Entry:
        """One slot's live tensors: the optimizer's of these `names`, and the stages'."""
        entry: Entry = {name: self.field(name, slot) for name in (*names, *self.of_stages)}
        if self.partial:
            return entry | {SHARD: self.extent(slot)}
        return {name: self.geometry(name, slot)[0].view(flat) for name, flat in entry.items()}

    def write(self, name: str, slot: int, entry: Mapping[str, Any]) -> None:
        """Copy from an entry that is this rank's own shard, or cut its part from a whole one."""
        value = entry[name]
        if SHARD not in entry:
            value = own_range(*self.geometry(name, slot), value)
        self.field(name, slot).copy_(value)

    def load_for_stages(self, entries: Sequence[Mapping[str, Any]]) -> None:
        """Take one entry per slot. What an entry lacks starts anew."""
        if any(entry.keys() & self.stage_dtypes.keys() for entry in entries):
            self.allocate_for_stages()
        # Packed masters come last, since what they keep depends on the exact weights.
        for name in sorted(self.of_stages, key=lambda name: name == MASTER):
            self._await_start(name)
            for slot, entry in enumerate(entries):
                if name in entry:
                    self.write(name, slot, entry)
                else:
                    self._restart(name, self.field(name, slot), self.part(self.model_weights, slot))
        self.revision += 1
