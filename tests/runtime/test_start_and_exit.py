"""How a job with accelerators connects, and how a rank leaves it."""

import os
import socket
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import distopt
from distopt.demo.launcher import run_on_ranks
from distopt.runtime.core import worker
from tests import simulated
from tests.launch.commands import ENVIRONMENT, ROOT
from tests.launch.test_step_benchmark import load
from tests.ranks import on_ranks, on_simulated, rank
from tests.runtime.oracle import MODES, STAGE_2, Pair, bits, build, loss_of
from tests.runtime.test_simulated import pair_in
from tests.simulated import backend

CAUSES = [
    dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected : rank 0 and rank 1"),
    torch.OutOfMemoryError("CUDA error: out of memory"),
    dist.DistNetworkError("connect: Connection refused"),
]


@on_simulated(2)
@pytest.mark.parametrize("cause", CAUSES, ids=lambda cause: type(cause).__name__)
@pytest.mark.parametrize("when", ["__init__", "allreduce"], ids=["making the group", "its first collective"])
def test_a_failure_to_connect_quotes_its_cause_and_wrap_can_be_called_again(cause, when):
    def fail(*_):
        raise cause

    with pytest.MonkeyPatch.context() as patch, pytest.raises(distopt.CommunicationError) as raised:
        patch.setattr(backend.Backend, when, fail)
        pair_in(STAGE_2)
    assert f"over simccl: {cause}" in str(raised.value) and "broke" not in str(raised.value)
    pair = pair_in(STAGE_2)
    pair.train(1)
    pair.optimizer.close()


@on_simulated(2, 4)
@pytest.mark.parametrize("strategy", ["data_parallel", "sharded", "fast", "slow_link"])
def test_all_ranks_start_from_the_first_ranks_weights(strategy):
    model = build(seed=rank())
    optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters()), strategy)
    assert bits(model) == bits(build(seed=0))
    optimizer.close()


@on_ranks(2)
def test_gloos_own_words_are_quoted_too():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "missing0")
        with pytest.raises(
            distopt.CommunicationError, match=r"(?s)over gloo: .*missing0.*GLOO_SOCKET_IFNAME"
        ):
            Pair()
    Pair().train(1)


@on_simulated(4)
def test_every_communicator_has_the_users_options():
    options = backend.Options(is_high_priority_stream=True, config={"max_ctas": 4})
    group = dist.new_group(backend=backend.NAME, pg_options=options)
    pair = Pair({"sharded": {"group_size": 2}}, process_group=group)
    transport = pair.optimizer._engine.context.transport
    for part in (transport.whole, transport.within, transport.across):
        assert part.group.handle.options == options and part.group.handle.options is not options
    pair.train(1)
    pair.optimizer.close()
    dist.destroy_process_group(group)


@on_simulated(2)
def test_after_an_exception_close_aborts_without_waiting_for_a_device_that_never_finishes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "_PATIENCE_S", 0.01)
        pair = pair_in({"sharded": True})
        pair.train(1)
        waits, abort = [simulated.device.host_waits()], backend.Backend.abort
        patch.setattr(
            backend.Backend, "abort", lambda self: (waits.append(simulated.device.host_waits()), abort(self))
        )
        try:
            raise ValueError("bad batch")
        except ValueError:
            pair.optimizer.close()
        assert len(waits) == 2 and waits[0] == waits[1]


SCRIPT = """
import os, sys, torch, distopt
from tests import simulated
simulated.install()
model = torch.nn.Linear(4, 4).to("sim")
optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters()), {"sharded": True, "timeout_s": 3600})

def step():
    model(torch.ones(4, device="sim")).sum().backward()
    optimizer.step()

step()
if os.environ["RANK"] == "1":
    %s
sys.stdin.read()  # It is busy with something else until the test lets it go on.
%s
"""
ENDINGS = {
    "uncaught": "raise ValueError('bad batch')",
    "closed on the way": "try: raise ValueError('bad batch')\n    finally: optimizer.close()",
    "sys.exit": "sys.exit('bad batch')",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@pytest.fixture
def start_ranks():
    started = []

    def start(on_rank_1, afterwards):
        simulated.device.build()
        job = os.environ | ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        for index in "01":
            command, env = [sys.executable, "-c", SCRIPT % (on_rank_1, afterwards)], job | {"RANK": index}
            started.append(
                subprocess.Popen(command, cwd=ROOT, env=env | {"WORLD_SIZE": "2"}, text=True, **pipes)
            )
        return started

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_rank_that_fails_exits_without_the_others_which_then_raise(ending, start_ranks):
    other, failing = start_ranks(ENDINGS[ending], "step()")
    errors = failing.communicate(timeout=90)[1]
    assert failing.returncode == 1 and "bad batch" in errors and other.poll() is None, errors
    errors = other.communicate(timeout=60)[1]
    assert other.returncode == 1 and "CommunicationError" in errors, errors


@pytest.mark.slow
def test_a_job_that_ends_well_exits_quietly(start_ranks):
    processes = start_ranks("pass", "step()")
    for process in processes:
        process.stdin.close()
        process.stdin = None
    assert [(process.communicate(timeout=90)[1], process.returncode) for process in processes] == [
        ("", 0)
    ] * 2


def train_on_two_hosts():
    """The name of the machine leads to no interface of the two namespaces, or only to loopback."""
    network = load("network")
    network.become_two_hosts(network.Link())
    dist.barrier()
    dist.destroy_process_group()
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ.update(MASTER_ADDR="192.0.2.1", MASTER_PORT="29500", TORCHELASTIC_USE_AGENT_STORE="False")
    pair = Pair(STAGE_2 | {"timeout_s": 20})
    pair.train(2)
    pair.optimizer.close()
    return "GLOO_SOCKET_IFNAME" in os.environ


@pytest.mark.slow
def test_where_the_hosts_name_is_no_use_gloo_takes_the_interface_towards_the_master(monkeypatch):
    if obstacle := load("network").obstacle():
        pytest.skip(obstacle)
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # So that it is restored afterwards.
    assert run_on_ranks(2, train_on_two_hosts) == [False, False]


@on_simulated(2)
@pytest.mark.parametrize("mode", MODES)
def test_a_dropped_optimizer_leaves_whole_weights_however_late_the_device_is(mode):
    pair, run = Pair(MODES[mode]), backend.Backend._run

    def late(*args):
        time.sleep(0.05)
        run(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend.Backend, "_run", late)
        loss_of(pair.model, 0, rank()).backward()
        pair.optimizer.step()
        del pair.optimizer, pair.original
    pair.follow(loss_of(pair.reference, 0, other) for other in range(2))
    pair.check()
