"""Signals, lone savers, inference mode, and a last save that fails."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
import torch

import distopt
from distopt.checkpoint.contents import Contents
from distopt.checkpoint.manifest import read_manifest
from distopt.runtime.backward.coordinator import Coordinator
from distopt.runtime.step.stepper import Stepper
from tests.launch.commands import ENVIRONMENT, ROOT, python
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import MODES, OVERLAP, Pair, bits, build, everyones, loss_of
from tests.runtime.test_any_optimizer import UNKNOWN

modes = pytest.mark.parametrize("mode", MODES)


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def step(pair, index):
    loss_of(pair.model, index, rank()).backward()
    pair.optimizer.step()
    pair.optimizer.zero_grad()


@on_ranks(2)
@modes
def test_a_handler_that_interrupts_distopt_cannot_save_and_training_goes_on(mode, tmp_path):
    pair, refusals = Pair(MODES[mode], "adamw"), []
    good, optimizer = distopt.save(tmp_path, pair.module, pair.optimizer), pair.optimizer
    save = partial(distopt.save, tmp_path, pair.module, optimizer, keep=1)

    def handler(number, frame):
        for call in (save, optimizer.consolidate_state_dict, optimizer.state_dict):
            with pytest.raises(distopt.CheckpointError, match=r"signal handler.*request_stop\(\)"):
                call()
        refusals.append(number)

    def interrupted(method):
        return lambda *args: (signal.raise_signal(signal.SIGUSR1) if rank() else None) or method(*args)

    with handling(handler), pytest.MonkeyPatch.context() as patch:
        for owner, name in ((Stepper, "update"), (Coordinator, "end_reduction"), (Contents, "gather")):
            patch.setattr(owner, name, interrupted(getattr(owner, name)))
        pair.train(2)
        assert distopt.latest(tmp_path) == good
        assert save() != good
    assert len(refusals) == 5 * rank()


@on_ranks(2)
def test_a_handler_that_finds_the_ranks_in_different_calls_saves_nothing(tmp_path):
    pair = Pair(MODES["stage2"], "adamw")
    with (
        handling(lambda *_: distopt.save(tmp_path, pair.module, pair.optimizer)),
        pytest.raises(distopt.DistoptError, match="not in the same call"),
    ):
        signal.raise_signal(signal.SIGUSR1) if rank() else step(pair, 0)
    assert distopt.latest(tmp_path) is None


@on_ranks(2)
def test_a_stage_of_the_users_may_take_the_state_after_an_update():
    @distopt.register_stage("saver")
    class Saver:
        def after_update(self, model, update_count):
            assert pair.optimizer.state_dict()["distopt"]["update_count"] == update_count

    pair = Pair({"saver": True})
    pair.train(2)


@on_ranks(2)
def test_nor_can_a_hook_in_backward(tmp_path):
    pair, tried = Pair(OVERLAP, "adamw"), []

    def attempt(_):
        for call in (partial(distopt.save, tmp_path, pair.module, pair.optimizer), pair.optimizer.state_dict):
            with pytest.raises(distopt.CheckpointError, match="during backward"):
                call()
            tried.append(call)

    with pair.module.first.weight.register_hook(attempt):
        pair.train(1)
    assert len(tried) == 2 and distopt.latest(tmp_path) is None


@on_ranks(3)
@pytest.mark.parametrize(
    "strategy", [*MODES.values(), {"accumulate": {"steps": 3}}], ids=[*MODES, "accumulate"]
)
def test_a_request_on_one_rank_reaches_all_at_the_end_of_one_update(strategy):
    pair, heard = Pair(strategy), []
    for index in range(9):
        if (index, rank()) == (3, 1):
            pair.optimizer.request_stop()
        step(pair, index)
        heard += [index] * pair.optimizer.last_step.stop_requested
    assert heard == [5 if "accumulate" in strategy else 3]


@on_ranks(2)
def test_a_request_that_comes_while_another_is_being_reported_is_not_lost():
    pair, heard = Pair(OVERLAP), []
    pair.optimizer.request_stop()
    with pair.module.first.weight.register_hook(lambda _: pair.optimizer.request_stop()):
        step(pair, 0)
    for index in range(3):
        heard.append(pair.optimizer.last_step.stop_requested)
        step(pair, index)
    assert heard == [True, True, False]


@on_ranks(2)
@pytest.mark.parametrize("transport", ["shared_memory", "p2p"])
@pytest.mark.parametrize("mode", ["plain", "stage2", "overlap", "forward"])
def test_signals_at_random_moments_give_only_whole_checkpoints(mode, transport, tmp_path):
    """25 signals here, and 200 over all cases."""
    pair, pick = Pair(MODES[mode] | {"transport": transport}, "adamw"), random.Random(f"{mode} {transport}")
    pids, handled, history, saved = everyones(os.getpid()), [], [], []

    def handler(*_):
        handled.append(True)
        pair.optimizer.request_stop()

    def send():
        for _ in range(25):
            time.sleep(pick.random() * 0.04)
            os.kill(pick.choice(pids), signal.SIGUSR1)
            answered.acquire()

    answered, sender = threading.Semaphore(0), threading.Thread(target=send, daemon=True)
    with handling(handler):
        everyones(None)
        if rank() == 0:
            sender.start()
        while len(saved) < 25:
            step(pair, len(history))
            history.append(bits(pair.module))
            if pair.optimizer.last_step.stop_requested:
                answered.release()  # So the next signal may also find a rank inside this save.
                saved.append((len(history), distopt.save(tmp_path, pair.module, pair.optimizer)))
    assert sum(everyones(len(handled))) == 25
    for count, path in saved:
        distopt.load(path, pair.module, pair.optimizer)
        assert bits(pair.module) == history[count - 1]
        assert {int(entry["step"]) for entry in pair.optimizer.state.values()} == {count}
        if count < len(history):
            step(pair, count)
            assert bits(pair.module) == history[count]


@pytest.mark.slow
@pytest.mark.parametrize("whom", ["a rank", "torchrun"])
def test_the_resumable_script_saves_and_exits_on_sigterm(whom, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    script = f"launch/resumable.py --root {tmp_path} --steps 99999 --save-every 20 --width 16".split()
    command = [sys.executable, *launcher, "--rdzv-endpoint=127.0.0.1:0", *script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with psutil.Popen(command, cwd=ROOT, env=os.environ | ENVIRONMENT, text=True, **pipes) as process:
        try:
            # Once a rank has got as far as a save, all have their handlers.
            assert any("step 20:" in line for line in process.stdout)
            (process if whom == "torchrun" else process.children()[0]).terminate()
            output = process.communicate(timeout=120)[0]
        finally:
            for member in [*process.children(), process] if process.poll() is None else ():
                member.kill()
    stopped = re.search(r"stopped after step (\d+)", output)
    assert process.returncode != 0 and stopped, output
    assert read_manifest(distopt.latest(tmp_path)).update_count == int(stopped[1])


FAILING_SAVE = """
import atexit, sys, torch, distopt
from distopt.checkpoint import saving
atexit.register(print, "other handlers ran")

def full_disk(*_):
    raise OSError("No space left on device")

def main():
    model = torch.nn.Linear(2, 2)
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters()))
    saving.write_parts = full_disk
    pending = distopt.save(sys.argv[1], model, optimizer, blocking=False)
    %s
kept = main()
"""
ENDINGS = {
    "kept": ("return optimizer", 1),
    "dropped": ("pass", 1),
    "seen": ("try: pending.wait()\n    except distopt.CheckpointError: pass", 0),
}


@pytest.mark.parametrize(
    "ending", [name if name == "dropped" else pytest.param(name, marks=pytest.mark.slow) for name in ENDINGS]
)
def test_a_last_background_save_that_fails_unseen_sets_the_exit_status(ending, tmp_path):
    code, status = ENDINGS[ending]
    output = python("-c", FAILING_SAVE % code, tmp_path, expect=status)
    assert "other handlers ran" in output and ("No space left" in output) == bool(status)


@on_ranks(2)
@modes
@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop"])
@pytest.mark.parametrize("way", ["blocking", "background", "state_dict", "consolidated"])
def test_saving_and_loading_under_inference_mode(way, optimizer, mode, tmp_path):
    def thawed():
        model = build()
        model.first.requires_grad_(False)
        pair = Pair(MODES[mode] | {"ema": True}, UNKNOWN.get(optimizer, optimizer), model)
        with torch.inference_mode():
            model.register_buffer("table", torch.ones(2))
        return pair

    first, second = thawed(), thawed()
    first.train(2)
    for model in (first.module, first.reference, second.module):
        model.requires_grad_()
    with torch.inference_mode():
        with first.optimizer.ema_weights():
            assert first.optimizer.last_step.applied
        if way in ("blocking", "background"):
            saved = distopt.save(tmp_path, first.module, first.optimizer, blocking=way == "blocking")
            distopt.load(saved if way == "blocking" else saved.wait(), second.module, second.optimizer)
        else:
            for root in range(world()):
                if way == "consolidated":
                    first.optimizer.consolidate_state_dict(root)
                if root == rank():
                    second.optimizer.load_state_dict(first.optimizer.state_dict())
            second.module.load_state_dict(first.module.state_dict())
    first.train(2, 2)
    step(second, 2), step(second, 3)
    assert bits(second.module) == bits(first.module)
