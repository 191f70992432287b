"""Point to point: two buckets under way at once, and embedding tables that send only what is in use."""

from unittest import mock

import pytest
import torch
from torch import nn

from distopt.transport import Direct
from distopt.transport.p2p import PointToPoint
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import MODES, Pair, bits, build, count_sent_bytes, loss_of

P2P = {"transport": "p2p"}
ROWS, WIDTH = 400, 24


class Lookup(nn.Module):
    """Its rows straddle the blocks, the chunks and the cuts."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(ROWS, WIDTH), nn.Linear(WIDTH, 3)

    def forward(self, key, tokens):
        rows = torch.randint(ROWS, (tokens,), generator=torch.Generator().manual_seed(key))
        return self.head(self.table(rows)).square().mean()


@on_ranks(2, 3)
@pytest.mark.parametrize("mode", MODES)
def test_a_table_sends_its_used_rows_alone_and_gives_the_same_bits(mode):
    def train(sparing):
        pair = Pair(MODES[mode] | P2P, model=build(Lookup))
        site = pair.optimizer._pipeline.site
        site.for_tables = site.for_tables if sparing else site.transport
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


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "stage2", "forward"])
def test_the_next_bucket_is_on_its_way_while_one_is_summed(mode):
    pair, events = Pair(MODES[mode] | P2P | {"bucket_mb": 1e-6}), []

    def noting(cls, name):
        method = getattr(cls, name)
        return mock.patch.object(cls, name, lambda *args: (events.append(name), method(*args))[1])

    with noting(PointToPoint, "scatter"), noting(Direct, "_add_up"):
        pair.step(lambda model, other: loss_of(model, other))
    assert events[:2] == ["scatter", "scatter"] and events[-1] == "_add_up"
