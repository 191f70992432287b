"""A model that Accelerate or Fabric has without an optimizer: a teacher, or one that gets it later."""

from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from distopt.errors import DistoptError, StrategyError
from distopt.runtime import Sharing, digest, layout, unwrap
from distopt.strategy.schema import Settings

_guards = WeakIdKeyDictionary()


def hold(model: nn.Module, served: set[int], distributed: bool, settings: Settings, remedy: str) -> None:
    """Unless its trainable parameters are all `served`, start it as DDP would, and refuse their gradients."""
    params = [param for param in model.parameters() if param.requires_grad and id(param) not in served]
    name = type(unwrap(model)[0]).__name__

    def refuse(_: Tensor) -> NoReturn:
        raise DistoptError(
            f"Backward reached a {name} whose optimizer was not prepared, so its gradients are not averaged. "
            f"{remedy}"
        )

    if params and distributed and not layout.is_split(model):
        _copy_from_first_rank(model, name, settings)
    for param in params:
        if param not in _guards and not nn.parameter.is_lazy(param):
            _guards[param] = param.register_post_accumulate_grad_hook(refuse)


def release(served: set[int]) -> None:
    for param in [param for param in _guards if id(param) in served]:
        _guards.pop(param).remove()


def _copy_from_first_rank(model: nn.Module, name: str, settings: Settings) -> None:
    sharing = Sharing(model, None, settings)
    own = sharing.own_parameters()
    shared: list[Tensor] = [param for param in model.parameters() if id(param) not in own]
    shared += [buffer for key, buffer in model.named_buffers() if sharing.syncs_buffer(key, buffer)]
    # What is left out here, `wrap` refuses with an explanation.
    tensors = [
        tensor.data
        for tensor in shared
        if not (nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_sparse)
        and type(tensor.data) is Tensor
    ]
    digests = [None] * dist.get_world_size()
    dist.all_gather_object(digests, digest([(tensor.shape, tensor.dtype) for tensor in tensors]))
    if len(set(digests)) > 1:
        raise StrategyError(
            f"The ranks' {name}s differ in their tensors. Build the same model on every rank."
        )
    for tensor in filter(Tensor.numel, tensors):
        dense = tensor.contiguous()
        dist.broadcast(dense.view(-1).view(torch.uint8), 0)
        if dense is not tensor and not torch.equal(dense, tensor):
            tensor.copy_(dense)
