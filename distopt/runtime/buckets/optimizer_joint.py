"""An unknown optimizer on tensors that FSDP or tensor parallelism has cut.

One rank of the team keeps a tensor's state. For each update it gets the whole weight and gradient, and sends
the parts of the new weight back.
"""

from typing import cast

import torch
from torch import Tensor

from distopt.runtime.buckets.optimizer import Updated
from distopt.runtime.buckets.optimizer_generic import GenericBucketOptimizer
from distopt.runtime.buckets.reducer import Unsummed
from distopt.runtime.buckets.team import Team, Traveller
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.transport import Steps


class JointOptimizer(GenericBucketOptimizer):
    def join(self, team: Team) -> None:
        super().join(team)
        self._held = [slot for slot in range(len(self.specs)) if self.store.holds(slot)]
        self.states = {slot: {} for slot in self._held if self.plan.computers[slot] == team.rank}
        for slot in self.states:
            self.stand_ins[slot] = torch.nn.Parameter(self._blank(slot))
            vars(self.stand_ins[slot]).update(vars(self.store.adapters[slot].param))

    def _blank(self, slot: int) -> Tensor:
        """Between two updates, a stand-in has its shape, and no memory."""
        param = self.store.adapters[slot].param
        dtype = self.store.dtype.to_complex() if param.is_complex() else self.store.dtype
        return torch.zeros((), dtype=dtype, device=self.context.device).expand(param.shape)

    def _refresh(self) -> None:
        pass

    def keeps(self, slot: int) -> bool:
        return slot in self.states

    def gives(self, slot: int) -> bool:
        context, spread = self.context, self.plan.spread
        if self.plan.sharded:
            low, high = self.plan.owned(self.holders.rank)
            return self.keeps(slot) and low <= self.plan.slots[slot].start < high
        alone = cast(Team, self.team).size == context.size or context.ownership.drifts
        return self.keeps(slot) and (alone or not (spread and spread.places[context.rank]))

    def _parts(self, flat: Tensor, slots: list[int]) -> tuple[list[Traveller], list[Tensor]]:
        adapters, computers = self.store.adapters, self.plan.computers
        parts = [adapters[slot].view(self.store.part(flat, slot)) for slot in slots]
        pairs = zip(slots, parts, strict=True)
        return [
            Traveller(self.specs[s].name, computers[s], adapters[s].param.shape, x.dtype) for s, x in pairs
        ], parts

    def apply(self, grad: Tensor | Unsummed | None, used: Bits, args: UpdateArgs) -> Steps[list[Updated]]:
        if args.skip is not None and args.skip.item():
            return []
        if not (isinstance(grad, Tensor) and used and self._held):
            self.clone.arrive(args)
            return [Updated(self.store, False)]
        store, team = self.store, cast(Team, self.team)
        self.prepare()
        grad = grad.to(store.dtype, copy=args.coefficient is not None and not self.may_spoil)
        args.scale(grad)
        with_gradient = [slot for slot in self._held if used >> slot & 1]
        travellers, weights = self._parts(store.precise_weights(), self._held)
        others, grads = self._parts(grad, with_gradient)
        what = f"the whole tensors of {self.specs[0].name}'s bucket in step {args.step}"
        arrive = team.gather(travellers + others, weights + grads, what)
        del grad, grads
        yield
        wholes = iter(arrive())
        for stand_in in self.stand_ins.values():
            stand_in.data = next(wholes)
        for slot in filter(self.keeps, with_gradient):
            self.stand_ins[slot].grad = next(wholes)
        self.clone.arrive(args)
        arrive = team.scatter(travellers, [stand_in.data for stand_in in self.stand_ins.values()], what)
        with self.clone.stream():  # That stream may reuse the memory as soon as it is dropped.
            for slot, stand_in in self.stand_ins.items():
                stand_in.grad, stand_in.data = None, self._blank(slot)
        del wholes
        yield
        for own, new in zip(weights, arrive(), strict=True):
            own.copy_(new)
        if store.masters is not None:
            store.weights.copy_(store.masters)
        return [Updated(store, True)]

    def take_weights(self, moved: bool) -> None:
        pass
