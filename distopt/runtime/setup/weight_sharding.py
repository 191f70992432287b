"""Puts a model under FSDP2, one unit at a time, so that no rank needs room for more than one of them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt._compat.distributed import is_registered
from distopt._compat.dtensor import has_hooks, without_views
from distopt._compat.tensors import tree_map
from distopt.errors import StrategyError
from distopt.plan import Split
from distopt.runtime.buckets.buffers import is_writable
from distopt.runtime.core.sharing import Sharing, plain_name
from distopt.runtime.setup import cluster
from distopt.runtime.setup.blocks import Cut
from distopt.runtime.setup.prefetch import Prefetch
from distopt.runtime.setup.unfilled import Unfilled, blank_like, copy_from_first
from distopt.transport import Collective, Group, Transport

_SUCCESSOR = "_distopt_successor"


class _Replaced(nn.Parameter):
    """FSDP puts new parameters in the model. Whoever still holds an old one is working on the new one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_successor, (args, kwargs or {}))
        return func(*args, **kwargs)


def _successor(value: Any) -> Any:
    return vars(value)[_SUCCESSOR] if type(value) is _Replaced else value


def rebind(optimizer: Optimizer) -> None:
    """Let it have the parameters that have replaced its own."""
    for group in optimizer.param_groups:
        group["params"][:] = map(_successor, group["params"])
    for old in [key for key in optimizer.state if type(key) is _Replaced]:
        entry = optimizer.state.pop(old)
        if not any(
            getattr(one, "is_meta", False) for one in entry.values()
        ):  # Adagrad makes its own at once.
            optimizer.state[_successor(old)] = entry


def device_for(model: nn.Module, group: Any) -> torch.device:
    """Where a model that is to be sharded trains. It may be waiting on the host, or have no memory."""
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if placed := [device for device in devices if device.type not in ("cpu", "meta")]:
        return placed[0]
    accelerator, backends = torch.accelerator.current_accelerator(check_available=True), None
    if dist.is_available() and dist.is_initialized():
        backends = cluster.backends_of(group)
    if accelerator is None or (backends and backends.get(accelerator.type, "gloo") == "gloo"):
        return torch.device("cpu")
    if not any(param.is_meta for param in model.parameters()) and (not backends or "cpu" in backends):
        return torch.device("cpu")
    local = int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count()
    return torch.device(accelerator.type, torch.accelerator.current_device_index() or local)


def require_shardable(model: nn.Module, cut: Cut) -> None:
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param) or (param.is_meta and type(param) is not nn.Parameter):
            raise StrategyError(
                f"The parameter {name} has no values yet. Load it, or run a lazy module once."
            )
        if param not in cut.whole and has_hooks(param):
            raise StrategyError(
                f"The parameter {name} has a hook, and FSDP replaces the parameters. Register that on its "
                "module, or call register_post_accumulate_grad_hook() after wrap()."
            )


@dataclass(frozen=True)
class _Mesh:
    mesh: Any
    everyone: Transport
    copies: Transport | None
    """To the ranks that have the same shards."""


_meshes: dict[Any, _Mesh] = {}
"""A model outlives its optimizer, so these stay until the process groups end, and serve again."""


def _mesh(team: cluster.Team, shards: int, device: torch.device, timeout_s: float) -> _Mesh:
    from torch.distributed.device_mesh import DeviceMesh

    key = (tuple(team.ranks), shards, device, timeout_s)
    if key not in _meshes or not is_registered(_meshes[key].everyone.group.handle):
        group = Group(team.ranks, team.index, team.backend, timeout_s, True, team.options, device)
        mesh, copies, first = None, None, team.index - team.index % max(shards, 1)
        if shards == group.size:
            mesh = DeviceMesh.from_group(group.handle, device.type)
        elif shards:
            near = group.part(slice(first, first + shards))
            copies = Collective(group.part(slice(team.index % shards, None, shards)))
            grid, names = torch.tensor(team.ranks, device="cpu").view(-1, shards), ("replicate", "shard")
            mesh = DeviceMesh.from_group(
                [copies.group.handle, near.handle], device.type, grid, mesh_dim_names=names
            )
        _meshes[key] = _Mesh(mesh, Collective(group), copies)
    return _meshes[key]


class Sharder:
    """`reshard` frees a block's weights between its forward and its backward."""

    def __init__(
        self, model: nn.Module, cut: Cut, split: Split, sharing: Sharing, device: torch.device, reshard: bool
    ) -> None:
        self._model, self._cut, self._split, self._sharing = model, cut, split, sharing
        self._device, self._reshard = device, reshard
        self._own = sharing.own_parameters()
        self._names: dict[Tensor, str] = {param: plain_name(name) for name, param in model.named_parameters()}

    def gathered_bytes(self) -> int:
        """At most. With `reshard`, those are the outer units, a block at work and the one that comes next."""
        sizes = {unit: sum(param.nbytes for param in params) for unit, params in self._cut.units.items()}
        of_blocks = sorted((sizes.pop(block) for block in self._cut.blocks), reverse=True)
        return sum(sizes.values()) + sum(of_blocks[: 2 if self._reshard else None])

    @torch.no_grad()
    def run(self, team: cluster.Team, timeout_s: float) -> None:
        """Collective. The model gets the first rank's values, wherever that has some."""
        model, cut = self._model, self._cut
        self._ranks = _mesh(team, self._split.fsdp, self._device, timeout_s)
        buffers = [
            (module, key, name, buffer)
            for prefix, module in model.named_modules()
            for name, buffer in module.named_buffers(prefix, recurse=False, remove_duplicate=False)
            for key in [name.rpartition(".")[2]]
        ]
        common = [param for param in cut.uses if not self._differs(param)]
        common += dict.fromkeys(one for *_, name, one in buffers if self._sharing.is_common(name, one))
        flags = torch.tensor([not one.is_meta for one in common], dtype=torch.uint8).to(self._device)
        copy_from_first(self._ranks.everyone, flags)
        self._given = dict(zip(map(id, common), flags.tolist(), strict=True))
        self._unfilled: set[int] = set()
        self._blanks = Unfilled(self._ranks.everyone, self._ranks.copies)

        placed: dict[int, Tensor] = {}
        for module, key, name, buffer in buffers:
            if id(buffer) not in placed:
                placed[id(buffer)] = self._placed(buffer)
            setattr(module, key, placed[id(buffer)])
            if id(buffer) in self._unfilled:
                self._blanks.add(module, key, plain_name(name), id(buffer) in self._given)
        sharded = {param for own in cut.units.values() for param in own} if self._split.fsdp else set()
        whole = {self._place(param) for param in cut.uses if param not in sharded}
        self._forward([param for param in cut.uses if param not in sharded])
        for unit, params in cut.units.items() if self._split.fsdp else ():
            for param in params:
                self._place(param)
            self._shard(unit, whole)
            self._forward(params)
        self._blanks.guard(cut.roots)
        for root in cut.roots if self._split.fsdp and self._device.type == "cpu" else ():
            Prefetch(root, [one for one in root.modules() if one in cut.blocks and one is not root])

    def _differs(self, param: Tensor) -> bool:
        return id(param) in self._own or self._sharing.spread(self._names[param], param.ndim) is not None

    def _placed(self, tensor: Tensor) -> Tensor:
        values = blank_like(tensor, self._device) if tensor.is_meta else tensor.data.to(self._device)
        if self._given.get(id(tensor)) and type(values) is Tensor and is_writable(values):
            copy_from_first(self._ranks.everyone, values)
        elif tensor.is_meta:
            self._unfilled.add(id(tensor))
        return tensor if tensor.device == self._device else values

    def _place(self, param: Tensor) -> Tensor:
        uses = self._cut.uses[param]
        if type(param) is not nn.Parameter:  # A quantized one knows how to move.
            new = param if param.device == self._device else param.to(self._device)
        elif (values := self._placed(param)) is param or not param.is_meta:
            param.data, new = values.data, param
        else:
            new = nn.Parameter(values, param.requires_grad)
        for module, key in uses:
            setattr(module, key, new)
        return new

    def _shard(self, unit: nn.Module, whole: set[Any]) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

        dtype = self._split.fsdp_dtype
        unit.register_forward_hook(without_views)
        fully_shard(
            unit,
            mesh=self._ranks.mesh,
            reshard_after_forward=self._reshard if unit in self._cut.blocks else None,  # type: ignore[arg-type]
            mp_policy=MixedPrecisionPolicy(reduce_dtype=getattr(torch, dtype) if dtype else None),
            ignored_params=whole,
        )
        if unit in self._cut.roots and hasattr(unit, "generate"):
            register_fsdp_forward_method(unit, "generate")

    def _forward(self, params: Sequence[Tensor]) -> None:
        """From the parameters as they were to those that the model has now."""
        for old in params:
            module, key = self._cut.uses[old][0]
            new = getattr(module, key)
            if id(old) in self._unfilled:
                self._blanks.add(module, key, self._names[old], id(old) in self._given, new)
            if new is not old and type(old) is nn.Parameter:
                vars(new).update(vars(old))
                old.grad, old.data = None, old.new_empty(0)
                vars(old)[_SUCCESSOR], old.__class__ = new, _Replaced
