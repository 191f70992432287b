"""One rank fetches the state, whatever the others are doing, or else gets an error."""

import copy
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import distopt
from distopt.runtime.core.shelf import Shelf
from tests.launch.commands import ENVIRONMENT, ROOT
from tests.ranks import close_pool, on_devices, on_ranks, rank, run
from tests.runtime.fetches import questions
from tests.runtime.oracle import FAST, FORWARD, MODES, Pair, everyones, loss_of
from tests.runtime.test_pending_reads import held_up
from tests.runtime.test_scaling import as_a_large_job, sockets
from tests.runtime.test_start_and_exit import free_port
from tests.runtime.test_state_edits import assert_saved_like, saved


def responders():
    return [thread for thread in threading.enumerate() if thread.name == "distopt responder"]


def drop(pair):
    del pair.optimizer, pair.original
    gc.collect()


def drop_in_a_cycle(pair):
    pair.optimizer.itself = pair.optimizer
    drop(pair)


def reset(pair):
    for entry in pair.optimizer.state.values():
        entry["exp_avg"].zero_()
    pair.optimizer.local_state_dict()


MEANWHILE = {
    "barrier": lambda pair: dist.barrier(),
    "collected": drop_in_a_cycle,
    "next step": lambda pair: pair.train(1, 2),
    "close": lambda pair: pair.optimizer.close(),
    "drop": drop,
    "load": lambda pair: pair.optimizer.load_state_dict(
        torch.optim.AdamW(pair.module.parameters()).state_dict()
    ),
    "reset": reset,
}


@on_devices(3)
@pytest.mark.parametrize("meanwhile", MEANWHILE)
@pytest.mark.parametrize("mode", ["stage1", "overlap", "forward"])
def test_a_slow_rank_saves_alone_while_the_others_go_on(meanwhile, mode):
    pair = Pair(MODES[mode], "adamw")
    pair.train(2)
    if rank() == 1:
        with questions(delay_s=0.01):
            assert_saved_like(pair.optimizer, pair.plain)
    MEANWHILE[meanwhile](pair)


@on_devices(2)
def test_a_fast_rank_gets_the_update_that_it_has_seen():
    pair = Pair(FORWARD, "adamw")
    with pytest.MonkeyPatch.context() as patch:
        if rank() == 1:
            held_up(patch)
        loss_of(pair.model, rank()).backward()
        pair.optimizer.step()
        pair.follow(loss_of(pair.reference, other) for other in range(2))
        if rank() == 0:
            assert_saved_like(pair.optimizer, pair.plain)
        time.sleep(0.2 * rank())
        pair.plain.state[pair.reference.first.weight]["exp_avg"].fill_(3)
        pair.optimizer.load_state_dict(pair.plain.state_dict())
        assert_saved_like(pair.optimizer, pair.plain)


@on_devices(3)
def test_a_reader_that_is_ahead_holds_up_no_other_ranks_fetch():
    pair = Pair(FAST | {"timeout_s": 20}, "adamw")
    pair.train(1)
    time.sleep(0.3 * (rank() > 0))
    pair.optimizer.load_state_dict(copy.deepcopy(pair.optimizer.state_dict()))
    if rank() == 0:
        assert_saved_like(pair.optimizer, pair.plain)
    pair.train(1, 1)


@on_devices(2)
def test_a_reader_may_be_many_loads_behind():
    pair = Pair(FAST, "adamw")
    pair.train(1)
    old = copy.deepcopy(pair.optimizer.state_dict())
    pair.train(1, 1)
    if rank() == 0:
        time.sleep(0.3)
        assert_saved_like(pair.optimizer, pair.plain)
    for _ in range(5):
        pair.optimizer.load_state_dict(old)
    dist.barrier()


@on_devices(2)
def test_a_state_dict_outlasts_its_optimizer_and_then_all_is_freed():
    before = responders()
    pair = Pair(FAST, "adamw")
    pair.train(2)
    state_dict = pair.optimizer.state_dict() if rank() == 0 else None
    (own,) = set(responders()) - set(before)
    drop(pair)
    dist.barrier()
    assert own.is_alive()
    dist.barrier()
    if rank() == 0:
        torch.testing.assert_close(saved(state_dict)["state"], saved(pair.plain.state_dict())["state"])
    del state_dict
    own.join(30)
    assert not own.is_alive()


@on_ranks(4)
def test_a_large_job_connects_all_ranks_only_when_one_asks():
    with as_a_large_job():
        pair = Pair(FAST, "adamw")
    pair.train(1)
    before = sockets()
    dist.barrier()
    if rank() in (1, 2):
        assert_saved_like(pair.optimizer, pair.plain)
    dist.barrier()
    assert len(sockets() - before) == 1


@on_ranks(2)
def test_a_forked_child_is_told_to_copy_first():
    pair = Pair(FAST, "adamw")
    pair.train(1)
    state_dict = pair.optimizer.state_dict()
    if not (child := os.fork()):
        try:
            saved(state_dict)
        except distopt.DistoptError as error:
            os._exit(7 if "before the fork" in str(error) else 1)
        os._exit(2)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert_saved_like(pair.optimizer, pair.plain)


def break_off(how, path):
    """Rank 2 stops in its third answer."""
    pair, answer, count = Pair(FAST | {"timeout_s": 4}, "adamw"), Shelf._find, iter(range(100))
    pair.train(1)
    processes = everyones(os.getpid())

    def stopping(*args):
        if next(count) == 2:
            os.kill(os.getpid(), how)
        return answer(*args)

    if rank() == 2:
        Shelf._find = stopping
    dist.barrier()
    if rank() != 0:
        while not path.with_suffix(".done").exists():
            time.sleep(0.05)
        return
    try:
        start, message = time.monotonic(), "did not answer" if how == signal.SIGSTOP else "broke|failed"
        with pytest.raises(distopt.CommunicationError, match=message):
            torch.save(pair.optimizer.state_dict(), path)
        assert time.monotonic() - start < 30
        with pytest.raises(RuntimeError):
            torch.load(path)
    finally:
        psutil.Process(processes[2]).kill() if how == signal.SIGSTOP else None
        path.with_suffix(".done").touch()


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_if_an_owner_dies_or_stalls_the_reader_raises_and_leaves_no_file_that_loads(how, tmp_path):
    run(3, lambda: break_off(how, tmp_path / "state.pt"), may_die=[2])
    close_pool(3, "cpu")


SCRIPT = """
import os, sys, time, torch, torch.distributed as dist, distopt

def main(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.Linear(40, 40)
    optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters()), "fast")
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    if rank == 1:
        %s
        return
    %s

if __name__ == "__main__":
    %s
"""
SAVES = "time.sleep(4); torch.save(optimizer.state_dict(), sys.argv[1])"
IN_A_THREAD = "__import__('threading').Timer(3, torch.save, (optimizer.state_dict(), sys.argv[1])).start()"
FORKED = "torch.multiprocessing.start_processes(main, nprocs=2, start_method='fork')"
OWN_PROCESS = "main(int(os.environ['RANK']))"


def start(tmp_path, parts, ranks="01"):
    (script := tmp_path / "train.py").write_text(SCRIPT % parts)
    job = os.environ | ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    command = [sys.executable, script, tmp_path / "state.pt"]
    processes = [
        subprocess.Popen(command, cwd=ROOT, env=job | {"RANK": index}, text=True, stderr=subprocess.PIPE)
        for index in ranks
    ]
    try:
        return [(process.communicate(timeout=90)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "saves", "launch"),
    [
        ("dist.destroy_process_group(); sys.exit(0)", SAVES, OWN_PROCESS),
        ("pass", SAVES, FORKED),
        ("pass", IN_A_THREAD, FORKED),
        ("with __import__('contextlib').suppress(SystemExit): sys.exit(2)", SAVES, OWN_PROCESS),
        ("for one in distopt.transport.leaving._servers: one.timeout_s = 0.1", SAVES, OWN_PROCESS),
    ],
    ids=["own process", "forked", "in a thread", "after a caught exit", "past the timeout"],
)
def test_a_rank_past_the_end_of_its_script_still_serves(ending, saves, launch, tmp_path):
    results = start(tmp_path, (ending, saves, launch), "01" if launch == OWN_PROCESS else "0")
    for errors, status in results:
        assert not status and (not errors or ("timeout_s" in ending and "stays for a rank" in errors)), errors
    moment = torch.load(tmp_path / "state.pt", weights_only=True)["state"][0]["exp_avg"]
    torch.testing.assert_close(moment, torch.full((40, 40), 0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "other", "error"),
    [
        ("raise ValueError", SAVES, "CommunicationError"),
        ("sys.exit(1)", SAVES, "CommunicationError"),
        ("raise SystemExit(1)", "dist.barrier()", "RuntimeError"),
    ],
    ids=["exception", "status", "unseen status"],
)
def test_a_rank_that_fails_holds_nobody_up(ending, other, error, tmp_path):
    (errors, first), (_, second) = start(tmp_path, (ending, other, OWN_PROCESS))
    assert (first, second) == (1, 1) and error in errors, errors
