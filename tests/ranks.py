"""Runs the body of a test on real processes, in a warm pool of workers for each world size and place."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import inspect
import io
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import cloudpickle
import pytest
import torch
import torch.distributed as dist

from distopt import wrapping
from distopt._compat.dtensor import local_tensor
from distopt.plan import flow
from distopt.runtime import Engine
from distopt.runtime.backward import conveyor
from distopt.runtime.buckets import pack
from distopt.runtime.core import context as rank_context
from distopt.runtime.core.context import RankContext
from distopt.runtime.step import updates
from distopt.transport import p2p, shared
from tests import old_torch, places, simulated
from tests.places import CPU, CUDA, CUDA_GLOO, LIKE_NCCL, SIMULATED, SIMULATED_GLOO

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "distopt.wrapping"])
_pools = {}
TIMEOUT_S = 150
# Test models are tiny. These send their larger tensors the way of a real model's, and `p2p` as between hosts.
_TINY_SIZES = {
    (pack, "LOOSE_NUMEL"): 200,
    (shared, "BUCKET_BYTES"): 1,
    (p2p, "CHUNK_BYTES"): 1024,
    (flow, "LANES_SHARE"): 1,
    (updates, "TASK_BYTES"): 1,
    (conveyor, "ON_A_LINK"): conveyor.Lead(3, 8192),
    (RankContext, "over_a_link"): property(lambda self: self.worker.threaded and self.transport.overlaps),
}
_REAL_SIZES = {place: getattr(*place) for place in _TINY_SIZES}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def on_the_cpu():
    return places.own_device().type == "cpu"


def ranks_per_host():
    """As a framework is told. It wants a GPU for each of a host's ranks."""
    return world() if on_the_cpu() or world() <= places.cards() else 1


def _set_sizes(sizes):
    for place, value in sizes.items():
        setattr(*place, value)


@contextlib.contextmanager
def real_message_sizes():
    """On a rank of the pool."""
    _set_sizes(_REAL_SIZES)
    try:
        yield
    finally:
        _set_sizes(_TINY_SIZES)


def _starting_apart(context, inventory, *others):
    """As if only the first rank had loaded the weights. `wrap` has accepted the model when this is called."""
    spoiled = [
        (tensor, tensor.detach().clone())
        for spread, named in inventory.replicated().items()
        if context.rank != (spread.parts[context.rank] if spread else 0)
        for tensor in map(local_tensor, named.values())
        if _is_own_and_plain(tensor)
    ]
    for tensor, value in spoiled:
        tensor.data.copy_(context.rank - value)
    try:
        return Engine(context, inventory, *others)
    except BaseException:
        for tensor, value in spoiled:
            tensor.data.copy_(value)
        raise


def _is_own_and_plain(tensor):
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_floating_point()
    return plain and not (tensor.is_cpu and tensor.is_shared())


def _without_races(task):
    simulated.device.take_problems()
    result = task()
    problems = simulated.device.take_problems()
    assert not problems, "\n".join(problems)
    return result


class _Reply(cloudpickle.Pickler):
    """Its tensors arrive on the CPU, since the test's own process has no accelerator."""

    @classmethod
    def of(cls, value):
        cls(data := io.BytesIO()).dump(value)
        return data.getvalue()

    def reducer_override(self, value):
        if type(value) is torch.Tensor and not (value.is_cpu or value.is_meta):
            return value.detach().cpu().__reduce_ex__(2)
        return super().reducer_override(value)


def _measure_coverage():
    """If DISTOPT_COVERAGE names a file, each rank writes the lines that it has run to one beside that."""
    if not (path := os.environ.get("DISTOPT_COVERAGE")):
        return None
    import coverage

    torch.autograd.set_multithreading_enabled(False)  # It would not see autograd's own threads.
    measuring = coverage.Coverage(path, data_suffix=True, include="*/distopt/*", config_file=False)
    measuring.start()
    return measuring


def _serve(index, size, store, pipe, place):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
    torch.set_num_threads(1)
    faulthandler.enable()
    backend = places.enter(place, index, size)
    if size > 1:
        timeout = timedelta(seconds=TIMEOUT_S)
        dist.init_process_group(backend, f"file://{store}", rank=index, world_size=size, timeout=timeout)
    old_torch.mend()
    wrapping.Engine = _starting_apart
    rank_context.GRACE_S = 0.2 if place == CUDA else 0  # Tests drop many optimizers.
    _set_sizes(_TINY_SIZES)
    measuring = _measure_coverage()
    gc.freeze()
    modules = len(sys.modules)
    while True:
        try:
            task = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        try:
            with warnings.catch_warnings():
                call, filters = cloudpickle.loads(task)
                warnings.resetwarnings()
                warnings.filters[:] = filters
                reply = ("ok", call())
        except BaseException:
            reply = ("failed", traceback.format_exc())
        if measuring:
            measuring.save()
        pipe.send_bytes(_Reply.of(reply))
        call = None
        gc.collect()
        if len(sys.modules) > modules + 200:  # Or every later collection would go through a whole framework.
            modules = len(sys.modules)
            gc.freeze()


class Pool:
    def __init__(self, size, place=CPU):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for index in range(size):
            ours, theirs = _context.Pipe()
            arguments = (index, size, f"{self.folder.name}/store", theirs, place)
            self.processes.append(_context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, task):
        """Each rank's ("ok", result), ("failed", traceback), ("died", None) or ("hung", None)."""
        for pipe in self.pipes:
            pipe.send_bytes(cloudpickle.dumps((task, warnings.filters)))  # Warnings are errors there too.
        replies, deadline = {}, time.monotonic() + TIMEOUT_S
        while waiting := [pipe for pipe in self.pipes if pipe not in replies]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                break
            for pipe in ready:
                try:
                    replies[pipe] = cloudpickle.loads(pipe.recv_bytes())
                except EOFError:
                    replies[pipe] = ("died", None)
                if replies[pipe][0] == "failed":
                    deadline = min(deadline, time.monotonic() + 2)  # The others may be waiting for it.
        return [replies.get(pipe, ("hung", None)) for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def run(size, task, may_die=(), on=CPU):
    """The results of `task()` on each of `size` ranks. One rank runs without a process group.

    On the simulated device, a race between streams on any rank fails the test.
    """
    if (on := places.resolved(on)) in (SIMULATED, SIMULATED_GLOO):
        simulated.device.build()
        task = functools.partial(_without_races, task)
    for key in [key for key in _pools if key[1] != on and (size, on) not in _pools]:
        close_pool(*key)  # The tests are sorted by place.
    pool = _pools.pop((size, on), None) or Pool(size, on)
    replies = None
    try:
        replies = pool.run(task)
    finally:
        if replies and all(status == "ok" for status, _ in replies):
            _pools[size, on] = pool
        else:
            pool.close()
    problems = [
        f"--- rank {index} {status}\n{value or ''}"
        for index, (status, value) in enumerate(replies)
        if status != "ok" and not (status == "died" and index in may_die)
    ]
    moves_storages = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
    if not moves_storages and any("or use torch 2.13 or newer" in problem for problem in problems):
        pytest.skip("this torch cannot move a storage on an accelerator")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
    return [value for _, value in replies]


def on_ranks(*sizes, at=None):
    """Run the test's body on every rank, once for each world size, on the CPU or `at` each of some places."""

    def decorate(body):
        @functools.wraps(body)
        def test(size, on=CPU, **arguments):
            run(size, functools.partial(body, **arguments), on=on)

        with_argument(test, "size", sizes, ids=lambda size: f"{size}ranks")
        return test if at is None else with_argument(test, "on", list(map(places.case, at)))

    return decorate


ACCELERATORS = [SIMULATED, *[CUDA] * bool(places.cards())]
OVER_GLOO = [SIMULATED_GLOO, *[CUDA_GLOO] * bool(places.cards())]
DEVICES = [CPU, *ACCELERATORS]
REAL_DEVICES = [CPU, *[CUDA] * torch.cuda.is_available()]
each_real_device = pytest.mark.parametrize("on", list(map(places.case, REAL_DEVICES)))
each_device = pytest.mark.parametrize("on", list(map(places.case, DEVICES)))
each_place = pytest.mark.parametrize("on", list(map(places.case, [*DEVICES, LIKE_NCCL])))
"""For a test that calls `run` itself."""


def on_devices(*sizes, also=()):
    """As `on_ranks`, on the CPU, on the simulated device, and on CUDA where there is one."""
    return on_ranks(*sizes, at=[*DEVICES, *also])


def on_sparse_devices(*sizes):
    """The simulated device has no sparse tensors, so the CPU takes the accelerator's way in its place."""
    return on_ranks(*sizes, at=[*REAL_DEVICES, LIKE_NCCL])


def on_real_devices(*sizes):
    """For the frameworks, which do not know the simulated device."""
    return on_ranks(*sizes, at=REAL_DEVICES)


def on_accelerators(*sizes, also=()):
    return on_ranks(*sizes, at=[*ACCELERATORS, *also])


def on_simulated(*sizes):
    """For a test that needs the simulated device's counters or its back end."""
    return on_ranks(*sizes, at=[SIMULATED])


def with_argument(test, name, values, ids=None):
    """Parametrize a wrapper by an argument that the function which it wraps does not have."""
    signature = inspect.signature(test)
    extra = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
    test.__signature__ = signature.replace(parameters=[*signature.parameters.values(), extra])
    return pytest.mark.parametrize(name, values, ids=ids)(test)


def close_pool(size, on):
    if pool := _pools.pop((size, on), None):
        pool.close()


@atexit.register
def _close_pools():
    for pool in _pools.values():
        pool.close()
