"""What a module tells of its parameters: which are tables, and which cannot move into a bucket."""

from collections import Counter
from itertools import pairwise

import torch
from torch import Tensor, nn

from distopt._compat.dtensor import local_tensor
from distopt.errors import StrategyError
from distopt.plan import ITEM_BYTES


def sparse_tables(module: nn.Module) -> set[int]:
    """Weights of sparse embeddings. One that another layer shares gets a dense gradient, and is left out."""
    uses = Counter(id(param) for part in module.modules() for param in part.parameters(recurse=False))
    for part in module.modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse:
            weight = part.weight
            if weight.numel() and weight.is_contiguous() and not weight.is_complex():
                uses[id(weight)] -= 1
    return {key for key, count in uses.items() if count == 0}


def require_plain(name: str, param: Tensor, taken: bool, dry: bool) -> None:
    if taken:
        problem = "is wrapped already. Pass all its optimizers to one wrap(), as a list, or close() the other"
    elif nn.parameter.is_lazy(param) or (param.is_meta and not dry):
        problem = "has no values yet. Load or initialise it, or run a lazy module once, before wrap()"
        if param.is_meta:
            problem += (
                ". Or leave the sharding to `sharded: {stage: 3}`, which takes a model on the meta device"
            )
    elif type(local_tensor(param).data) is not Tensor:
        problem = f"is a {type(param).__name__}. Use a plain tensor, or freeze it"
    elif param.layout != torch.strided or str(param.dtype.to_real()).removeprefix("torch.") not in ITEM_BYTES:
        problem = f"is {param.dtype} and {param.layout}. Use a dense fp16, bf16, fp32 or fp64 parameter"
    elif getattr(param, "grad_dtype", param.dtype) != param.dtype:
        problem = "has a grad_dtype of its own. Leave that unset, and use `precision.master_weights`"
    else:
        return
    raise StrategyError(f"The parameter {name} {problem}.")


def require_own_memory(module: nn.Module, moving: set[int]) -> None:
    """Moving a parameter into its bucket would silently untie it from a tensor that shares its memory."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    spans = sorted(
        (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, name, id(tensor) in moving)
        for name, tensor in tensors
        if type(tensor.data) is Tensor
        and tensor.layout == torch.strided
        and not tensor.is_meta
        and tensor.numel()
    )
    for (_, end, first, first_moves), (start, _, second, second_moves) in pairwise(spans):
        if start < end and (first_moves or second_moves):
            raise StrategyError(
                f"{first} and {second} are two tensors over the same memory. "
                "Tie them by using one Parameter for both, or clone one of them."
            )


def only_looked_up(module: nn.Module) -> set[int]:
    """The weights of embeddings, unless another kind of module has them too, as a tied head does."""
    tables: set[int] = set()
    others: set[int] = set()
    for part in module.modules():
        found = tables if isinstance(part, nn.Embedding | nn.EmbeddingBag) else others
        found.update(map(id, part.parameters(recurse=False)))
    return tables - others
