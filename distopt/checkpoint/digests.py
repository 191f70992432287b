"""Digests of tensors that do not depend on how those are split between ranks, or lie in memory.

One is the sum of all elements' bits, each times a factor for each of its indices, modulo 2**64. So the ranks
add up the digests of their parts, and nothing leaves its device.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from distopt._compat.dtensor import is_dtensor, local_tensor, origin
from distopt.runtime import plain_parts

_INTEGERS = {1: torch.int8, 2: torch.int16}


def _factors(dim: int, start: int, count: int, device: torch.device) -> Tensor:
    """Odd, so that no change of a single element can vanish. Checkpoints depend on these very numbers."""
    mixed = np.arange(start, start + count, dtype=np.uint64) + np.uint64(dim + 1 << 48)
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return torch.from_numpy((mixed | np.uint64(1)).view(np.int64)).to(device)


def _sum(part: Tensor, start: tuple[int, ...]) -> Tensor:
    total = torch.zeros((), dtype=torch.int64, device=part.device)
    if not part.numel():
        return total
    part, start = part.reshape(part.shape or (1,)), start or (0,)
    integer, words = _INTEGERS.get(part.element_size(), torch.int32), part.element_size() // 4
    shape = (*part.shape, words) if words > 1 else part.shape
    sides = enumerate(zip((*start, 0), shape, strict=False))
    first, *others = (_factors(dim, at, size, part.device) for dim, (at, size) in sides)
    rows = max(1, (1 << 18 if part.is_cpu else 1 << 24) * len(part) // part.numel())
    for slab, own in zip(part.split(rows), first.split(rows), strict=True):
        values = slab.resolve_conj().contiguous().view(-1).view(integer).view(-1, *shape[1:])
        for factors in reversed(others):
            values = (values * factors).sum(-1)
        total += (values * own).sum()
    return total


def has_digest(value: Any) -> bool:
    """A quantized tensor has one if it consists of plain ones."""
    parts = plain_parts(local_tensor(value)) if isinstance(value, Tensor) else []
    dense = all(type(one.data) is Tensor and one.layout == torch.strided for one in parts)
    return bool(parts) and dense and not value.is_quantized and not (is_dtensor(value) and len(parts) > 1)


def digests(tensors: Mapping[str, Any]) -> dict[str, str]:
    """Collective among the ranks that share a DTensor. Each also tells the shape and the dtype."""
    sums: dict[Any, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if is_dtensor(tensor):
            cut = tuple(
                dim for dim, placement in enumerate(tensor.placements) if not placement.is_replicate()
            )
            sums[tensor.device_mesh, cut][name] = _sum(local_tensor(tensor).data, origin(tensor))
        else:
            parts = enumerate(plain_parts(tensor))
            own = [_sum(part.data, (0,) * part.ndim).to(tensor.device) * (2 * n + 1) for n, part in parts]
            sums[tensor.device, ()][name] = torch.stack(own).sum()
    numbers: dict[str, int] = {}
    for (mesh, cut), named in sums.items():
        row = torch.stack(list(named.values()))
        for dim in cut:
            dist.all_reduce(row := row.to(mesh.device_type), group=mesh.get_group(dim))
        numbers.update(zip(named, row.tolist(), strict=True))
    return {
        name: f"{list(one.shape)} {str(one.dtype).removeprefix('torch.')} {numbers[name] % 2**64:016x}"
        for name, one in tensors.items()
    }
