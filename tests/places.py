"""Where the ranks of a test run. A pool of ranks has one place for life."""

import functools
import os
from dataclasses import replace

import pytest
import torch

from distopt.meta.overlap import Overlap
from distopt.runtime.core import context, tensors
from distopt.runtime.setup import cluster, planner
from distopt.transport.collective import Collective
from tests import simulated
from tests.simulated import staging

CPU = "cpu"
LIKE_NCCL = "like-nccl"
"""CPU tensors over Gloo's own collectives, but with the choices that distopt makes for a GPU and NCCL."""
SIMULATED = "simulated"
"""The simulated device, and its imitation of NCCL."""
SIMULATED_GLOO = "simulated-gloo"
"""The same device over Gloo, as when ranks share a GPU."""
CUDA = "cuda"
"""GPUs and NCCL. With too few GPUs, the ranks share the first."""
CUDA_GLOO = "cuda-gloo"
"""The same over Gloo."""
_STAND_INS = {CUDA: SIMULATED, CUDA_GLOO: SIMULATED_GLOO}

REHEARSING = "DISTOPT_REHEARSAL" in os.environ
"""The simulated device stands in for a machine with one GPU."""

_here = CPU, torch.device("cpu")


def place():
    return _here[0]


def own_device():
    return _here[1]


def is_simulated():
    return place() in (SIMULATED, SIMULATED_GLOO)


@functools.cache
def cards():
    return 1 if REHEARSING else torch.cuda.device_count()


def case(name):
    """A place as an argument of a test."""
    return pytest.param(name, marks=[pytest.mark.gpu] if name in _STAND_INS else [])


def resolved(name):
    if name == CUDA and os.environ.get("DISTOPT_GPU_BACKEND") == "gloo":
        name = CUDA_GLOO
    return _STAND_INS.get(name, name) if REHEARSING else name


def enter(name, rank, size):
    """Make it the place of this process. Returns the back end for its default group."""
    global _here
    if name in (CUDA, CUDA_GLOO):
        _here = CUDA, torch.device("cuda", rank if size <= cards() else 0)
        torch.cuda.set_device(own_device())
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        if size > cards():  # NCCL takes one rank for each GPU of a host, so each rank is a host of its own.
            os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_NET": "Socket"}
        return "cpu:gloo,cuda:nccl" if name == CUDA else "gloo"
    if name in (SIMULATED, SIMULATED_GLOO):
        simulated.install()
        _here = name, torch.device(simulated.device.NAME, 0)
        if name == SIMULATED_GLOO:
            _choose_gloo()
        return simulated.backend.NAME
    if name == LIKE_NCCL:
        _here = name, torch.device("cpu")
        _choose_as_for_nccl()
    return "gloo"


def _choose_gloo():
    find = cluster.find_team
    cluster.find_team = lambda *args: replace(find(*args), backend="gloo", options=None)
    staging.install()


def _choose_as_for_nccl():
    fit, connect = Overlap.fit, Collective.__init__

    def overlapping(self, group):
        connect(self, group)
        self.overlaps = True

    context.has_thread = planner.has_thread = lambda device, backend: False
    planner.choose = lambda *_: "collective"
    tensors.caches_memory = lambda device: True
    Collective.__init__ = overlapping
    Overlap.fit = lambda self, policy, hardware: fit(self, policy, hardware._replace(on_cpu=False))
