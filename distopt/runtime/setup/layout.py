"""How torch has split the model: which ranks have which part of each DTensor, and which share a batch."""

import math
import sys
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from distopt._compat.dtensor import FsdpParam, FsdpUnit, fsdp_units, is_dtensor, local_tensor
from distopt.errors import StrategyError
from distopt.fields import format_ranks
from distopt.plan import Cause, Split, Spread
from distopt.runtime.core.agreement import require_same, together
from distopt.runtime.core.params import DTensorParam, FsdpShard, ParamAdapter
from distopt.runtime.setup.cluster import Team
from distopt.transport import Control, Group

PIPELINE = "For the stage of a pipeline, pass its schedule to wrap() as `pipeline`"


def _cut_dims(tensor: Any) -> tuple[int, ...]:
    """The dimensions of a DTensor's mesh along which it is cut."""
    return tuple(dim for dim, placement in enumerate(tensor.placements) if hasattr(placement, "dim"))


def _key(tensor: Any) -> Hashable:
    return tensor.device_mesh, _cut_dims(tensor)


def _ranks(mesh: Tensor) -> list[int]:
    return sorted(mesh.flatten().tolist())


@dataclass(frozen=True)
class Layout:
    """The default is that of a model which every rank has whole."""

    units: Sequence[FsdpUnit] = ()
    of_fsdp: Mapping[int, FsdpParam] = field(default_factory=dict)
    """By the id of the parameter."""
    parts: Mapping[Hashable, tuple[int, ...]] = field(default_factory=dict)
    """For each way to cut a DTensor, the `parts` of its `Spread`."""
    batches: tuple[int, ...] = ()
    mixes: bool = False
    """The trainable parameters are not all on one mesh."""

    @property
    def split(self) -> Split:
        dtypes = {str(one).removeprefix("torch.") for unit in self.units for one in unit.reduce_dtypes()}
        shards = max((own.shards for own in self.of_fsdp.values()), default=0)
        return Split(shards, self.batches, fsdp_dtype=dtypes.pop() if len(dtypes) == 1 else None)

    def cuts(self, param: Any) -> list[tuple[int, int]] | None:
        """If it is a DTensor: each of its dimensions that is cut, and into how many parts."""
        if not is_dtensor(param):
            return None
        return [(param.placements[dim].dim, param.device_mesh.size(dim)) for dim in _cut_dims(param)]

    def reshard(self) -> None:
        """After a forward without a backward, FSDP keeps whole copies, and would not see new weights."""
        for unit in self.units:
            unit.reshard()

    def spread(self, name: str, tensor: Tensor) -> Spread | None:
        if not is_dtensor(tensor):
            return None
        if (parts := self.parts.get(_key(tensor))) is None:
            raise StrategyError(f"{name} has become a DTensor since wrap(). Split the model before that.")
        if id(tensor) in self.of_fsdp:
            return Spread(Cause.FSDP, parts)
        return Spread(Cause.TENSOR, parts) if any(parts) else None

    def adapter(self, param: Tensor, shared: bool) -> ParamAdapter:
        if not is_dtensor(param):
            return ParamAdapter(param, shared)
        fsdp = self.of_fsdp.get(id(param))
        adapter = FsdpShard(fsdp, shared) if fsdp else DTensorParam(param, shared)
        adapter.mixes = self.mixes
        return adapter

    def padding(self, adapter: ParamAdapter) -> int:
        """By how many reals the largest part of a parameter is larger than this rank's."""
        sides = list(adapter.param.shape)
        for side, parts in self.cuts(adapter.param) or ():
            sides[side] = -(-sides[side] // parts)
        return (math.prod(sides) - adapter.like.numel()) * (1 + adapter.complex)


@dataclass(frozen=True)
class Foreseen(Layout):
    """What FSDP will make of a model that is still whole. It serves only for a plan, as of the first rank."""

    coming: Split = field(default_factory=Split)
    sharded: Container[Tensor] = ()
    size: int = 1

    @property
    def split(self) -> Split:
        return self.coming

    def cuts(self, param: Any) -> list[tuple[int, int]] | None:
        return [(0, self.coming.fsdp)] if self.coming.fsdp and param in self.sharded else None

    def spread(self, name: str, tensor: Tensor) -> Spread | None:
        parts = tuple(rank % max(self.coming.fsdp, 1) for rank in range(self.size))
        return Spread(Cause.FSDP, parts) if self.cuts(tensor) else None

    def adapter(self, param: Tensor, shared: bool) -> ParamAdapter:
        shard = (
            torch.empty_like(param, device="meta").chunk(self.coming.fsdp)[0] if self.cuts(param) else param
        )
        adapter = ParamAdapter(shard, shared)
        adapter.param = param
        return adapter


def reshard(module: nn.Module) -> None:
    """FSDP drops any weights that it has gathered, so `parameters()` are the shards."""
    for unit in fsdp_units(module):
        unit.reshard()


def _dtensors(module: nn.Module) -> dict[str, Any]:
    reshard(module)
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor for name, tensor in named if is_dtensor(tensor)}


def is_split(module: nn.Module) -> bool:
    _require_no_fsdp1(module)
    return bool(_dtensors(module))


def is_tensor_parallel(module: nn.Module) -> bool:
    """Whether it has a DTensor that is not FSDP's alone."""
    dims = {id(own.param): own.dims for unit in fsdp_units(module) for _, own in unit.params()}
    return any(one.device_mesh.ndim > dims.get(id(one), 0) for one in _dtensors(module).values())


def whole_team(team: Team, module: nn.Module, timeout_s: float) -> Team:
    """Collective. A data-parallel group, and the ranks that have the other parts of its members' models."""
    meshes = {tensor.device_mesh for tensor in _dtensors(module).values()}
    if not meshes or len(team.ranks) == team.world_size:
        return team
    own = team.ranks[team.index]
    control = Control(Group(team.ranks, team.index, "gloo", timeout_s, mesh=False))
    try:
        found = control.exchange([rank for mesh in meshes for rank in _ranks(mesh.mesh)], "the ranks' meshes")
    finally:
        control.group.close()
    ranks = sorted(set(team.ranks).union(*found))
    return replace(team, ranks=ranks, index=ranks.index(own))


def survey(control: Control, module: nn.Module, data_parallel: Sequence[int] | None) -> Layout:
    """Collective. `data_parallel` has the ranks of the process group that the user has passed, if any."""
    ranks = control.group.ranks

    def look() -> tuple[Layout, dict[str, Any], list[int]]:
        _require_no_fsdp1(module)
        tensors, units = _dtensors(module), fsdp_units(module)
        meshes = {getattr(one, "device_mesh", None) for one in module.parameters() if one.requires_grad}
        of_fsdp = {id(own.param): own for unit in units for _, own in unit.params()}
        layout = Layout(units, of_fsdp, mixes=len(meshes) > 1)
        return layout, tensors, _same_batch(tensors, layout.of_fsdp, ranks, data_parallel)

    layout, tensors, batch = together(control, look)
    described = {
        f"how {name} is split": (tuple(t.device_mesh.shape), t.placements, id(t) in layout.of_fsdp)
        for name, t in tensors.items()
    }
    require_same(control, described, "Split the model alike on all ranks.")
    if not tensors:
        return layout
    examples = {_key(tensor): tensor for tensor in tensors.values()}
    own = [tuple(t.device_mesh.get_coordinate()[dim] for dim in _cut_dims(t)) for t in examples.values()]
    *places, batches = zip(*control.exchange([*own, tuple(batch)], "the ranks' parts"), strict=True)
    parts = dict(zip(examples, map(_firsts, places), strict=True))
    return replace(layout, parts=parts, batches=_firsts(batches) if batch else ())


def _firsts(values: Sequence[Hashable]) -> tuple[int, ...]:
    """For each rank, the first that has its value."""
    first: dict[Hashable, int] = {}
    return tuple(first.setdefault(value, rank) for rank, value in enumerate(values))


def _require_no_fsdp1(module: nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import, and otherwise not in use.
    for name, part in module.named_modules() if fsdp else ():
        if isinstance(part, fsdp.FullyShardedDataParallel):  # type: ignore[union-attr]
            raise StrategyError(
                f"{name or 'The model'} is a FullyShardedDataParallel, which hides the parameters in flat "
                "tensors. Call torch.distributed.fsdp.fully_shard() on each block and on the model instead: "
                "that saves as much memory, and wrap() takes it."
            )


def _same_batch(
    tensors: Mapping[str, Any],
    of_fsdp: Mapping[int, FsdpParam],
    ranks: Sequence[int],
    data_parallel: Sequence[int] | None,
) -> list[int]:
    """The ranks of this one's tensor-parallel group, or none. Raises for a mesh that cannot be served."""
    batch: list[int] = []
    averaged: dict[str, int] = {}
    others: dict[str, list[int]] = {}
    for name, tensor in tensors.items():
        mesh, fsdp = tensor.device_mesh, of_fsdp.get(id(tensor))
        _require_supported(name, tensor, fsdp)
        dims = fsdp.dims if fsdp else 0
        if fsdp:
            averaged[name] = math.prod(mesh.shape[:dims])
        others[name] = _ranks(mesh.mesh[tuple(mesh.get_coordinate()[:dims])])
    # FSDP's widest average tells how many batches there are. A mesh that does not fit that is one of experts.
    batches = max(averaged.values(), default=0)
    apart = {name for name, own in others.items() if len(own) * batches > len(ranks)}
    for name, own in others.items():
        if len(own) > 1 and name not in apart:
            if batch and own != batch:
                raise StrategyError(f"{name} is on another mesh than earlier DTensors. Use one for all.")
            batch = own
    if len(common := sorted(set(batch) & set(data_parallel or ()))) > 1:
        raise StrategyError(
            f"`process_group` says that {format_ranks(common)} have different batches, but they are in one "
            "tensor-parallel mesh. Pass the data-parallel group, or none. For experts that get their tokens "
            "by an all-to-all, use plain tensors and the strategy's `experts`."
        )
    for name, size in averaged.items():
        if size * (len(others[name]) if name in apart else len(batch) or 1) != len(ranks):
            raise StrategyError(
                f"FSDP averages {name} over {size} ranks, but {len(ranks) // (len(batch) or 1)} batches are "
                "trained together. Give fully_shard() a mesh of all those ranks, or pass wrap() the "
                "`process_group` of the ranks that do train together."
            )
    return batch


def _require_supported(name: str, tensor: Any, fsdp: FsdpParam | None) -> None:
    mesh = tensor.device_mesh
    if mesh.get_coordinate() is None:
        problem = f"is on a mesh without this rank. {PIPELINE}"
    elif mesh.ndim > 1 + (fsdp.dims if fsdp else 0) or any(one.is_partial() for one in tensor.placements):
        problem = f"has the placements {tensor.placements}. Use fully_shard() and parallelize_module()"
    elif tensor.requires_grad and type(local_tensor(tensor).data) is not Tensor:
        problem = f"holds a {type(local_tensor(tensor)).__name__}. Use plain tensors"
    elif fsdp and fsdp.on_host:
        problem = "is under FSDP's CPUOffloadPolicy. Remove that, and use the strategy's `offload`"
    else:
        return
    raise StrategyError(f"{name} {problem}.")
