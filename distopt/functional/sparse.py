"""Sparse gradients. This compiles with TorchScript."""

import torch
from torch import Tensor

from distopt._compat.ops import sparse_indices


def touched(grad: Tensor, coalesce: bool) -> tuple[list[Tensor], Tensor]:
    """An index of the rows that a sparse gradient touches, and the whole gradient of each.

    Coalescing sorts the rows, and waits for the device to count them. Without it, duplicates are summed in a
    temporary of the table's size and stay in the index, where each of them gets the same update.
    """
    if grad.layout != torch.sparse_coo:
        grad = grad.to_sparse()
    if coalesce or grad.is_coalesced():
        grad = grad.coalesce()
        return list(grad.indices().unbind()), grad.values()
    index = list(sparse_indices(grad).unbind())
    return index, gather(grad.to_dense(), index)


def gather(table: Tensor, index: list[Tensor]) -> Tensor:
    return torch.ops.aten.index(table, index)
