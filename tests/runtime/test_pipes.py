"""The pipes that carry headers and signals between the ranks of one host."""

import os
import threading
from collections import Counter
from unittest import mock

import pytest
import torch

from distopt.errors import CommunicationError
from distopt.transport.pipes import LONGEST, Pipes
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import MODES, Pair, count_sent_bytes, loss_of


def connected(size, timeout_s=60):
    def failure(what, peer, timed_out):
        return CommunicationError(f"{what}: {peer} {'stalled' if timed_out else 'died'}")

    ranks = range(size)
    ends = [Pipes(own, [peer for peer in ranks if peer != own], timeout_s, failure) for own in ranks]
    for own, end in enumerate(ends):
        end.connect({peer: ends[peer].addresses[own] for peer in end.addresses})
    return ends


def test_rows_come_in_the_order_of_the_ranks_whichever_is_awaited_first():
    sizes = [1, LONGEST, 7]
    posted = [[end.post(bytes([own]) * n, "rows") for n in sizes] for own, end in enumerate(connected(3))]
    for waits in posted:
        for index in (2, 0, 1, 2):
            assert waits[index]() == [bytes([own]) * sizes[index] for own in range(3)]


def test_a_stalled_peer_is_named():
    first, second, _third = connected(3, timeout_s=0.01)
    second.post(b"!", "a signal")
    with pytest.raises(CommunicationError, match="a signal: 2 stalled"):
        first.post(b"!", "a signal")()


@pytest.mark.parametrize(("who", "how"), [(0, "abort"), (1, "abort"), (1, "close")])
def test_giving_up_ends_a_wait(who, how):
    ends = connected(2)
    wait, timer = ends[0].post(b"!", "a signal"), threading.Timer(0.01, getattr(ends[who], how))
    timer.start()
    with pytest.raises(CommunicationError, match="1 died"):
        wait()
    timer.join()


@on_ranks(1)
def test_a_forked_child_does_not_keep_a_dead_ranks_pipes_open():
    ends, (reading, writing) = connected(2), os.pipe()
    if (child := os.fork()) == 0:
        os.read(reading, 1)
        os._exit(0)
    try:
        ends[1].close()
        with pytest.raises(CommunicationError, match="1 died"):
            ends[0].post(b"!", "a signal")()
    finally:
        os.write(writing, b"!")
        os.waitpid(child, 0)
        os.close(reading)
        os.close(writing)


@on_ranks(2)
@pytest.mark.parametrize("refused", ["_pipe", "connect"])
def test_if_one_rank_has_no_pipes_all_use_gloo(refused):
    with mock.patch.object(Pipes, refused, side_effect=PermissionError) if rank() else torch.enable_grad():
        pair = Pair(MODES["overlap"])
    assert "transport: shared_memory" in str(pair.optimizer.plan)
    with count_sent_bytes() as sent:
        pair.train(2)
    assert sent["data"] == 0 and sent["control"] > 0


@on_ranks(2)
@pytest.mark.parametrize(
    ("strategy", "per_step", "per_bucket"),
    [
        (MODES["plain"], 3, 2),  # Header, trailer, and the header of step(). Gradients, and their sums.
        (MODES["overlap"], 3, 1),  # Header, trailer, and one signal for all weights.
        (MODES["stage2"] | {"clip": {"max_norm": 1}}, 5, 1),  # Also the header of step(), and the norm.
        (MODES["forward"], 4, 2),  # Also the norm. Forward waits for each bucket's weights.
    ],
    ids=["plain", "overlap", "clip", "forward"],
)
def test_the_messages_of_a_steady_step(strategy, per_step, per_bucket):
    with mock.patch("distopt.transport.shared.BUCKET_BYTES", 1 << 20):
        pair = Pair(strategy)
    pair.train(2)
    posted, post = Counter(), Pipes.post

    def counting(self, row, what):
        posted[what] += 1
        return post(self, row, what)

    with mock.patch.object(Pipes, "post", counting):
        loss_of(pair.model, rank()).backward()
        pair.optimizer.step()
        pair.optimizer.synchronize()
    buckets = len(pair.optimizer._engine._program.buckets)
    assert buckets == 2 and posted.total() == per_step + per_bucket * buckets, posted
