"""A back end for the simulated device, with NCCL's rules for streams. Its data travels over Gloo.

The device runs one kernel at a time. So ranks that launch the collectives of two groups in different orders
hang, as they may on a GPU, until a group's timeout. Like "cpu:gloo,cuda:nccl", it also takes CPU tensors.
"""

import collections
import contextlib
import functools
import threading
from dataclasses import dataclass, field
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from distopt.transport import collective
from tests.simulated import device

NAME = "simccl"
_ABORT_WITHIN_S = 30
launched = []
"""This process's collectives, of all groups."""


class Launch(NamedTuple):
    group: str
    collective: str
    numel: int


@dataclass
class Options:
    """Has the members of `ProcessGroupNCCL.Options` that users set."""

    is_high_priority_stream: bool = False
    config: dict = field(default_factory=dict)


class Work(dist.Work):
    def __init__(self, event, tensors):
        super().__init__()
        self.event, self.tensors = event, tensors  # As torch does, it keeps them alive until the wait.

    def wait(self, timeout=None):
        torch.accelerator.current_stream().wait_event(self.event)
        self.tensors = None
        return True

    def get_future(self):
        future, written = torch.futures.Future(), self.tensors[1]
        self.wait()
        future.set_result(written)
        return future


class Staged(dist.Work):
    """A message between two ranks. It passes through the host, since a kernel that waited would stop all."""

    def __init__(self, finish):
        super().__init__()
        self.finish = finish

    def wait(self, timeout=None):
        finish, self.finish = self.finish, lambda: None
        finish()
        return True


def _or_on_host(name):
    """CPU tensors go to Gloo's method of that name, and past the device."""

    def decorate(method):
        @functools.wraps(method)
        def either(self, *args, **options):
            on_host = tree_leaves(args)[0].is_cpu
            return getattr(self.host, name)(*args, *options.values()) if on_host else method(self, *args)

        return either

    return decorate


class Backend(dist.ProcessGroup):
    supports_splitting = False
    _device_types = (torch.device("cpu"),)

    def __init__(self, place, options):
        super().__init__(place.group_rank, place.group_size)
        self.place = place
        self.gloo = dist.ProcessGroupGloo(place.store, place.group_rank, place.group_size, place.timeout)
        self.options, self.stream = options or Options(), torch.Stream(device.NAME)
        self.name, self.unfinished, self.aborted = None, [], threading.Event()
        self.messages = collections.deque(maxlen=1000)

    @functools.cached_property
    def host(self):
        place = self.place
        store = dist.PrefixStore("host", place.store)
        return dist.ProcessGroupGloo(store, place.group_rank, place.group_size, place.timeout)

    def barrier(self, opts=None):
        return self.host.barrier()

    def gather(self, *args):
        return self.host.gather(*args)

    def gather_single(self, *args):
        return self.host.gather_single(*args)

    def scatter(self, *args):
        return self.host.scatter(*args)

    def send(self, tensors, peer, tag):
        self.messages.append(self.host.send([tensors[0].detach().cpu().contiguous()], peer, tag))
        self.messages.append(work := Staged(lambda: None))
        return work

    def recv(self, tensors, peer, tag):
        message = self.host.recv([room := torch.empty_like(tensors[0], device="cpu").contiguous()], peer, tag)
        self.messages.append(work := Staged(lambda: (message.wait(), tensors[0].data.copy_(room))))
        return work

    def _launch(self, collective, reads, writes, run):
        launched.append(Launch(self.name, collective, max(tensor.numel() for tensor in (*reads, *writes))))
        self.stream.wait_event(torch.accelerator.current_stream().record_event())
        with self.stream:
            device.launch_collective(collective, reads, writes, functools.partial(self._run, run))
        work = Work(self.stream.record_event(), (reads, writes))
        # torch's C++ code, such as DDP's, keeps only the base class of a Python object alive.
        self.unfinished = [*(other for other in self.unfinished if other.tensors), work]
        return work

    def _run(self, run, reads, writes):
        """NCCL does not notice a peer that has given up. Its kernel hangs until this rank aborts too."""
        try:
            run(reads, writes)
        except RuntimeError:
            if not self.aborted.wait(_ABORT_WITHIN_S):
                raise

    def _summed(self, tensor, op):
        options, total, mean = dist.AllreduceOptions(), tensor.clone(), op == dist.ReduceOp.AVG
        options.reduceOp = dist.ReduceOp.SUM if mean else op
        self.gloo.allreduce([total], options).wait()
        return total / self.size() if mean else total

    def _gathered(self, tensor):
        parts = [torch.empty_like(tensor).view(torch.uint8) for _ in range(self.size())]
        self.gloo.allgather([parts], [tensor.view(torch.uint8)]).wait()
        return [part.view(tensor.dtype) for part in parts]

    @_or_on_host("allreduce")
    def allreduce(self, tensors, options):
        op = dist.ReduceOp(options.reduceOp.op)
        return self._launch("all_reduce", [], tensors, lambda _, own: own[0].copy_(self._summed(own[0], op)))

    def reduce(self, tensors, options):
        is_root, op = options.rootRank == self.rank(), dist.ReduceOp(options.reduceOp.op)

        def run(reads, writes):
            total = self._summed(reads[0], op)
            for result in writes:
                result.copy_(total)

        return self._launch("reduce", tensors, tensors if is_root else [], run)

    @_or_on_host("broadcast")
    def broadcast(self, tensors, options):
        root = options.rootRank

        def run(reads, writes):
            self.gloo.broadcast([*reads, *writes][0].view(torch.uint8), root).wait()

        return self._launch("broadcast", *((tensors, []) if root == self.rank() else ([], tensors)), run)

    def reduce_scatter_single(self, result, whole, options):
        assert whole.numel() == self.size() * result.numel() and whole.dtype == result.dtype
        op = dist.ReduceOp(options.reduceOp.op)

        def run(reads, writes):
            writes[0].copy_(self._summed(reads[0], op).view(self.size(), -1)[self.rank()])

        return self._launch("reduce_scatter", [whole], [result], run)

    @_or_on_host("_allgather_base")
    def all_gather_single(self, whole, own, options):
        assert whole.numel() == self.size() * own.numel() and whole.dtype == own.dtype

        def run(reads, writes):
            writes[0].copy_(torch.cat(self._gathered(reads[0])))

        return self._launch("all_gather", [own], [whole], run)

    def all_to_all_single(self, result, whole, received, sent, options):
        def run(reads, writes):
            self.gloo.alltoall_base(
                writes[0].view(result.shape), reads[0].view(whole.shape), received, sent
            ).wait()

        return self._launch("all_to_all", [whole], [result], run)

    @_or_on_host("allgather")
    def allgather(self, results, tensors, options):
        def run(reads, writes):
            for result, part in zip(writes, self._gathered(reads[0]), strict=True):
                result.copy_(part)

        return self._launch("all_gather", tensors, results[0], run)

    def all_gather_single_coalesced(self, wholes, owns, options):
        """DTensors use this, for one tensor at a time."""
        return self.all_gather_single(*wholes, *owns, options)

    def reduce_scatter_single_coalesced(self, results, wholes, options):
        return self.reduce_scatter_single(*results, *wholes, options)

    # Their names before torch 2.13.
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    _reduce_scatter_base, _allgather_base = reduce_scatter_single, all_gather_single

    def abort(self):
        """Gloo closes its connections when a receive times out."""
        self.aborted.set()
        for peer in set(range(self.size())) - {self.rank()}:
            with contextlib.suppress(RuntimeError):
                self.gloo.recv([torch.empty(1)], peer, 99).wait(timedelta(milliseconds=1))

    def shutdown(self):
        """As with NCCL on one host, this waits for all ranks, unless the group has been aborted."""
        torch.accelerator.synchronize()
        if not self.aborted.is_set():
            self._run(lambda *_: self.gloo.barrier().wait(), [], [])

    def _get_backend(self, device):
        return self

    def getBackendName(self):
        return NAME

    def _set_group_name(self, name):
        self.name = name

    def _set_group_desc(self, description):
        pass

    @property
    def group_name(self):
        return self.name


def register():
    # From 2.15, torch would attach its flight recorder, which asks for more than a group in Python has.
    getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set()).add(NAME)
    collective.AVERAGING.add(NAME)
    dist.Backend.register_backend(NAME, Backend, extended_api=True, devices=[device.NAME])
