"""Updates by an optimizer that distopt does not know: its own `step`, on a rank's whole tensors."""

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distopt._compat.dtensor import is_dtensor
from distopt._compat.tensors import tree_leaves, tree_map
from distopt.meta import STAGE_STATE
from distopt.plan import MASTER, ParamSpec
from distopt.runtime.buckets.optimizer import Updated
from distopt.runtime.buckets.optimizer_clone import Member, OptimizerClone
from distopt.runtime.buckets.reducer import Unsummed
from distopt.runtime.buckets.store import Entry, Store
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.hyperparams import Hyperparams, UpdateArgs
from distopt.runtime.core.tensors import with_own_storage
from distopt.runtime.shard import SHARD
from distopt.transport import Steps


class GenericBucketOptimizer(Member):
    """Keeps the state of the whole tensors that this rank owns, and lets a clone step them."""

    def __init__(
        self, store: Store, specs: Sequence[ParamSpec], context: RankContext, clone: OptimizerClone
    ) -> None:
        super().__init__(store, specs, context)
        self.clone = clone
        self.per_rank = clone.habits.communicates and context.size > 1
        clone.members.append(self)
        self.states: dict[int, Entry] = {slot: {} for slot in range(len(specs)) if store.has(slot)}
        self.stand_ins: dict[int, Tensor] = {}
        self._homes: dict[int, Tensor] = {}
        self._seen = -1

    def _refresh(self) -> None:
        store = self.store
        if self._seen != store.revision:
            for slot in self.states:
                self._homes[slot] = store.adapters[slot].view(store.part(store.precise_weights(), slot))
                stand_in = self.stand_ins.setdefault(slot, torch.nn.Parameter(self._homes[slot]))
                stand_in.data = self._homes[slot]
                vars(stand_in).update(vars(store.adapters[slot].param))
            self._seen = store.revision

    def pairs(self) -> list[tuple[Tensor, Tensor, ParamSpec, Entry]]:
        self._refresh()
        return [
            (self.store.adapters[slot].param, self.stand_ins[slot], self.specs[slot], self.states[slot])
            for slot in sorted(self.states, key=lambda slot: self.plan.slots[slot].param)
        ]

    def state_tensors(self) -> list[Tensor]:
        own = (one for one in tree_leaves(self.states) if isinstance(one, Tensor))
        weights = self.store.model_weights.untyped_storage().data_ptr()
        return super().state_tensors() + [
            one
            for one in own
            if type(one) is not Tensor or one.is_sparse or one.untyped_storage().data_ptr() != weights
        ]

    def views_of_state(self) -> list[Tensor]:
        return [*self.stand_ins.values(), *self._homes.values()]

    def entry(self, slot: int) -> Entry:
        state = self.states.get(slot, {})
        slices = {
            key: with_own_storage(one.contiguous())
            for key in self.clone.habits.stacked
            if isinstance(one := state.get(key), Tensor)
        }
        return state | slices | self.store.entry(slot)

    def load(self, entries: Sequence[Mapping[str, Any]], hyper: Hyperparams) -> None:
        self.store.load_for_stages(entries)
        if self.specs[0].spread or any(spec.dtensor for spec in self.specs):  # As torch's own state is.
            entries = tree_map(lambda value: value.full_tensor() if is_dtensor(value) else value, entries)
        for slot in self.states:
            options = hyper.copies[self.specs[slot].group]
            step_on_device = bool(options.get("capturable") or options.get("fused"))
            # State from a run without masters has the weights' dtype, and from here on needs the masters'.
            widen = MASTER not in entries[slot] or entries[slot][MASTER].dtype != self.store.dtype
            self.states[slot] = {
                key: tree_map(partial(self._placed, widen=widen), value)
                if key != "step" or step_on_device
                else copy.deepcopy(value)
                for key, value in entries[slot].items()
                if key != SHARD and key not in STAGE_STATE
            }

    def edit(self, slot: int, changed: Entry, removed: Collection[str], hyper: Hyperparams) -> None:
        for name in changed.keys() & self.store.of_stages.keys():
            self.store.field(name, slot).copy_(changed[name])
        if (state := self.states.get(slot)) is not None:
            for key in removed:
                state.pop(key, None)
            state.update({key: value for key, value in changed.items() if key not in STAGE_STATE})

    def _placed(self, value: Any, widen: bool) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        dtype = self.store.dtype if widen and value.dtype == self.store.weights.dtype else value.dtype
        return value.detach().to(self.context.device, dtype, copy=True)

    def apply(self, grad: Tensor | Unsummed | None, used: Bits, args: UpdateArgs) -> Steps[list[Updated]]:
        yield from ()
        # The optimizer's own step cannot be told to do nothing, so here the host has to know.
        if args.skip is not None and args.skip.item():
            return []
        store = self.store
        if isinstance(grad, Tensor) and used and self.states:
            self.prepare()
            grad = grad.to(store.dtype, copy=args.coefficient is not None and not self.may_spoil)
            args.scale(grad.values() if grad.is_sparse else grad)
            for slot, stand_in in self.stand_ins.items():
                if used >> slot & 1:
                    stand_in.grad = (
                        grad if grad.is_sparse else store.adapters[slot].view(store.part(grad, slot))
                    )
        return self.clone.arrive(args)

    def prepare(self) -> None:
        """Before the optimizer's code moves the stand-ins."""
        self.store.allocate_for_stages()
        self._refresh()
        self.store.start_from_weights()
        self.store.reseed_masters()

    def take_state(self, state: Mapping[Tensor, Entry]) -> None:
        for slot, stand_in in self.stand_ins.items():
            self.states[slot] = state[stand_in]

    def take_weights(self, moved: bool) -> None:
        """After the optimizer's code has run. Only if it has `moved` the stand-ins was there a `prepare`."""
        for slot, stand_in in self.stand_ins.items():
            stand_in.grad = None
            if stand_in.data_ptr() != self._homes[slot].data_ptr():  # It assigned to `.data`.
                with self.clone.stream():  # That stream may reuse the memory as soon as it is dropped.
                    stand_in.data = self._homes[slot].copy_(stand_in)
        if moved and self.store.masters is not None:
            self.store.weights.copy_(self.store.masters)

    def finish(self) -> Updated:
        moved = any(stand_in.grad is not None for stand_in in self.stand_ins.values())
        self.take_weights(moved)
        return Updated(self.store, moved)
