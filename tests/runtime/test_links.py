"""Point to point: a link that is kept busy, and embedding tables that send only what is in use."""

import time
from unittest import mock

import pytest
import torch
from torch import nn

from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.optimizer_kernel import KernelBucketOptimizer
from distopt.transport import Direct, Pending
from distopt.transport.p2p import PointToPoint
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import FORWARD, MODES, Pair, bits, build, count_sent_bytes, loss_of
from tests.runtime.test_forward import slowed

P2P = {"transport": "p2p"}
ROWS, WIDTH = 400, 24


class Lookup(nn.Module):
    """Its rows straddle the blocks, the chunks and the cuts."""

    def __init__(self, rows=ROWS):
        super().__init__()
        self.table, self.head = nn.Embedding(rows, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, key, tokens):
        rows = torch.randint(ROWS, (tokens,), generator=torch.Generator().manual_seed(key))
        return self.head(self.table(rows)).square().mean()


@on_ranks(2, 3)
@pytest.mark.parametrize("mode", MODES)
def test_a_table_sends_its_used_rows_alone_and_gives_the_same_bits(mode):
    def train(sparing):
        pair = Pair(MODES[mode] | P2P, model=build(Lookup))
        context = pair.optimizer._engine.context
        context.table_transport = context.table_transport if sparing else context.transport
        sent = []
        # Few rows on all ranks; most rows on one of them; one row.
        for step, tokens in enumerate([(9, 5, 7), (3, 2000, 3), (1, 1, 1)]):
            with count_sent_bytes() as counter:
                pair.step(lambda model, other, step=step, n=tokens: model(10 * step + other, n[other]))
            sent.append(counter["data"])
        return bits(pair.module), sent

    (spared, few), (plain, many) = train(True), train(False)
    assert spared == plain and few[1] == many[1]
    assert many[0] - few[0] > 0.8 * ROWS * WIDTH * 8 * (world() - 1) / world()


@on_ranks(3)
@pytest.mark.parametrize("mode", ["plain", "stage2", "overlap"])
def test_a_rank_without_a_batch_sends_no_rows(mode):
    pair = Pair(MODES[mode] | P2P, model=build(Lookup))
    if rank() == 1:
        pair.optimizer.backward(pair.model(1, 5) * float("nan"), weight=0)
    elif rank() == 2:
        pair.optimizer.backward(pair.model(2, 5))
    pair.optimizer.step()
    pair.follow([pair.reference(2, 5)])
    pair.check()


def noting(events, cls, name):
    method = getattr(cls, name)
    return mock.patch.object(cls, name, lambda *args: (events.append(name), method(*args))[1])


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "stage2", "forward"])
def test_the_next_bucket_is_on_its_way_while_one_is_summed(mode):
    pair, events = Pair(MODES[mode] | P2P | {"bucket_mb": 1e-6}), []

    with noting(events, PointToPoint, "scatter"), noting(events, Direct, "_add_up"):
        pair.step(lambda model, other: loss_of(model, other))
    assert events[:2] == ["scatter", "scatter"] and events[-1] == "_add_up"


@on_ranks(2)
@pytest.mark.parametrize("lars", [False, True])
def test_behind_forward_all_receives_go_first_and_the_updates_run_ahead(lars):
    pair, events = Pair(FORWARD | P2P | {"bucket_mb": 1e-6, "lars": lars}), []
    loss_of(pair.model, rank()).backward()
    pair.follow(loss_of(pair.reference, other) for other in range(2))
    with (
        noting(events, PointToPoint, "expect"),
        noting(events, KernelBucketOptimizer, "apply"),
        noting(events, OptimizedBucket, "gather"),
        noting(events, Pending, "wait"),
    ):
        pair.optimizer.step()
        pair.optimizer.synchronize()
    pair.check()
    count, events = events.count("apply"), events[events.index("expect") :]
    assert count > 2 and events[:count] == ["expect"] * count
    if lars:  # All norms are on their way before the first is awaited.
        assert events[: events.index("wait")].count("apply") > 1
    else:
        assert events[count : 3 * count] == ["apply", "gather"] * count


class Mixed(nn.Module):
    """A sparse table between two dense layers."""

    def __init__(self):
        super().__init__()
        self.first, self.table = nn.Linear(7, 200), nn.Embedding(ROWS, 200, sparse=True)
        self.head = nn.Linear(200, 3)

    def forward(self, x):
        return self.head(self.first(x).tanh() + self.table((x[:, 0] * 100).long() % ROWS))


@on_ranks(3)
@pytest.mark.parametrize("odd", [{}, {"sharded": False}, {"overlap": False}], ids=str)
def test_weights_that_arrive_before_a_slow_ranks_update_are_kept(odd):
    def optimizer(params):
        return torch.optim.Adagrad(params, lr=0.1, eps=1e-4)

    pair = Pair(FORWARD | P2P | {"bucket_mb": 1e-6, "ranks": {1: odd}}, optimizer, build(Mixed))
    with pytest.MonkeyPatch.context() as patch:
        slowed(patch, lambda _: time.sleep(0.02 * (rank() == 1)))
        for step in range(2):
            pair.step(lambda model, other, step=step: loss_of(model, step, other))
