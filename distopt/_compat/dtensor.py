"""DTensors and FSDP2. Their modules are slow to import, and there is none of either until that is done."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from distopt._compat.names import require_members, require_names
from distopt._compat.tensors import LOCAL as LOCAL
from distopt._compat.tensors import local_tensor as local_tensor
from distopt._compat.tensors import tree_leaves, tree_map


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def has_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def as_gradient(param: Any, local: Tensor, mixes: bool) -> Tensor:
    """A DTensor like `param` around this very tensor. With `mixes`, it goes into one list with any other."""
    from distopt._compat.mixed_grads import DTensor, EmptyGrad, MixableGrad

    kind: Any = MixableGrad if mixes else DTensor if local.numel() else EmptyGrad
    return kind(local, param._spec, requires_grad=False)


def origin(tensor: Any) -> tuple[int, ...]:
    """The index in the whole tensor of this rank's first element."""
    return tuple(tensor.__create_chunk_list__()[0].offsets) if is_dtensor(tensor) else (0,) * tensor.ndim


class FsdpParam:
    """FSDP gathers a parameter from a flat tensor over its shard, with padding behind that."""

    def __init__(self, own: Any) -> None:
        self._own = own

    @property
    def param(self) -> Tensor:
        return self._own.sharded_param

    @property
    def dims(self) -> int:
        """How many of the first dimensions of the parameter's mesh are FSDP's."""
        return self._own.mesh_info.mesh.ndim

    @property
    def shards(self) -> int:
        return getattr(self._own.mesh_info, "shard_mesh_size", 1)

    @property
    def on_host(self) -> bool:
        return self._own.offload_to_cpu

    @property
    def padded(self) -> Tensor:
        return self._own._sharded_param_data

    def gather_from(self, shard: Tensor) -> None:
        self._own._sharded_param_data = shard.as_strided([self.padded.numel()], [1]).data

    def refresh(self) -> None:
        """What FSDP does before its first forward. It pads a shard that was loaded or initialised anew."""
        if local_tensor(self.param).data_ptr() != self.padded.data_ptr():
            self._own.reset_sharded_param()


class Patch:
    """Stands in for a method of one object. Another may stand in for it in turn, and outlive it."""

    def __init__(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        self._original, self._current = getattr(owner, name), replacement
        setattr(owner, name, self)

    def __call__(self, *args: Any) -> Any:
        return self._current(*args)

    def remove(self) -> None:
        self._current = self._original


class FsdpUnit:
    """What one call of `fully_shard` has taken."""

    def __init__(self, state: Any) -> None:
        if not (several := hasattr(state, "_fsdp_param_groups")):
            require_members(state, "_fsdp_param_group")
        self._groups = list(filter(None, state._fsdp_param_groups if several else [state._fsdp_param_group]))
        for group in self._groups:
            require_members(group, "fsdp_params post_backward reshard reduce_grads all_reduce_grads")
            require_members(group, "_all_gather_comm _reduce_scatter_comm gradient_divide_factor mp_policy")
            for own in group.fsdp_params[:1]:
                require_members(own, "_module_info mesh_info offload_to_cpu")
                require_members(own, "sharded_param _sharded_param_data reset_sharded_param")

    def params(self) -> Iterator[tuple[nn.Module, FsdpParam]]:
        for group in self._groups:
            for own in group.fsdp_params:
                yield own._module_info.module, FsdpParam(own)

    def around_gradients(
        self, before: Callable[[], None], after: Callable[[list[Tensor], list[Tensor]], None], ranks: int
    ) -> list[Patch]:
        """FSDP is to call these on the model's stream, whenever it handles some new gradients.

        `after` gets all of the parameters, and those that it has just reduced among that many `ranks`.
        """

        def patched(group: Any, original: Callable[..., Any], *args: Any) -> None:
            used = [
                own.sharded_param
                for own in group.fsdp_params
                if getattr(getattr(own, "_unsharded_param", None), "grad", None) is not None
            ]
            if used:
                before()
            original(*args)
            paired = group.reduce_grads and not getattr(group, "reduce_scatter_unused_params", False)
            reduced = used if paired and group.mesh_info.mesh.size() == ranks else []
            after([own.sharded_param for own in group.fsdp_params], reduced)

        return [
            Patch(group, "post_backward", partial(patched, group, group.post_backward))
            for group in self._groups
        ]

    def shard_groups(self) -> list[Any]:
        found = (getattr(group.mesh_info, "shard_process_group", None) for group in self._groups)
        return [one for one in found if one is not None and one.size() > 1]

    def communicate_by(self, gather: Any, reduce: Any) -> None:
        """What `set_custom_all_gather` and its like do. Collectives of the user's own stay."""
        for group in self._groups:
            for name, comm in (("_all_gather_comm", gather), ("_reduce_scatter_comm", reduce)):
                now = getattr(group, name)
                if comm and (hasattr(now, "is_distopts") or type(now).__name__.startswith("Default")):
                    setattr(group, name, comm)

    def reduce_dtypes(self) -> list[Any]:
        return [group.mp_policy.reduce_dtype or group.mp_policy.param_dtype for group in self._groups]

    @contextlib.contextmanager
    def taking_mean(self, batches: int) -> Iterator[None]:
        """Inside, it gives the mean over that many batches, whatever the user has told it to divide by."""
        told = {one: one.gradient_divide_factor for one in self._groups if one.gradient_divide_factor}
        for group in told:
            group.gradient_divide_factor = None if group.mesh_info.mesh.size() == batches else batches
        try:
            yield
        finally:
            for group, factor in told.items():
                group.gradient_divide_factor = factor

    def reshard(self) -> None:
        for group in self._groups:
            group.reshard()

    @property
    def syncs(self) -> bool:
        return all(group.reduce_grads and group.all_reduce_grads for group in self._groups)


def fsdp_units(model: nn.Module) -> list[FsdpUnit]:
    """Those that have any parameter of this model, which may be only a part of the one that was sharded."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    require_names(["torch.distributed._composable_state:_module_state_mapping"])
    require_members(fsdp.FSDPModule, "_get_fsdp_state")
    registered = sys.modules["torch.distributed._composable_state"]._module_state_mapping
    sharded = (module for module in list(registered) if isinstance(module, fsdp.FSDPModule))
    units, ours = map(FsdpUnit, dict.fromkeys(m._get_fsdp_state() for m in sharded)), set(model.modules())
    return [unit for unit in units if any(module in ours for module, _ in unit.params())]


def _is_live_view(value: Any) -> bool:
    return type(value) is Tensor and value.requires_grad and value._is_view()


@torch.compiler.disable
def without_views(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook. An edit in place of an output that is a view would drop FSDP's hook for backward."""
    if not any(map(_is_live_view, tree_leaves(output))):
        return None
    return tree_map(lambda x: torch.ops.aten._unsafe_view(x, x.shape) if _is_live_view(x) else x, output)
