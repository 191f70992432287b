"""A bucket of Muon. A rank advances the momentum of the parts that it holds, and moves their weights.

In between, each matrix is orthogonalized whole. The plan deals whole tensors to the owners of a sharded
bucket, so only those that FSDP or tensor parallelism has cut travel, to one rank of their team and back.
"""

from collections.abc import Iterator
from typing import cast

from torch import Tensor

from distopt.errors import DistoptError
from distopt.kernels import compact, muon
from distopt.kernels.interface import Scaling
from distopt.kernels.muon import ROW_VARIANCE, MuonOptions, Whole
from distopt.kernels.operands import store as store_unless
from distopt.kernels.widened import load_weights, store_weights
from distopt.runtime.buckets.optimizer_kernel import KernelBucketOptimizer
from distopt.runtime.buckets.row_wise import RowStore
from distopt.runtime.buckets.team import Team, Traveller
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.hyperparams import Hyperparams, UpdateArgs
from distopt.runtime.shard import MOMENTUM
from distopt.transport import Steps


class MatrixStore(RowStore):
    def is_by_row(self, name: str) -> bool:
        return name == ROW_VARIANCE


class MatrixOptimizer(KernelBucketOptimizer):
    """It keeps the counts and the state as its base does."""

    uses_kernel = False

    def _update(self, grad: Tensor, used: Bits, args: UpdateArgs) -> Iterator[None]:
        self._begin(used)
        store, scaling = self.store, args.scaling(grad)
        slots = [s for s in bits.members(used) if store.holds(s) and store.adapters[s].param.numel()]
        parts = [self._advance(slot, grad, scaling, args.hyper) for slot in slots]
        if self.team is None:
            muon.orthogonalize(parts)
        elif slots:
            parts = yield from self._on_computers(slots, parts, args.step)
        for slot, part in zip(slots, parts, strict=True):
            if store.extent(slot).stop:
                self._descend(slot, part, scaling.found_inf)

    def _advance(self, slot: int, grad: Tensor, scaling: Scaling, hyper: Hyperparams) -> Whole:
        """This rank's part of the direction, on the model's device."""
        store, spec, skip = self.store, self.specs[slot], scaling.found_inf
        view = store.adapters[slot].view
        options, column = cast(MuonOptions, hyper.options[spec.group]), store.column(MOMENTUM, slot)
        if options.row_dims(len(spec.shape)) != spec.row_dims:
            raise DistoptError(
                f"`flatten` has changed for {spec.name}. Set it before wrap(), as it was saved."
            )
        coded = self.plan.state_format in compact.NOISY
        buffer = compact.decode(column.stored, column.scales) if coded else column.stored
        own = store.part(grad, slot).to(buffer.dtype)
        own = own if scaling.grad_scale is None else own / scaling.grad_scale
        direction = muon.direction(options, view(own), view(buffer), None if coded else skip)
        if coded:
            noise = compact.noise(compact.origin(spec.name), len(buffer), self.steps[slot])
            stored, scales = compact.encode(buffer, column.stored.dtype, True, noise)
            store_unless(column.stored, stored, skip)
            if column.scales is not None and scales is not None:
                store_unless(column.scales, scales, skip)
        device, variance = self.context.device, None
        if options.row_beta is not None:
            variance = direction.new_zeros(spec.shape[: spec.row_dims], dtype=store.dtype_of(ROW_VARIANCE))
            if store.extent(slot).stop:
                variance.view(-1).copy_(store.field(ROW_VARIANCE, slot))
        return Whole(options, direction.to(device), None if variance is None else variance.to(device))

    def _on_computers(self, slots: list[int], parts: list[Whole], step: int) -> Steps[list[Whole]]:
        """Pauses while the parts travel, each way. Returns this rank's parts of the results."""
        team, travellers, tensors = cast(Team, self.team), [], []
        for slot, (_, *own) in zip(slots, parts, strict=True):
            name, shape = self.specs[slot].name, self.store.adapters[slot].param.shape
            for tensor in (one for one in own if one is not None):
                travellers.append(
                    Traveller(name, self.plan.computers[slot], shape[: tensor.ndim], tensor.dtype)
                )
                tensors.append(tensor)
        what = f"the matrices of {self.specs[0].name}'s bucket in step {step}"
        arrive = team.gather(travellers, tensors, what)
        forms = [(part.options, part.variance is not None) for part in parts]
        tensors.clear()
        parts.clear()
        yield
        wholes = arrive()
        computed = [
            form for slot, form in zip(slots, forms, strict=True) if self.plan.computers[slot] == team.rank
        ]
        muon.orthogonalize(_grouped(computed, wholes))
        arrive = team.scatter(travellers, wholes, what)
        del wholes
        yield
        return _grouped(forms, arrive())

    def _descend(self, slot: int, part: Whole, skip: Tensor | None) -> None:
        store, adapter = self.store, self.store.adapters[slot]
        weights = store.part(store.weights, slot)
        masters = None if store.masters is None else store.part(store.masters, slot)
        in_place = masters is None and skip is None
        precise = weights if in_place else load_weights(weights, masters)
        muon.descend(
            part.options, adapter.param.shape, adapter.view(precise), part.direction.to(store.device)
        )
        if not in_place:
            store_weights(weights, masters, precise, skip)
        if part.variance is not None:
            store_unless(store.field(ROW_VARIANCE, slot), part.variance.to(store.device), skip)


def _grouped(forms: list[tuple[MuonOptions, bool]], tensors: list[Tensor]) -> list[Whole]:
    """`forms` tell which directions are followed by a variance."""
    each = iter(tensors)
    return [Whole(options, next(each), next(each) if by_row else None) for options, by_row in forms]
