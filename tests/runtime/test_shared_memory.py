"""Shared memory: when it is chosen, what travels through it, whom it belongs to, and that it goes away."""

import dataclasses
import errno
import gc
import mmap
import os
import random
import re
import resource
import signal
import stat
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import distopt
from distopt.runtime.setup.cluster import Machine
from distopt.transport import SharedMemory, segments
from tests.ranks import on_ranks, rank, run
from tests.runtime.oracle import MODES, OVERLAP, Pair, bits, build, count_sent_bytes, everyones, loss_of

modes = pytest.mark.parametrize("mode", MODES)


class Wide(nn.Module):
    """Its middle layer is many times the slots and chunks of the test workers."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.head = nn.Linear(7, 91), nn.Linear(91, 87), nn.Linear(87, 3)

    def forward(self, x):
        return self.head(self.middle(self.first(x).tanh()).tanh())


def mapped_segments():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split("memfd:")[1].split()[0] for line in lines if "memfd:distopt" in line}


def elsewhere(host):
    """Makes this rank look as if it ran on that host."""
    here = Machine.here
    return mock.patch.object(Machine, "here", lambda device: dataclasses.replace(here(device), host=host))


@on_ranks(2, 3)
@modes
def test_auto_picks_it_and_nothing_crosses_the_sockets(mode):
    pair = Pair(MODES[mode], model=build(Wide))
    assert "transport: shared_memory" in str(pair.optimizer.plan)
    with count_sent_bytes() as sent:
        pair.train(2)
    assert not sent


@on_ranks(3)
@modes
@pytest.mark.parametrize("transport", ["shared_memory", "p2p"])
def test_a_tensor_of_many_chunks_has_the_same_bits_whoever_is_late(mode, transport):
    def train(longest):
        def late(function):
            return lambda *args: (time.sleep(random.random() * longest), function(*args))[1]

        strategy = MODES[mode] | {"transport": transport, "bucket_mb": 0.02}
        pair = Pair(strategy, "sgd", build(Wide, torch.float32))
        with pytest.MonkeyPatch.context() as patch:
            # One rank is slow to read what it was sent, and another slow to write.
            name = ["_add_up", "_begin", "signal"][rank()]
            patch.setattr(SharedMemory, name, late(getattr(SharedMemory, name)))
            pair.train(3)
        return bits(pair.module)

    assert train(0.002) == train(0)


@on_ranks(2)
@modes
def test_a_write_to_a_weight_stays_on_its_rank(mode):
    pair = Pair(MODES[mode])
    pair.train(1)
    before = bits(pair.module)
    everyones(0)
    if rank() == 0:
        for param in pair.module.parameters():
            param.data.fill_(3)
    everyones(0)
    assert (bits(pair.module) == before) == (rank() == 1)
    with pytest.raises(distopt.DistoptError, match="replicas differ"):
        pair.optimizer.check_replicas()


@on_ranks(2)
@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_updates_in_step_keeps_its_weights_until_then(late):
    pair = Pair(OVERLAP | {"ranks": {late: {"overlap": False}}})
    before = bits(pair.module)
    loss_of(pair.model, rank()).backward()
    everyones(0)
    assert (bits(pair.module) == before) == (rank() == late)
    pair.optimizer.step()
    pair.follow(loss_of(pair.reference, other) for other in range(2))
    pair.check()


@on_ranks(2)
def test_segments_are_private_and_end_with_the_optimizer_and_the_model():
    modes_seen, opened = [], segments._open

    def look(address, size):
        modes_seen.append(stat.S_IMODE(os.stat(address.path).st_mode))
        return opened(address, size)

    before, files = mapped_segments(), set(os.listdir("/dev/shm"))
    with mock.patch.object(segments, "_open", look):
        pair = Pair(OVERLAP)
    pair.train(1)
    assert set(modes_seen) == {0o600} and set(os.listdir("/dev/shm")) <= files
    assert len(mapped_segments() - before) == 4  # Each rank's slots and weights.
    pair.optimizer.close()
    gc.collect()
    assert len(mapped_segments() - before) == 1
    pair.check()
    del pair
    gc.collect()
    assert not mapped_segments() - before


def test_nothing_is_left_after_kill_9():
    def body():
        pair = Pair(OVERLAP)
        pair.train(1)
        names = mapped_segments()
        everyones(0)
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return names

    names = run(2, body, may_die=[1])[0]
    assert len(names) >= 4
    for maps in Path("/proc").glob("[0-9]*/maps"):
        try:
            text = maps.read_text()
        except OSError:
            continue
        assert not any(name in text for name in names)
    assert not any("distopt" in name for name in os.listdir("/dev/shm"))


def no_room():
    """The kernel's own refusal, as with a small limit on shared memory."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    ftruncate = os.ftruncate

    def limited(descriptor, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            ftruncate(descriptor, size)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return mock.patch.object(os, "ftruncate", limited)


OBSTACLES = {
    r"rank 1 cannot create a segment \(.*too large": no_room,
    r"rank 1 cannot open a segment \(.*denied": lambda: mock.patch.object(
        segments, "_open", side_effect=PermissionError(errno.EACCES, "Permission denied")
    ),
    "the ranks are on several hosts": lambda: elsewhere("far"),
}


@on_ranks(2)
@pytest.mark.parametrize("reason", OBSTACLES)
def test_without_it_auto_falls_back_and_says_why_and_asking_for_it_is_refused(reason):
    with OBSTACLES[reason]() if rank() == 1 else torch.enable_grad():
        with pytest.raises(distopt.StrategyError, match=f"transport.*{reason}.*Use `auto` or `p2p`"):
            Pair(OVERLAP | {"transport": "shared_memory"})
        pair = Pair(OVERLAP)
    assert "transport: p2p" in str(pair.optimizer.plan)
    assert re.search(f"no shared memory, because {reason}", str(pair.optimizer.plan))
    pair.train(2)


@on_ranks(2)
@pytest.mark.parametrize("mode", ["stage1", "overlap", "forward"])
def test_weights_for_which_there_is_no_room_pass_through_the_slots(mode):
    replicate = SharedMemory.replicate

    def cramped(self, buffers):
        with no_room() if rank() == 1 else torch.enable_grad():
            return replicate(self, buffers)

    before = mapped_segments()
    with mock.patch.object(SharedMemory, "replicate", cramped):
        pair = Pair(MODES[mode], model=build(Wide))
    assert len(mapped_segments() - before) == 2
    pair.train(2)


@on_ranks(4)
def test_groups_that_are_hosts_share_memory_within():
    with elsewhere(f"host {rank() // 2}"):
        pair = Pair({"sharded": {"stage": 2, "group_size": 2}}, model=build(Wide))
    assert "transport: shared_memory" in str(pair.optimizer.plan)
    pair.train(2)


@on_ranks(2)
def test_what_a_forked_child_writes_is_its_own():
    pair = Pair(OVERLAP)
    pair.train(1)
    gc.collect()
    if (child := os.fork()) == 0:
        for param in pair.module.parameters():
            param.data.zero_()
        os._exit(int(any(param.any() for param in pair.module.parameters())))
    assert os.waitpid(child, 0)[1] == 0
    pair.train(1, start=1)


@on_ranks(2)
def test_a_forked_child_sees_the_weights_as_they_were_at_its_fork():
    pair, children = Pair(MODES["forward"]), []
    for step in range(3):
        if step == 1:  # Without an update in between.
            for model, _ in pair.sides():
                model.head.bias.data.add_(1)
        else:
            pair.train(1, step)
        expected, (wait, go) = bits(pair.module), os.pipe()
        if (child := os.fork()) == 0:
            os.read(wait, 1)
            os._exit(int(bits(pair.module) != expected))
        children.append((child, wait, go))
    pair.train(1, 3)
    for child, wait, go in children:
        os.write(go, b"!")
        assert os.waitpid(child, 0)[1] == 0
        os.close(wait), os.close(go)


@on_ranks(2)
def test_memory_that_was_shared_before_wrap_follows_the_weights():
    model = build().share_memory()
    seen = mmap.mmap(model.head.bias.untyped_storage()._get_shared_fd(), model.head.bias.nbytes)
    Pair(MODES["stage2"], model=model).train(2)
    assert torch.equal(torch.frombuffer(seen, dtype=torch.float64), model.head.bias)


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "overlap"])
def test_training_goes_on_after_torch_has_moved_the_weights_to_its_own_shared_memory(mode):
    pair = Pair(MODES[mode])
    pair.train(1)
    pair.module.share_memory()
    pair.train(2, start=1)


@on_ranks(2)
def test_a_late_owner_cannot_reach_the_model_of_a_rank_that_gave_up():
    pair = Pair(MODES["stage2"] | {"timeout_s": 3600})
    others = [
        other
        for bucket in pair.optimizer._engine._program.optimized
        for other in bucket.flat_params.shared_weights.others
    ]
    pair.optimizer._engine.context.fail(TimeoutError())
    pair.optimizer.close()
    everyones(0)
    for other in others:
        other.fill_(3)
    everyones(0)
    assert others
    pair.check()
