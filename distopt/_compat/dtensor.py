"""DTensors and FSDP2. Their modules are slow to import, and there is none of either until that is done."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from distopt._compat.names import require_members, require_names

LOCAL = "_local_tensor"
"""Whatever reads a DTensor's values goes through this attribute."""


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_tensor(tensor: Tensor) -> Tensor:
    """The very object that a DTensor holds. Any other tensor is its own."""
    return getattr(tensor, LOCAL, tensor)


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
            for own in group.fsdp_params[:1]:
                require_members(own, "_module_info mesh_info offload_to_cpu")
                require_members(own, "sharded_param _sharded_param_data reset_sharded_param")

    def params(self) -> Iterator[tuple[nn.Module, FsdpParam]]:
        for group in self._groups:
            for own in group.fsdp_params:
                yield own._module_info.module, FsdpParam(own)

    def before_gradients(self, callback: Callable[[], None]) -> list["Patch"]:
        """FSDP is to call this on the model's stream, whenever it is about to handle new gradients."""

        def patched(group: Any, original: Callable[..., Any], *args: Any) -> Any:
            whole = (getattr(own, "_unsharded_param", None) for own in group.fsdp_params)
            if any(param is not None and param.grad is not None for param in whole):
                callback()
            return original(*args)

        return [
            Patch(group, "post_backward", partial(patched, group, group.post_backward))
            for group in self._groups
        ]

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
