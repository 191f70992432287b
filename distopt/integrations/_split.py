"""What every framework does with a model whose weights are sharded: it saves and loads them in parts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distopt._compat.dtensor import is_dtensor
from distopt.checkpoint import exporting, loading, saving
from distopt.checkpoint.names import engines_of
from distopt.checkpoint.places import Location, as_path, exists, is_url, medium
from distopt.errors import Caller, CheckpointError, StrategyError
from distopt.integrations import _shared
from distopt.meta.sharded import shards_weights
from distopt.optimizer import DistributedOptimizer, engine_of
from distopt.runtime import layout, unwrap
from distopt.strategy import Strategy
from distopt.wrapping import shard_ahead

_ROOT = "distopt"
"""In a framework's checkpoint folder, the root of distopt's own."""
OTHERS = "meta.pt"
"""In a folder that stands for one of Lightning's files, all that is not the model or an optimizer."""


def asks_for_it(strategy: Strategy) -> bool:
    return shards_weights(_shared.foresee(strategy).settings[0])


def is_sharded(model: nn.Module, strategy: Strategy) -> bool:
    """Or about to be. FSDP drops any weights that it has gathered, so `parameters()` are the shards."""
    return layout.is_split(model) or asks_for_it(strategy)


def place(
    model: nn.Module, strategy: Strategy, device: torch.device, call: str, is_called: bool = True
) -> None:
    """Collective. In place of `model.to(device)`, for a model that `is_sharded`. `call` is the user's."""
    if layout.is_tensor_parallel(model):
        raise StrategyError(
            "Tensor parallelism has split the model, and the framework would give the ranks of one mesh "
            f"different batches. {_shared.OWN_LOOP}."
        )
    was_split = layout.is_split(model)
    with Caller.named(call):
        shard_ahead(model, strategy, device, is_called)
    if layout.is_split(model) and not was_split:
        model.register_forward_hook(_release)
    tensors = (*model.parameters(), *model.buffers())
    if any(tensor.device.type not in (device.type, "meta") for tensor in tensors):
        model.to(device)


@torch.compiler.disable
def _release(model: nn.Module, *_: object) -> None:
    """No backward will free what a teacher has gathered, and its user may go on to edit the shards."""
    if not torch.is_grad_enabled() and not engines_of(model):
        layout.reshard(model)


def remove(*paths: Location) -> None:
    """What an earlier save has left in another form, and a load would otherwise take for the newest."""
    for path in (as_path(one, "path") for one in paths):
        for one in [file for file in path.rglob("*") if file.is_file()] if is_url(path) else ():
            medium(path).remove(one)
        if not is_url(path) or path.is_file():
            medium(path).remove(path)


def remove_parts(folder: Location) -> None:
    remove(as_path(folder, "folder") / _ROOT)


def clear_for(path: Location, in_parts: bool) -> None:
    """Lightning's checkpoint is about to become a folder, or a file again."""
    own = as_path(path, "path")
    if (own if in_parts else own / OTHERS).is_file():
        remove(own)


def replace(folder: Location, model: nn.Module, optimizer: DistributedOptimizer | None, first: bool) -> None:
    """As `save`, into a folder that holds nothing else. One rank is the `first`."""
    if optimizer is None and first:
        remove_parts(folder)
    save(folder, model, optimizer)


def holds(folder: Location) -> bool:
    return exists(as_path(folder, "folder") / _ROOT)


def save(
    folder: Location, model: nn.Module, optimizer: DistributedOptimizer | None, frozen: bool = True
) -> None:
    """Collective. Without an optimizer, the folder gets safetensors."""
    if optimizer is None:
        exporting.export(folder, model)
        return
    engine_of(optimizer).saves_beside_gradients = True  # As a framework does in the middle of a window.
    saving.save(as_path(folder, "folder") / _ROOT, model, optimizer, keep=1, frozen=frozen)


def load(
    folder: Location, model: nn.Module, optimizer: DistributedOptimizer | None = None, strict: bool = True
) -> None:
    """From what `save` has written."""
    path = loading.latest(as_path(folder, "folder") / _ROOT) if holds(folder) else folder
    if path is None:
        raise CheckpointError(
            f"The save into {folder} did not end, or its files are damaged. Use an older one."
        )
    loading.load(path, model, optimizer, strict=strict)


def load_whole(model: nn.Module, state_dict: Mapping[str, Any], strict: bool) -> None:
    """Each rank takes its part."""
    from torch.distributed.tensor import distribute_tensor

    ours, parts = model.state_dict(), dict(state_dict)
    for name, like in ours.items():
        if is_dtensor(like) and type(parts.get(name)) is Tensor:
            parts[name] = distribute_tensor(
                parts[name], like.device_mesh, like.placements, src_data_rank=None
            )
    model.load_state_dict(parts, strict=strict)


def gathered(model: nn.Module, here: bool, wanted: Callable[[str], bool] = bool) -> dict[str, Any]:
    """Collective. The whole state dict on the host, if it is wanted `here`, one tensor at a time."""
    whole = {}
    for name, value in unwrap(model)[0].state_dict().items():
        if wanted(name):
            value = value.full_tensor() if is_dtensor(value) else value
            if here:
                whole[name] = value.cpu() if isinstance(value, Tensor) else value
    return whole
