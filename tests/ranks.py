"""Runs the body of a test on real processes over Gloo, in a warm pool of workers per world size."""

import atexit
import contextlib
import functools
import gc
import inspect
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

from distopt.runtime.backward import conveyor
from distopt.runtime.buckets import pack
from distopt.runtime.core.context import RankContext
from distopt.runtime.step import updates
from distopt.transport import p2p, shared
from tests import simulated

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "distopt.wrapping"])
_pools = {}
TIMEOUT_S = 150
# Test models are tiny. These send their larger tensors the way of a real model's, and `p2p` as between hosts.
_TINY_SIZES = {
    (pack, "LOOSE_NUMEL"): 200,
    (shared, "BUCKET_BYTES"): 1,
    (p2p, "CHUNK_BYTES"): 1024,
    (updates, "TASK_BYTES"): 1,
    (conveyor, "ON_A_LINK"): conveyor.Lead(3, 8192),
    (RankContext, "over_a_link"): property(lambda self: self.worker.threaded and self.transport.overlaps),
}
_REAL_SIZES = {place: getattr(*place) for place in _TINY_SIZES}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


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


def _serve(index, size, store, pipe, on_simulated):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
    torch.set_num_threads(1)
    if on_simulated:
        simulated.install()
    if size > 1:
        timeout = timedelta(seconds=TIMEOUT_S)
        dist.init_process_group("gloo", f"file://{store}", rank=index, world_size=size, timeout=timeout)
    _set_sizes(_TINY_SIZES)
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
        pipe.send_bytes(cloudpickle.dumps(reply))
        call = None
        gc.collect()
        if len(sys.modules) > modules + 200:  # Or every later collection would go through a whole framework.
            modules = len(sys.modules)
            gc.freeze()


class Pool:
    def __init__(self, size, on_simulated=False):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for index in range(size):
            ours, theirs = _context.Pipe()
            arguments = (index, size, f"{self.folder.name}/store", theirs, on_simulated)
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


def run(size, task, may_die=(), on_simulated=False):
    """The results of `task()` on each of `size` ranks. One rank runs without a process group."""
    pool = _pools.pop((size, on_simulated), None) or Pool(size, on_simulated)
    replies = None
    try:
        replies = pool.run(task)
    finally:
        if replies and all(status == "ok" for status, _ in replies):
            _pools[size, on_simulated] = pool
        else:
            pool.close()
    problems = [
        f"--- rank {index} {status}\n{value or ''}"
        for index, (status, value) in enumerate(replies)
        if status != "ok" and not (status == "died" and index in may_die)
    ]
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
    return [value for _, value in replies]


def on_ranks(*sizes):
    """Run the test's body on every rank, once for each world size."""

    def decorate(body):
        @functools.wraps(body)
        def test(size, **arguments):
            run(size, functools.partial(body, **arguments))

        return with_argument(test, "size", sizes, ids=lambda size: f"{size}ranks")

    return decorate


def with_argument(test, name, values, ids=None):
    """Parametrize a wrapper by an argument that the function which it wraps does not have."""
    signature = inspect.signature(test)
    extra = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
    test.__signature__ = signature.replace(parameters=[*signature.parameters.values(), extra])
    return pytest.mark.parametrize(name, values, ids=ids)(test)


@atexit.register
def _close_pools():
    for pool in _pools.values():
        pool.close()
