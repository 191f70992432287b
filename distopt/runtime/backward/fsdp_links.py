"""FSDP's all-gathers and reduce-scatters, on distopt's transports. They run on the model's threads."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distopt._compat import storage
from distopt._compat.distributed import all_gather_single, reduce_scatter_single
from distopt._compat.dtensor import FsdpUnit
from distopt.errors import CommunicationError
from distopt.plan import Wire
from distopt.plan.layout import align
from distopt.runtime.core.context import RankContext
from distopt.transport import Pending, Spans, Transport, complete


class _Pool:
    """Buffers that serve again once no tensor lies in them. It is for a CPU, where fresh pages are slow."""

    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        free = [one for one in self._storages if not storage.tensors_over(one)]
        fitting = [one for one in free if one.nbytes() >= numel * dtype.itemsize]
        if not fitting:
            self._storages = [one for one in self._storages if not any(one is small for small in free)]
            self._storages.append(torch.empty(numel, dtype=dtype, device="cpu").untyped_storage())
        chosen = min(fitting or self._storages[-1:], key=torch.UntypedStorage.nbytes)
        return torch.empty(0, dtype=dtype, device="cpu").set_(chosen, 0, (numel,), (1,))


class _Arrival(dist.Work):
    """FSDP waits for it when it needs the weights, so those that it prefetches travel beside backward."""

    def __init__(self, links: "FsdpLinks", pending: Pending) -> None:
        super().__init__()
        self._links, self._pending = links, pending

    def wait(self, timeout: Any = None) -> bool:
        pending, self._pending = self._pending, Pending()
        with self._links.fatal():
            pending.wait()
        return True


class _Comm:
    """What FSDP takes for a collective of its own."""

    is_distopts = True

    def __init__(self, links: "FsdpLinks", call: Any) -> None:
        self.allocate, self._call = links.allocate, call

    def __call__(self, **arguments: Any) -> Any:
        return self._call(**arguments)


class FsdpLinks:
    """Collective to make. Once the optimizer is closed, they pass everything on to torch."""

    def __init__(self, context: RankContext, units: Sequence[FsdpUnit]) -> None:
        self._context: RankContext | None = context
        self._transports: dict[Any, Transport] = {}
        self._wire: Wire = context.chain.policy.gradients
        self._pool = None if context.scratch.fresh_is_cheap else _Pool()
        self._sums: dict[Any, Any] = {}
        on_gloo, ranks = context.transport.group.backend == "gloo", context.control.group.ranks
        for unit in units if on_gloo or self._wire.to_owners else ():
            for group in unit.shard_groups():
                members = [ranks.index(rank) for rank in dist.get_process_group_ranks(group)]
                self._transports[group] = context.among(members, "FSDP")
            unit.communicate_by(_Comm(self, self._gather) if on_gloo else None, _Comm(self, self._reduce))
        context.on_close(self._close)

    def _close(self, together: bool) -> None:
        self._context, self._transports, self._pool, self._sums = None, {}, None, {}

    def release(self) -> None:
        self._pool = self._pool and _Pool()

    @contextlib.contextmanager
    def fatal(self) -> Iterator[None]:
        try:
            with self._context.waiting() if self._context else contextlib.nullcontext():
                yield
        except CommunicationError as error:
            if self._context is not None:
                self._context.fail(error)
            raise

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        if self._pool is None:
            return torch.empty(*size, dtype=dtype, device=device)
        with torch.inference_mode(False):
            return self._pool.take(math.prod(size), dtype)

    def _gather(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        if (transport := self._transports.get(group)) is None or not len(input_tensor):
            return all_gather_single(output_tensor, input_tensor, group=group, async_op=async_op)
        cuts = range(0, len(output_tensor) + 1, len(input_tensor))  # FSDP has put this rank's part in place.
        with self.fatal():
            arrival = _Arrival(self, transport.gather(output_tensor, cuts, "the weights that FSDP gathers"))
        return arrival if transport.overlaps else arrival.wait() and None

    def _reduce(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any) -> None:
        if (transport := self._transports.get(group)) is None or not len(output_tensor):
            reduce_scatter_single(output_tensor, input_tensor, op, group=group)
            return
        size, length, wire = transport.group.size, len(output_tensor), self._wire
        factor = 1 / size if op == dist.ReduceOp.AVG else 1.0
        if op == dist.ReduceOp.PREMUL_SUM:
            factor = float(op.__getstate__()[1])
        flat, out, width, sums = input_tensor, output_tensor, length, transport
        if wire.to_owners:  # Each rank's part has to begin a block.
            width = align(length, wire.alignment)
            flat = self.allocate([size * width], dtype=flat.dtype, device=flat.device)
            flat.view(size, width)[:, :length] = input_tensor.view(size, length)
            out = self.allocate([width], dtype=flat.dtype, device=flat.device)
            if (key := (transport, length, flat.dtype)) not in self._sums:
                spans = [(start, start + length) for start in range(0, len(flat), width)]
                self._sums[key] = wire.around(
                    transport, spans, len(flat), (flat.device, flat.dtype, flat.dtype)
                )
            sums = self._sums[key]
        cuts, what = range(0, len(flat) + 1, width), "the gradients that FSDP reduces"
        with self.fatal():
            complete(sums.summing(Spans.of(flat), cuts, [factor] * size, out, what))
        if out is not output_tensor:
            output_tensor.copy_(out[:length])
