"""Keeps this rank's copy of the model equal to the others': at the start, its buffers, and on request."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt._compat.tensors import buffer_tables, copy_each
from distopt.errors import DistoptError
from distopt.runtime.bucket import Bucket
from distopt.runtime.header import first_two
from distopt.runtime.site import Site, digest

_MESSAGE_BYTES = 32 << 20


def fingerprint(tensor: Tensor) -> bytes:
    """Stands for a tensor's bits."""
    dense = tensor.detach().to_dense().resolve_conj().to("cpu").contiguous()
    data = dense.view(-1).view(torch.uint8).numpy().data if dense.numel() else b""
    return hashlib.blake2b(data, digest_size=8).digest()


class Buffers:
    """Looked up afresh at each use, since a module may assign a buffer anew."""

    def __init__(self, model: torch.nn.Module, ignored: Collection[str] = ()) -> None:
        self._tables, self._ignored = buffer_tables(model), ignored

    def named(self) -> dict[str, Tensor]:
        pairs = (
            (f"{prefix}.{name}".lstrip("."), buffer)
            for prefix, table in self._tables
            for name, buffer in table.items()
        )
        return {name: buffer for name, buffer in pairs if buffer is not None and name not in self._ignored}

    def describe(self) -> dict[str, Any]:
        return {f"the buffer {name}": (*buffer.shape, buffer.dtype) for name, buffer in self.named().items()}


def _writable(tensor: Tensor) -> bool:
    """An expanded or sparse tensor cannot be copied into."""
    if tensor.layout != torch.strided or not tensor.numel():
        return False
    return tensor.is_contiguous() or all(
        stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def broadcast(site: Site, tensors: Sequence[Tensor], source: int, what: str) -> None:
    """Copy the source's tensors to all ranks, a few large messages at a time."""
    if site.size == 1:
        return
    batches: dict[torch.dtype, list[list[Tensor]]] = defaultdict(lambda: [[]])
    filled: dict[torch.dtype, int] = defaultdict(int)
    for tensor in filter(_writable, tensors):
        if filled[tensor.dtype] >= _MESSAGE_BYTES:
            batches[tensor.dtype].append([])
            filled[tensor.dtype] = 0
        # Through `.data`, so that a graph that has saved a buffer can still run its backward.
        batches[tensor.dtype][-1].append(tensor.data)
        filled[tensor.dtype] += tensor.nbytes
    for batch in (batch for of_dtype in batches.values() for batch in of_dtype):
        flat = torch.empty(sum(map(Tensor.numel, batch)), dtype=batch[0].dtype, device=site.device)
        parts = flat.split([tensor.numel() for tensor in batch])
        views = [part.view(tensor.shape) for part, tensor in zip(parts, batch, strict=True)]
        if site.rank == source:
            copy_each(views, batch)
        with site.waiting():
            site.transport.broadcast(flat.view(torch.uint8), source, what).wait()
        if site.rank != source:
            copy_each(batch, views)


def average_weights(site: Site, buckets: Sequence[Bucket]) -> None:
    """Replace the weights with their mean over the ranks, taken from the masters where there are any."""
    factors = [1 / site.size] * site.size
    for bucket in buckets:
        updater = bucket.updater
        if updater is None or bucket.plan.local or bucket.dormant:
            continue
        weights = updater.weights
        updater.make_masters()
        updater.reseed_masters()
        mean = weights if updater.masters is None else updater.masters
        what = site.during(f"the mean of {bucket.label}")
        with site.waiting():
            site.transport.all_reduce(mean, bucket.plan.cuts, factors, what)
        if mean is not weights:
            weights.copy_(mean)
        bucket.touch(np.ones(len(bucket.members), bool))


def compare_weights(site: Site, named: dict[str, Tensor]) -> DistoptError | None:
    prints = {name: fingerprint(param) for name, param in named.items()}
    what = "the other ranks' weights"
    digests = site.control.post_rows(np.array([digest(prints)], np.uint64), what)()
    if (digests == digests[0]).all():
        return None
    _, (first, other) = first_two(site.control, digests, prints)
    name = next(name for name in prints if first[name] != other[name])
    odd = [
        rank for rank, theirs in enumerate(site.control.exchange(prints[name], what)) if theirs != first[name]
    ]
    return DistoptError(
        f"The replicas differ: {name} on {site.ranks(odd)} is not that on {site.ranks([0])}. "
        "Change weights and `.grad` alike on all ranks. "
        "Under `local_sgd`, compare after an averaging or after flush()."
    )
