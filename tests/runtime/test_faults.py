"""Dead and stalled ranks, exceptions in the user's code, and cleaning up."""

import contextlib
import gc
import os
import signal
import stat
import threading
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

import distopt
from distopt.runtime.buckets.optimizer_kernel import KernelBucketOptimizer
from tests.ranks import on_ranks, rank, run, world
from tests.runtime.oracle import MODES, Pair, held, loss_of


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def explode(_):
    raise MemoryError("out of memory")


def require_dead(optimizer):
    for call in (optimizer.step, optimizer.state_dict, optimizer.zero_grad):
        with pytest.raises(distopt.DistoptError, match="cannot be used or saved"):
            call()
    optimizer.close()


@pytest.mark.parametrize(
    ("mode", "transport", "when"),
    [
        ("plain", "p2p", "between steps"),
        ("stage1", "collective", "in the update"),
        ("stage2", "collective", "in backward"),
        ("overlap", "p2p", "in backward"),
        ("forward", "shared_memory", "in the update"),
        ("overlap", "shared_memory", "in backward"),
    ],
)
def test_when_a_rank_dies_the_others_raise_without_waiting_for_the_timeout(mode, transport, when):
    def body():
        # Longer than the pool waits, so that only a broken connection can end this test.
        pair = Pair(MODES[mode] | {"transport": transport, "timeout_s": 3600})
        pair.train(1)
        if rank() == 2 and when == "between steps":
            die()
        elif rank() == 2 and when == "in backward":
            pair.module.first.weight.register_hook(die)
        elif rank() == 2:
            KernelBucketOptimizer.apply = die
        with pytest.raises(distopt.CommunicationError, match=r"waited for .* in step \d, but the connection"):
            for step in range(2):
                loss_of(pair.model, step).backward()
                pair.optimizer.step()
                pair.optimizer.zero_grad()
        require_dead(pair.optimizer)

    run(3, body, may_die=[2])


@on_ranks(2)
@pytest.mark.parametrize("mode", ["stage2", "overlap"])
def test_a_stalled_rank_is_named_with_the_step_and_the_bucket(mode):
    dist.barrier()
    pair = Pair(MODES[mode] | {"timeout_s": 4})
    pair.train(1)
    if rank() == 1:
        # It stalls until rank 0 has given up.
        pair.module.first.bias.register_hook(lambda _: dist.barrier())
    expected = (
        r"bucket of extra\.bias in step 2, but rank 1 did not answer within 4 s" if rank() == 0 else "broke"
    )
    with pytest.raises(distopt.DistoptError, match=expected):
        loss_of(pair.model, 0).backward()
        pair.optimizer.step()  # Rank 1 may still get all that rank 0 sent for that backward.
    if rank() == 0:
        dist.barrier()
    require_dead(pair.optimizer)


@on_ranks(1, 3)
@pytest.mark.parametrize("mode", ["plain", "stage2", "forward"])
@pytest.mark.parametrize("tidy", ["zero_grad", "model.zero_grad", "optimizer.backward"])
@pytest.mark.parametrize("accumulate", [False, {"steps": 2}], ids=str)
def test_an_exception_in_backward_leaves_the_optimizer_usable(accumulate, tidy, mode):
    pair = Pair(MODES[mode] | {"accumulate": accumulate})
    keys = range(2 if accumulate else 1)
    for key in keys:
        if key == keys[-1]:
            culprit = rank() == world() - 1
            handle = pair.module.first.bias.register_hook(explode if culprit else lambda _: None)
            with (
                pytest.raises(MemoryError)
                if culprit
                else pytest.raises(distopt.DistoptError, match="is usable")
            ):
                loss = loss_of(pair.model, 99)
                pair.optimizer.backward(loss, 50) if tidy == "optimizer.backward" else loss.backward()
            handle.remove()
            if tidy != "optimizer.backward":
                (pair.optimizer if tidy == "zero_grad" else pair.model).zero_grad()
        loss_of(pair.model, key, rank()).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
    pair.follow(loss_of(pair.reference, key, other) for key in keys for other in range(world()))
    pair.check()


@on_ranks(2)
@pytest.mark.parametrize("mode", MODES)
def test_an_exception_before_the_first_gradient_is_a_skipped_batch(mode):
    pair = Pair(MODES[mode])
    loss = loss_of(pair.model, rank())
    if rank() == 1:
        loss.register_hook(explode)
    with pytest.raises(MemoryError) if rank() else torch.enable_grad():
        pair.optimizer.backward(loss, 3)
    pair.optimizer.step()
    pair.follow([loss_of(pair.reference, 0)])
    pair.check()


@on_ranks(2)
def test_with_overlap_it_says_that_the_optimizer_is_lost():
    pair = Pair(MODES["overlap"] | {"timeout_s": 3600})
    if rank() == 1:
        pair.module.first.bias.register_hook(explode)
    with pytest.raises(MemoryError if rank() else distopt.CommunicationError):
        loss_of(pair.model, 0).backward()
    require_dead(pair.optimizer)


@on_ranks(2)
@pytest.mark.parametrize("mode", ["stage1", "overlap", "forward"])
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_half_applied_step_cannot_be_saved_on_any_rank(mode, error):
    pair = Pair(MODES[mode] | {"timeout_s": 3600})
    prepare = KernelBucketOptimizer._begin

    def failing(self, *args):
        if rank() == 1 and self.specs[0].name.startswith("second"):
            raise error("half-way")
        prepare(self, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(KernelBucketOptimizer, "_begin", failing)
        with pytest.raises((error, distopt.DistoptError), match="half-way" if rank() else "broke"):
            loss_of(pair.model, 0).backward()
            pair.optimizer.step()
            pair.optimizer.synchronize()
    require_dead(pair.optimizer)


def resources():
    """What this process holds, by kind and identity, so that nothing freed can make up for a leak."""
    gc.collect()
    held = {("Python thread", thread) for thread in threading.enumerate()}
    held |= {("system thread", thread.id) for thread in psutil.Process().threads()}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            status = os.fstat(descriptor)
            kind = {stat.S_IFSOCK: "socket", stat.S_IFREG: "file"}.get(stat.S_IFMT(status.st_mode), "other")
            held.add((kind, descriptor, status.st_ino))
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps") as maps:
        held |= {("shared memory", line.split()[4]) for line in maps if "/memfd:" in line}
    return held


def assert_freed(before, but=()):
    """Threads and connections end in the background, so this gives them time."""
    deadline = time.monotonic() + 20
    while left := [item for item in resources() - before if item[0] not in but]:
        assert time.monotonic() < deadline, f"still held: {left}"
        time.sleep(0.05)


@on_ranks(2)
@pytest.mark.parametrize(
    ("mode", "transport"),
    [
        ("stage1", "shared_memory"),
        ("overlap", "shared_memory"),
        ("forward", "shared_memory"),
        ("overlap", "p2p"),
        ("forward", "collective"),
    ],
)
@pytest.mark.parametrize("how", ["close", "del"])
def test_closing_frees_state_threads_sockets_and_shared_memory(mode, transport, how):
    strategy = MODES[mode] | {"transport": transport}
    Pair(strategy).train(1)  # Whatever torch starts once per process is no leak.
    before = resources()
    pair = Pair(strategy, "adam")
    pair.train(2)
    state = weakref.ref(held(pair.optimizer)[pair.module.second.weight]["exp_avg"].untyped_storage())
    if how == "close":
        pair.optimizer.close()
    else:
        del pair.optimizer
    # The model's weights stay in their segment, which is a mapped file.
    assert_freed(before, but=("file", "shared memory") if transport == "shared_memory" else ())
    assert state() is None
    loss_of(pair.model, rank()).backward()
    assert type(pair.module.head.bias.grad) is torch.Tensor
    del pair
    assert_freed(before)


@on_ranks(2)
@pytest.mark.parametrize("call", ["check_replicas", "ema_weights"])
def test_a_step_that_needs_no_header_is_missed_at_the_next_call(call):
    pair = Pair(MODES["overlap"] | {"ema": True})
    loss_of(pair.model, rank()).backward()
    if rank() == 0:
        pair.optimizer.step()
    with pytest.raises(distopt.StrategyError, match=r"Only rank 1 did not call step\(\)"):
        getattr(pair.optimizer, call)().__enter__()
    if rank() == 1:
        pair.optimizer.step()
    pair.optimizer.zero_grad()
    pair.follow(loss_of(pair.reference, other) for other in range(2))
    pair.train(1)


@on_ranks(2)
def test_a_step_after_which_a_stage_communicates_is_checked_at_once():
    pair = Pair({"overlap": True, "local_sgd": {"steps": 1}})
    loss_of(pair.model, rank()).backward()
    with pytest.raises(distopt.StrategyError, match="not in the same call"):
        pair.optimizer.check_replicas() if rank() else pair.optimizer.step()


@on_ranks(2)
def test_a_failure_to_connect_quotes_its_cause():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "absent0")
        with pytest.raises(distopt.CommunicationError, match=r"could not connect .* over gloo: .*absent0"):
            Pair()
    Pair().train(1)
