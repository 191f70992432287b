"""Muon in the chain, from a strategy's block, and in the plan."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import distopt
from distopt.kernels.orthogonal import operations
from distopt.meta import Chain
from distopt.optim import Muon
from distopt.plan import ParamSpec, Plan, Setting
from distopt.runtime.setup import planner
from distopt.strategy import resolve_world
from tests.checkpoint.runs import assert_identical
from tests.optim.test_muon import TORCHS
from tests.places import own_device
from tests.ranks import on_devices, on_ranks, on_simulated, rank
from tests.runtime.oracle import FAST, FORWARD, MODES, STAGE_2, Pair, bits, build, loss_of
from tests.simulated import device
from tests.split.test_muon import beside_adamw, exact

CHAINS = MODES | {
    "clip and accumulate": FAST | {"clip": {"max_norm": 0.2}, "ema": True},
    "skip": FORWARD | {"skip_nonfinite": True},
    "shares": STAGE_2 | {"ranks": {0: {"sharded": {"share": 0}}, 1: {"sharded": {"share": 2.5}}}},
    "mirror": {"sharded": True, "ranks": {1: {"sharded": False}}},
    "offload": STAGE_2 | {"offload": True},
}


@on_devices(3)
@pytest.mark.parametrize("chain", CHAINS)
def test_it_equals_one_process(chain):
    Pair(CHAINS[chain], beside_adamw(partial(exact, row_beta=0.9))).train(3)


@on_ranks(2)
@pytest.mark.parametrize("options", TORCHS, ids=str)
def test_torchs_muon_is_a_known_rule_whose_state_passes_both_ways(options):
    pair = Pair(FAST, beside_adamw(partial(torch.optim.Muon, **options)))
    assert "does not know" not in str(pair.optimizer.plan)
    for step in range(
        4
    ):  # All ranks have one batch: the iteration is in bf16, which would magnify a rounding.
        for model, optimizer in pair.sides():
            loss_of(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
        saved, (plain, _) = copy.deepcopy(pair.optimizer.state_dict()), pair.plain
        own = {key: entry for key, entry in saved["state"].items() if "momentum_buffer" in entry}
        torch.testing.assert_close(own, plain.state_dict()["state"])
        plain.load_state_dict({"state": own, "param_groups": saved["param_groups"][:1]})
        pair.optimizer.load_state_dict(saved | {"state": saved["state"] | plain.state_dict()["state"]})
    pair.check(rtol=0, atol=1e-6)


STORAGE = {
    "masters": {"precision": {"master_weights": True}},
    "packed": {"precision": {"master_weights": "packed", "state": "fp32"}},
    "bf16": {"precision": {"master_weights": True, "state": "bf16"}},
    "int8": {"precision": {"master_weights": True, "state": "int8"}},
    "compress": {"precision": {"master_weights": True}, "compress": {"weights": "int8", "gradients": "int8"}},
}


@on_devices(2)
@pytest.mark.parametrize("storage", STORAGE)
def test_compact_forms_stay_near_fp32_and_a_skip_changes_nothing(storage, tmp_path):
    def start(dtype, strategy):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(40, 24).bfloat16().to(dtype) / 8 for _ in range(3)).to(
            own_device()
        )
        optimizer = Muon(model.parameters(), lr=0.01, ns_dtype=torch.float32, row_beta=0.9)
        return model, distopt.wrap(model, optimizer, strategy | {"skip_nonfinite": True})

    def train(model, optimizer, steps, factor=1.0):
        for step in steps:
            torch.manual_seed(step)
            sum((p * torch.randn(p.shape).bfloat16().to(p) * factor).sum() for p in model).backward()
            optimizer.step()
            optimizer.zero_grad()
        state = copy.deepcopy(optimizer.state_dict()["state"])
        return torch.stack(
            [entry.get("master_weight", p) for entry, p in zip(state.values(), model, strict=True)]
        ), state

    plain, ours, resumed = (
        start(torch.float32, {}),
        *(start(torch.bfloat16, STAGE_2 | STORAGE[storage]) for _ in range(2)),
    )
    before = torch.stack(list(plain[0])).detach()
    expected, (weights, state) = train(*plain, range(3))[0], train(*ours, range(3))
    error = ((weights - expected).norm() / (expected - before).norm()).item()
    assert error < (1e-4 if storage in ("masters", "packed") else 0.05)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped an update")
        assert_identical(train(*ours, [9], torch.nan)[1], state)
    distopt.load(distopt.save(tmp_path, *ours), *resumed)
    assert_identical(train(*resumed, [3]), train(*ours, [3]))


@on_simulated(2)
def test_the_host_never_waits():
    model = build(dtype=torch.float32)
    strategy = FAST | {"optimizer": {"name": "muon", "row_beta": 0.9}, "clip": {"max_norm": 1}}
    optimizer, x = distopt.wrap(model, strategy=strategy), torch.ones(2, 7).to(own_device())
    for step in range(6):
        before = device.synchronisations()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert step < 3 or device.synchronisations() == before


@on_devices(2)
def test_in_a_list_compact_state_and_offload_serve_those_that_can_take_them():
    model = build(dtype=torch.float32)
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    strategy = STAGE_2 | {"precision": {"state": "int8"}, "offload": True}
    optimizer = distopt.wrap(model, [Muon(matrices), torch.optim.RMSprop(others)], strategy)
    plan, before = str(optimizer.plan), bits(model)
    assert "`precision.state` does not apply to RMSprop" in plan and "stored as int8" in plan
    assert ("leaves the state of RMSprop" in plan) == (own_device().type != "cpu")
    loss_of(model, rank()).backward()
    optimizer.step()
    optimizer.check_replicas()
    assert bits(model) != before and optimizer.state[model.first.bias]["square_avg"].any()


@on_ranks(2)
def test_a_checkpoint_from_when_torchs_muon_was_unknown_loads(tmp_path):
    def start(kind):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in ((7, 9), (9, 9), (9, 3)))).double()
        return model, distopt.wrap(model, kind(model.parameters()), FAST)

    def train(model, optimizer):
        loss_of(model, rank()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.state_dict()

    old, new, moved = (
        start(type("Muon", (torch.optim.Muon,), {})),
        *(start(torch.optim.Muon) for _ in range(2)),
    )
    train(*old)
    distopt.load(distopt.save(tmp_path, *old), *new)
    moved[0].load_state_dict(old[0].state_dict())
    moved[1].load_state_dict(copy.deepcopy(old[1].state_dict()))
    expected = train(*old)
    for run in (new, moved):
        torch.testing.assert_close(train(*run), expected, rtol=0, atol=1e-9)


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.stem, self.head = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.Linear(4, 9)
        self.places, self.experts = nn.Parameter(torch.ones(1, 5, 4)), nn.Parameter(torch.ones(2, 4, 4))
        self.blocks = nn.ModuleList(
            nn.ModuleDict({"output": nn.Linear(4, 4), "qkv": nn.Linear(4, 12)}) for _ in range(2)
        )


@pytest.mark.parametrize(
    ("block", "taken"),
    [
        ({}, "experts, blocks.*.output.weight, blocks.*.qkv.weight."),
        ({"flatten": True, "exclude": ["*.qkv.*", "experts"]}, "stem.weight, blocks.*.output.weight."),
    ],
)
def test_the_block_gives_muon_the_hidden_matrices_and_the_plan_says_so(block, taken):
    rest = {"name": "sgd", "lr": 0.5, "groups": [{"match": "head.*", "lr": 0.25}]}
    own = {
        "name": "muon",
        "ns_dtype": "float32",
        "groups": [{"match": "*.output.*", "split": [1, 3]}],
        "rest": rest,
    }
    optimizer = distopt.wrap(Zoo(), strategy={"optimizer": own | block})
    muon, sgd = (line for line in str(optimizer.plan).splitlines() if " takes " in line)
    assert muon.startswith("note: Muon") and muon.endswith(f"elements: {taken}") and "tokens.weight" in sgd
    shown = [(group["lr"], group.get("split"), group.get("ns_dtype")) for group in optimizer.param_groups]
    assert shown == [
        (1e-3, (1, 3), torch.float32),
        (1e-3, None, torch.float32),
        (0.25, None, None),
        (0.5, None, None),
    ]


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ({"optimizer": {"name": "adamw", "rest": {"name": "sgd"}}}, "takes all parameters"),
        ({"optimizer": {"name": "muon", "betas": [0.9, 0.9]}}, "muon has no such option"),
        ({"optimizer": {"name": "muon", "exclude": "nothing"}}, "optimizer.exclude"),
        ({"optimizer": {"name": "muon", "exclude": "*"}}, "no hidden matrices"),
        ({"optimizer": {"name": "muon", "split": 5}}, "does not divide"),
        ({"optimizer": {"name": "muon"}, "lars": True}, "not over Muon"),
    ],
)
def test_what_does_not_fit_is_refused(strategy, message):
    with pytest.raises(distopt.StrategyError, match=message):
        distopt.wrap(Zoo(), strategy=strategy)


@pytest.mark.parametrize(("ranks", "limit"), [(8, 1.05), (64, 1.15)])
def test_a_7b_llama_is_dealt_evenly_into_buckets_with_equal_parts(ranks, limit):
    shapes = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]
    specs = [
        ParamSpec(str(n), shape, "bfloat16", shape[0] * shape[1], 0, 0, 1, cost=operations(*shape, 5))
        for n, shape in enumerate(shapes * 32)
    ]
    policy = Chain(resolve_world(distopt.Strategy("fast"), ranks)).policy
    plan = Plan(specs, policy, Setting(25 * 2**20, "collective", "nccl"), range(ranks))
    assert sum(plan.operations) == sum(spec.cost for spec in specs)
    assert max(plan.operations) <= limit * sum(plan.operations) / ranks
    assert all(isinstance(bucket.cuts, range) for bucket in plan._buckets)
    assert sum(bucket.size for bucket in plan._buckets) <= 1.06 * sum(spec.numel for spec in specs)


@on_devices(1)
def test_on_an_accelerator_more_matrices_share_their_launches_unless_the_size_is_given():
    def buckets(strategy):
        model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(8))).to(own_device())
        optimizer = distopt.wrap(model, distopt.optim.Muon(model.parameters()), strategy)
        count = len(optimizer.plan._buckets)
        assert ("or 8.0 KiB for Muon" in str(optimizer.plan)) == (count == 1)
        return count

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(planner._AUTO_BUCKET_MB, own_device().type, 2**-9)
        assert (buckets({}), buckets({"bucket_mb": 2**-9})) == (4 if own_device().type == "cpu" else 1, 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_the_adapters_of_an_embedding_and_a_head_are_not_hidden_matrices():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["tokens", "qkv"], modules_to_save=["head"])
    optimizer = distopt.wrap(model := peft.get_peft_model(Zoo(), config), strategy="muon")
    muon = set(optimizer.param_groups[0]["params"])
    taken = [name for name, param in model.named_parameters() if param in muon and param.requires_grad]
    assert len(taken) == 4 and all(".qkv." in name for name in taken)
