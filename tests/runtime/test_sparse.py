"""Embedding tables with sparse gradients."""

import pytest
import torch
from torch import nn

import distopt
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import MODES, Both, Pair, build, count_sent_bytes, held

modes = pytest.mark.parametrize("mode", MODES)
RULES = {
    "adagrad": lambda params: torch.optim.Adagrad(params, lr=0.1, lr_decay=0.1),
    "sgd": lambda params: torch.optim.SGD(params, lr=0.1),
    "momentum": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
    "adagrad+adam": lambda params: _split(params, torch.optim.Adagrad),
    "sparse_adam+adam": lambda params: _split(params, torch.optim.SparseAdam),
}


def _split(params, for_table):
    table, *rest = params
    return Both([for_table([table], lr=0.1), torch.optim.Adam(rest, lr=0.01)])


class Lookup(nn.Module):
    def __init__(self, rows=23):
        super().__init__()
        self.table, self.head = nn.Embedding(rows, 5, sparse=True), nn.Linear(5, 1)

    def forward(self, *key, lookups=6):
        generator = torch.Generator().manual_seed(hash(key) % 2**31)
        rows = torch.randint(len(self.table.weight), (lookups,), generator=generator)
        hidden = self.table(rows) if lookups else self.head.weight
        return (self.head(hidden.tanh()) - 1).square().mean()


@on_ranks(1, 3)
@modes
@pytest.mark.parametrize("rule", RULES)
def test_tables_match_one_process(rule, mode):
    pair = Pair(MODES[mode], RULES[rule], build(Lookup))
    for step, users in enumerate([(0, 1, 2), (1,), (), (0, 2)]):
        pair.step(
            lambda model, other, step=step, users=users: model(step, other, lookups=6 * (other in users))
        )


@on_ranks(2)
@modes
@pytest.mark.parametrize("variant", ["ddp", "collective", "mirror"])
def test_tables_under_ddp_collectives_and_a_whole_state(mode, variant):
    extra = {"collective": {"transport": "collective"}, "mirror": {"ranks": {0: {"sharded": False}}}}
    strategy = MODES[mode] | extra.get(variant, {})
    pair = Pair(strategy, RULES["adagrad"], build(Lookup), {} if variant == "ddp" else None)
    for step in range(3):
        pair.step(lambda model, other, step=step: model(step, other))


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "stage2", "forward"])
@pytest.mark.parametrize("steps", [1, 2])
def test_rows_are_coalesced_before_clipping(mode, steps):
    strategy = MODES[mode] | {"clip": {"max_norm": 0.05}, "accumulate": steps > 1 and {"steps": steps}}
    pair = Pair(strategy, RULES["adagrad"], build(Lookup))
    pair.reference.table.sparse = False
    for step in range(3):
        for part in range(steps):
            pair.optimizer.backward(pair.model(step, part, rank()), weight=1 + part)
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        keys = [(part, other) for part in range(steps) for other in range(2)]
        norm = pair.follow((pair.reference(step, *key) for key in keys), [1 + part for part, _ in keys])
        assert pair.optimizer.last_step.grad_norm == pytest.approx(norm.item())
        pair.check()


@on_ranks(2)
def test_a_kept_gradient_is_the_sparse_average():
    pair = Pair(MODES["stage1"], RULES["sgd"], build(Lookup))
    pair.model(rank()).backward()
    ((pair.reference(0) + pair.reference(1)) / 2).backward()
    torch.testing.assert_close(pair.module.table.weight.grad, pair.reference.table.weight.grad.coalesce())


@on_ranks(2)
@modes
def test_traffic_follows_the_touched_rows(mode):
    sent = []
    for rows in (1000, 100_000):
        model = build(lambda rows=rows: Lookup(rows))
        optimizer = distopt.wrap(
            model, RULES["adagrad"](model.parameters()), MODES[mode] | {"transport": "p2p"}
        )
        with count_sent_bytes() as counter:
            model(rank()).backward()
            optimizer.step()
            optimizer.synchronize()
        sent.append(counter["data"])
        count = held(optimizer)[model.table.weight]["sum"].numel()
        assert count == rows * 5 // (1 if mode == "plain" else world())
    assert 0 < max(sent) < 3000


@on_ranks(2)
def test_a_bf16_table_with_masters_and_a_table_excluded_from_lars():
    model = build(Lookup, torch.bfloat16)
    before = model.table.weight.detach().clone()
    optimizer = distopt.wrap(
        model, torch.optim.SGD(model.parameters(), lr=1e-4), MODES["stage2"] | {"precision": True}
    )
    model.table(torch.tensor([3, 20])).sum().backward()
    optimizer.step()
    moved = (
        held(optimizer)[model.table.weight]["master_weight"] - before.view(-1).float().split([60, 55])[rank()]
    )
    assert moved.sum().item() == pytest.approx(-5e-4, rel=1e-2) and moved.count_nonzero() == 5

    strategy = MODES["stage2"] | {"lars": {"exclude": ["table.*"]}}
    pair = Pair(strategy, lambda params: torch.optim.SGD(params, lr=0.1, weight_decay=0.1), build(Lookup))
    pair.reference.table.sparse = False
    pair.step(lambda model, other: model(other))


@on_ranks(1)
def test_what_would_make_a_table_dense_is_refused():
    cases = {
        "weight_decay=0": ({}, lambda params: torch.optim.SGD(params, weight_decay=0.1)),
        r"lars\.exclude": ({"lars": True}, torch.optim.SGD),
        "exclude=True": ({}, lambda params: distopt.optim.LARS(params, lr=0.1)),
        "Adam does not take": ({}, torch.optim.AdamW),
    }
    for remedy, (strategy, make) in cases.items():
        with pytest.raises(distopt.StrategyError, match=rf"table\.weight has sparse gradients.*{remedy}"):
            Pair(strategy, make, build(Lookup))


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "stage2"])
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
@pytest.mark.parametrize("synced", [False, True])
def test_several_weighted_backwards_under_a_loss_scale(synced, ddp, mode):
    pair = Pair(MODES[mode] | {"precision": {"loss_scale": 1024}}, RULES["sgd"], build(Lookup), ddp)
    pair.reference.table.sparse = False
    weights = [(0, 3, 1), (2, 5, 0)]
    for key, weight in enumerate(weights[rank()]):
        with pair.optimizer.no_sync() if key < 2 and not synced else torch.enable_grad():
            pair.optimizer.backward(pair.model(key, rank()), weight)
    pair.optimizer.step()
    pair.follow((pair.reference(key, other) for other in range(2) for key in range(3)), sum(weights, ()))
    pair.check()


@on_ranks(2)
@modes
@pytest.mark.parametrize("clipped", ["the head", "all"])
def test_sparse_adam_beside_clipping(mode, clipped):
    pair = Pair(
        MODES[mode] | ({"overlap": False} if mode == "overlap" else {}),
        RULES["sparse_adam+adam"],
        build(Lookup),
    )
    for step in range(3):
        pair.model(step, rank()).backward()
        (sum(pair.reference(step, other) for other in range(world())) / world()).backward()
        if clipped == "all":
            grads = [param.grad for param in pair.reference.parameters()]
            norm = torch.cat([grad.to_dense().flatten() for grad in grads]).norm()
            torch.testing.assert_close(pair.optimizer.clip_grad_norm_(0.01), norm)
            for grad in grads:
                grad.mul_(0.01 / (norm + 1e-6))
        for model, optimizer in pair.sides():
            if clipped == "the head":
                nn.utils.clip_grad_norm_(model.head.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
        pair.check()
