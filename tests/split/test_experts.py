"""A mixture of experts whose tokens travel by an all-to-all, against one process that has all experts."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import DTensor

import distopt
from tests.checkpoint import format_3
from tests.checkpoint.test_format import command
from tests.places import own_device
from tests.ranks import each_device, on_devices, on_ranks, rank, run, world
from tests.runtime.oracle import (
    FAST,
    MODES,
    OPTIMIZERS,
    STAGE_2,
    TRANSPORTS,
    Layerwise,
    Pair,
    everyones,
    possible_here,
)
from tests.split.layouts import mesh

POSITIONS = 2


class Mixture(nn.Module):
    """Each position has two experts. The second one of the first position gets tokens on odd steps only."""

    def __init__(self, positions):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head, self.positions = nn.Linear(7, 21), nn.Linear(21, 3), positions
        every = [nn.ModuleList([nn.Linear(21, 21), nn.Linear(21, 21)]) for _ in range(POSITIONS)]
        self.experts = nn.ModuleList(every[position] for position in positions)
        self.to(own_device(), torch.float64)

    def forward(self, x, step):
        tokens = self.first(x).tanh()
        if len(self.positions) < POSITIONS:
            tokens = self.exchange(tokens)
        parts = []
        for (one, other), position, part in zip(
            self.experts, self.positions, tokens.chunk(len(self.experts)), strict=True
        ):
            parts.append(other(one(part).tanh()) if position or step % 2 else one(part))
        tokens = torch.cat(parts)
        return self.head(self.exchange(tokens) if len(self.positions) < POSITIONS else tokens).clone()

    def exchange(self, tokens):
        group = mesh(world() // POSITIONS, POSITIONS)["inner"].get_group()
        return all_to_all_single(torch.empty_like(tokens), tokens, group=group)


def loss_of(model, step, *key):
    x = torch.randn(6, 7, generator=torch.Generator().manual_seed(hash((step, *key)) % 2**31))
    x = x.to(own_device(), torch.float64)
    return (model(x, step) - x[:, :3]).square().mean()


class Experts(Pair):
    def __init__(self, strategy=None, optimizer="sgd", fsdp=False):
        self.module = self.model = Mixture([rank() % POSITIONS])
        self.reference, make = Mixture(range(POSITIONS)), OPTIMIZERS.get(optimizer, optimizer)
        self.strategy = {
            "bucket_mb": 0.002,
            "timeout_s": 30,
            "experts": {"match": "experts.*", "ranks": POSITIONS},
        }
        self.strategy |= possible_here(strategy or {})
        self.plain = make(self.reference.parameters())
        if lars := self.strategy.get("lars"):
            self.plain = Layerwise(self.plain, self.reference, lambda name: {} if lars is True else lars)
        self.own, self.batches = rank(), range(world())
        if fsdp:
            fully_shard(self.model, mesh=mesh(world()), ignored_params=set(self.model.experts.parameters()))
        self.optimizer = distopt.wrap(self.model, make(self.model.parameters()), self.strategy)

    def train(self, steps=3, start=0):
        for step in range(start, start + steps):
            self.step(lambda model, other, step=step: loss_of(model, step, other))
        return self

    def check(self, atol=1e-11):
        wanted = self.reference.state_dict()
        for name, value in self.model.state_dict().items():
            value = value.full_tensor() if isinstance(value, DTensor) else value
            theirs = wanted[name.replace("experts.0", f"experts.{rank() % POSITIONS}")]
            torch.testing.assert_close(value, theirs, rtol=1e-9, atol=atol, msg=f"{name}: {{}}".format)
        self.optimizer.check_replicas()


@pytest.mark.slow
@on_ranks(2, 4)
@pytest.mark.parametrize("mode", [*MODES, "fast"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_it_matches_one_process(mode, transport):
    strategy = MODES.get(mode, FAST) | {"transport": transport}
    Experts(strategy).train(4)
    Experts(
        strategy | {"lars": True} | ({} if mode == "overlap" else {"clip": {"max_norm": 0.2}}), "adamw"
    ).train()


@on_devices(4)
def test_experts_travel_as_codes_among_their_copies():
    pair = Experts(FAST | {"compress": {"gradients": "int8", "weights": "int8"}, "transport": "p2p"})
    pair.check = lambda: Experts.check(pair, atol=2e-3)
    pair.train(4)
    with pytest.raises(AssertionError):
        Experts.check(pair)


@on_devices(4)
def test_beside_fsdp_and_with_an_unknown_optimizer():
    Experts({"lars": True, "clip": {"max_norm": 0.2}}, "adamw", fsdp=True).train()
    Experts(STAGE_2, lambda params: torch.optim.RMSprop(params, eps=1e-3)).train()


@on_devices(4)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_torchs_clipping_counts_each_expert_once_and_an_idle_one_stays_idle(set_to_none):
    pair = Experts(STAGE_2 | {"clip": {"max_norm": 0.1}})
    for step in (0, 2, 1, 2):
        loss_of(pair.model, step, rank()).backward()
        sum(loss_of(pair.reference, step, other) for other in range(4)).div(4).backward()
        ours, theirs = (nn.utils.clip_grad_norm_(model.parameters(), 0.2) for model, _ in pair.sides())
        nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.1)
        for _, optimizer in pair.sides():
            optimizer.step()
            optimizer.zero_grad(set_to_none)
        torch.testing.assert_close(ours, theirs)
        pair.check()


@on_devices(4)
def test_unequal_weights_reach_the_experts_of_other_ranks():
    pair, weights = Experts(STAGE_2 | {"accumulate": {"steps": 2}}), [[1, 7, 3, 0], [4, 2, 5, 5]]
    for step, own in enumerate(weights):
        pair.optimizer.backward(loss_of(pair.model, step, rank()), own[rank()])
        pair.optimizer.step()
        pair.optimizer.zero_grad()
    losses = (loss_of(pair.reference, step, other) for step in range(2) for other in range(4))
    pair.follow(losses, [*weights[0], *weights[1]])
    pair.check()


@on_devices(4)
@pytest.mark.filterwarnings("ignore:Skipped an update")
def test_an_inf_in_one_expert_makes_all_skip():
    pair = Experts(STAGE_2 | {"skip_nonfinite": True}, "adamw").train(1)
    hook = pair.model.experts[0][0].bias.register_hook(lambda grad: grad + (torch.inf if rank() == 3 else 0))
    loss_of(pair.model, 1, rank()).backward()
    pair.optimizer.step()
    pair.optimizer.zero_grad()
    hook.remove()
    assert not pair.optimizer.last_step.applied
    pair.train(1, start=2)


@pytest.mark.slow
@pytest.mark.parametrize(("saving", "loading"), [(4, 2), (2, 4), (4, 4)])
@pytest.mark.parametrize("optimizer", ["adamw", torch.optim.Adamax])
@each_device
def test_experts_load_wherever_each_position_has_a_rank(on, saving, loading, optimizer, tmp_path):
    def start(strategy):
        pair = Experts(strategy, optimizer)
        pair.model.experts.register_buffer("seen", torch.tensor(-1), persistent=True)
        return pair

    def save():
        first = Experts(STAGE_2, optimizer).train(2)
        first.model.experts.register_buffer("seen", torch.tensor(rank()))
        return distopt.save(tmp_path, first.model, first.optimizer), first.reference, first.plain.state_dict()

    path, reference, state = run(saving, save, on=on)[0]

    def resume():
        second = start({})
        distopt.load(path, second.model, second.optimizer)
        assert second.model.experts.seen == (rank() if saving == loading else rank() % POSITIONS)
        del second.model.experts.seen
        second.reference.load_state_dict(reference.state_dict())
        second.plain.load_state_dict(copy.deepcopy(state))
        second.train(2, start=2)
        plain = start({"experts": False})
        with pytest.raises(distopt.CheckpointError, match=r"2 different experts.*`ranks: 2`"):
            distopt.load(path, plain.model, plain.optimizer)

    run(loading, resume, on=on)
    assert "--rank" in command("export", path, tmp_path / "out", expect=1)
    command("export", path, tmp_path / "out", "--rank", 1)
    torch.testing.assert_close(
        torch.load(tmp_path / "out/model.pt")["experts.0.1.bias"], reference.experts[1][1].bias
    )


@on_devices(4)
def test_a_ranks_own_state_dict_loads_at_its_position_only():
    first, second = Experts().train(2), Experts()
    shards = everyones(first.optimizer.local_state_dict())
    with pytest.raises(distopt.CheckpointError, match="another rank"):
        second.optimizer.load_state_dict(shards[rank() ^ 1])
    second.optimizer.load_state_dict(shards[rank() ^ 2])
    second.model.load_state_dict(first.model.state_dict())
    second.reference, second.plain = first.reference, first.plain
    second.train(1, start=2)
    with pytest.warns(UserWarning, match="keeps only one"):
        get_state_dict(second.model, second.optimizer)


@on_devices(2, 4)
def test_a_checkpoint_of_format_3_loads():
    model, optimizer = format_3.start()
    distopt.load(Path(format_3.__file__).with_name("format-3"), model, optimizer)
    momentum = optimizer.state[model["expert"]]["momentum_buffer"]
    # By hand: each position's two holders have the slope 1 or 2, and the divisor is 4.
    assert momentum.tolist() == [(1 + rank() % 2) / 2] * 3 == (-model["expert"]).tolist()


@on_devices(3)
def test_a_number_of_ranks_that_does_not_divide_is_refused():
    with pytest.raises(distopt.StrategyError, match="Start a multiple of 2"):
        Experts()
