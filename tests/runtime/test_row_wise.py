"""`RowWiseAdagrad`, alone and under `wrap`, against its formula in float64."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import distopt
from distopt.optim import RowWiseAdagrad
from tests.checkpoint.test_format import command
from tests.ranks import on_ranks, rank, run, world
from tests.runtime.oracle import (
    FAST,
    MODES,
    OVERLAP,
    SMALL_BUCKETS,
    STAGE_2,
    Pair,
    assert_same_weights,
    bits,
    build,
    held,
    loss_of,
)

OPTIONS = {"lr": 0.1, "weight_decay": 0.05, "eps": 1e-4, "lr_decay": 0.1, "initial_accumulator_value": 0.01}


class ByRows(torch.optim.Optimizer):
    """The formula, one row at a time. Its gradients are dense."""

    def __init__(self, params, decoupled_weight_decay=False):
        super().__init__(params, OPTIONS | {"decoupled": decoupled_weight_decay})

    @torch.no_grad()
    def step(self):
        (o,) = self.param_groups
        for param in (param for param in o["params"] if param.grad is not None):
            state = self.state[param]
            sums = state.setdefault("sum", [o["initial_accumulator_value"]] * len(param))
            state["t"] = state.get("t", 0) + 1
            lr = o["lr"] / (1 + (state["t"] - 1) * o["lr_decay"])
            for row, (w, g) in enumerate(zip(param, param.grad.to_dense(), strict=True)):
                if not g.any():
                    continue
                if o["decoupled"]:
                    w.mul_(1 - lr * o["weight_decay"])
                else:
                    g = g + o["weight_decay"] * w
                sums[row] += g.square().mean().item()
                w.sub_(lr * g / (sums[row] ** 0.5 + o["eps"]))


class Tables(nn.Module):
    def __init__(self, sparse=True):
        super().__init__()
        self.small, self.large = nn.Embedding(41, 7, sparse=sparse), nn.Embedding(300, 12)
        self.filters, self.head = nn.Conv2d(2, 5, 2).to(memory_format=torch.channels_last), nn.Linear(19, 3)

    def forward(self, x):
        rows = x.mul(1000).long()
        looked_up = torch.cat([self.small(rows % 41), self.large(rows % 300)], -1).sum(1)
        return (
            self.head(looked_up).tanh() + self.filters(looked_up[:, :8].view(-1, 2, 2, 2)).flatten(1)[:, :3]
        )


def pair_of(strategy, decoupled=False, **options):
    ours = partial(RowWiseAdagrad, **OPTIONS, decoupled_weight_decay=decoupled)
    pair = Pair(
        strategy, partial(ByRows, decoupled_weight_decay=decoupled), build(Tables), wrapped=ours, **options
    )
    pair.reference.small.sparse = False
    return pair


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_alone_it_follows_the_formula_and_resumes(decoupled, sparse):
    model, reference = build(partial(Tables, sparse)), build(partial(Tables, False))
    make = partial(RowWiseAdagrad, **OPTIONS, decoupled_weight_decay=decoupled)
    ours, theirs = make(model.parameters()), ByRows(reference.parameters(), decoupled)
    for step in range(4):
        for net, optimizer in ((model, ours), (reference, theirs)):
            loss_of(net, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        saved, ours = copy.deepcopy(ours.state_dict()), make(model.parameters())
        ours.load_state_dict(saved)
    assert_same_weights(model, reference)
    assert ours.state[model.large.weight]["sum"].tolist() == pytest.approx(
        theirs.state[reference.large.weight]["sum"]
    )


def test_the_sums_of_bf16_weights_stay_fp32_through_a_load():
    param = nn.Parameter(torch.ones(3, 2, dtype=torch.bfloat16))
    first, second = RowWiseAdagrad([param]), RowWiseAdagrad([param])
    param.grad = torch.tensor([[0.3, 0.7]] * 3).bfloat16()
    first.step()
    second.load_state_dict(first.state_dict())
    assert torch.equal(second.state[param]["sum"], param.grad.float().square().mean(1))


@on_ranks(2, 3)
@pytest.mark.parametrize(
    "strategy",
    [
        *MODES.values(),
        FAST | {"bucket_mb": 1, "transport": "p2p"},
        STAGE_2 | {"transport": "collective", "clip": {"max_norm": 0.1, "max_value": 0.02}},
        OVERLAP | {"ranks": {0: {"sharded": False}, 1: {"sharded": {"share": 0.2}}}},
    ],
    ids=str,
)
def test_wrapped_it_follows_the_formula(strategy):
    pair_of(strategy, decoupled=world() == 3).train(4)


@on_ranks(2, 3)
@pytest.mark.parametrize("reduce", ["last", "every"])
def test_with_accumulation_and_clipping_each_rank_holds_the_sums_of_its_rows(reduce):
    pair = pair_of(STAGE_2 | {"accumulate": {"steps": 2, "reduce": reduce}, "clip": {"max_norm": 0.2}})
    for update in range(2):
        for part in range(2):
            loss_of(pair.model, update, part, rank()).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        pair.follow(
            loss_of(pair.reference, update, part, other) for part in range(2) for other in range(world())
        )
        pair.check()
    sums = [held(pair.optimizer)[param]["sum"] for param in pair.module.parameters()]
    assert len(sums[0]) == pytest.approx(41 / world(), abs=1) and len(sums[1]) == pytest.approx(
        300 / world(), abs=16
    )
    assert pair.optimizer.plan.state_bytes[rank()] == sum(one.nbytes for one in sums)


def started(strategy, dtype):
    model = build(Tables, dtype)
    block = {
        "optimizer": {"name": "rowwise_adagrad", **OPTIONS},
        "precision": dtype == torch.bfloat16 and {"master_weights": "packed"},
    }
    return model, distopt.wrap(model, strategy=SMALL_BUCKETS | block | strategy)


def train(model, optimizer, steps):
    for step in steps:
        if rank() == 0:  # So that the gradient is the same on any number of ranks.
            loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return bits(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_checkpoint_reshards_and_exports(dtype, tmp_path):
    def save():
        train(*(first := started(STAGE_2, dtype)), range(2))
        path = distopt.save(tmp_path, *first)
        second = started(STAGE_2, dtype)
        second[0].load_state_dict(first[0].state_dict())
        second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
        first[1].consolidate_state_dict()
        whole = copy.deepcopy(first[1].state_dict()) if rank() == 0 else None
        later = train(*first, range(2, 4))
        assert train(*second, range(2, 4)) == later
        return path, whole, later

    def resume():
        distopt.load(path, *(again := started(OVERLAP | {"bucket_mb": 1}, dtype)))
        assert train(*again, range(2, 4)) == later

    path, whole, later = run(3, save)[0]
    run(2, resume)
    if dtype == torch.float32:  # One rank sends nothing, and so does not round its summed rows to bf16.
        run(1, resume)
    command("export", path, tmp_path / "out")
    exported = torch.load(tmp_path / "out/optimizer.pt")
    torch.testing.assert_close(exported["state"], whole["state"], rtol=0, atol=0)
    assert exported["state"][1]["sum"].shape == (300,)
    RowWiseAdagrad(build(Tables, dtype).parameters()).load_state_dict(exported)


@on_ranks(2)
def test_refusals():
    with pytest.raises(distopt.StrategyError, match="not over RowWiseAdagrad"):
        pair_of({"lars": True})
    model = nn.ParameterList([torch.ones(3, 4).t()])
    with pytest.raises(distopt.StrategyError, match="Make it contiguous"):
        distopt.wrap(model, RowWiseAdagrad(model.parameters()))
