"""Random models, strategies and per-rank overrides: each draw equals one process, or is refused up front.

DISTOPT_DRAWS sets the number of draws per world size, for a longer run.
"""

import os
import random
import re
import warnings

import pytest
import torch
from torch import nn

import distopt
from tests.ranks import rank, run, world
from tests.runtime.oracle import OPTIMIZERS, TRANSPORTS, Layerwise, Pair, bits, build, everyones, loss_of

DRAWS = int(os.environ.get("DISTOPT_DRAWS", 100))
CHUNK = 50
RULES = OPTIMIZERS | {"rmsprop": lambda params: torch.optim.RMSprop(params, lr=0.01, eps=1e-3)}


class Drawn(nn.Module):
    def __init__(self, widths, tied, frozen):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in zip([7, *widths], widths, strict=False))
        self.heads = nn.ModuleList(nn.Linear(widths[-1], 3) for _ in range(2))
        if tied:
            self.heads[1].weight = self.heads[0].weight
        self.layers[0].bias.requires_grad_(not frozen)

    def forward(self, x, head):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.heads[head](x)


def draw_strategy(pick, size):
    def maybe(chance, *values):
        return pick.choice(values) if pick.random() < chance else False

    blocks = {
        "accumulate": lambda p: maybe(
            p, {"steps": 2}, {"steps": 3, "reduce": "last"}, {"steps": 2, "reduce": "every"}
        ),
        "precision": lambda p: maybe(
            p / 2, True, {"loss_scale": 256}, {"loss_scale": {"growth_interval": 1}}
        ),
        "skip_nonfinite": lambda p: maybe(p / 2, True),
        "clip": lambda p: maybe(p * 0.7, {"max_norm": 0.2}, {"max_norm": 50}),
        "lars": lambda p: maybe(p, True, {"coeff": 0.05, "exclude": [{"ndim": 1}]}, {"weight_decay": 0}),
        "sharded": lambda p: maybe(p * 2, True, {"stage": 2}, {"share": 0.3}),
        "overlap": lambda p: maybe(p * 1.4, True, {"into": "forward"}),
    }
    strategy = {key: block(0.4) for key, block in blocks.items()}
    strategy |= {"transport": pick.choice(TRANSPORTS), "bucket_mb": pick.choice([1e-6, 0.002, 1])}
    overrides = [
        lambda: {"overlap": blocks["overlap"](0.5)},
        lambda: {"sharded": pick.choice([False, {"share": 0}, {"share": 2.5}])},
        lambda: {"accumulate": {"steps": pick.randint(1, 3)}},
        lambda: {"kernel": pick.choice(["reference", "foreach", "fused"])},
        lambda: {"lars": blocks["lars"](0.7)},
        lambda: {key: block(0.5) for key, block in pick.sample(sorted(blocks.items()), 1)},
    ]
    strategy["ranks"] = {index: pick.choice(overrides)() for index in range(size) if pick.random() < 0.35}
    if size == 4:
        options = strategy["sharded"] if isinstance(strategy["sharded"], dict) else {}
        strategy["sharded"] = options | {"group_size": pick.choice([1, 2, 2, 2, 2, 2])}
        if pick.random() < 0.6:  # Most overrides are refused unless the groups are alike.
            ranks = strategy["ranks"]
            strategy["ranks"] = {index: ranks[index % 2] for index in range(size) if index % 2 in ranks}
    return strategy


def on_rank(strategy, index, key):
    """A block as one rank has it, merged here so that the oracle does not lean on distopt's reader."""
    base, override = strategy[key], strategy["ranks"].get(index, {}).get(key)
    if (base if override is None else override) is False:
        return None
    return {
        name: value for block in (base, override) if isinstance(block, dict) for name, value in block.items()
    }


def check_draw(seed):
    """False if the draw was refused."""
    pick, size = random.Random(seed), world()
    strategy, rule = draw_strategy(pick, size), pick.choice(sorted(RULES))
    shape = (
        [pick.choice([1, 5, 16, 40]) for _ in range(pick.randint(1, 3))],
        pick.random() < 0.3,
        pick.random() < 0.3,
    )
    ddp = (
        {"find_unused_parameters": True, "gradient_as_bucket_view": pick.random() < 0.5}
        if pick.random() < 0.25
        else None
    )
    model = build(lambda: Drawn(*shape), seed=seed)
    before = bits(model)
    try:
        pair = Pair(strategy, RULES[rule], model, ddp)
    except distopt.StrategyError:
        assert everyones("refused") == ["refused"] * size and bits(model) == before
        return False
    everyones("accepted")

    listed = re.findall(r"rank (\d) applies .* to: (.*)", str(pair.optimizer.plan))
    owner = {name: int(index) for index, names in listed for name in names.split(", ")}
    inner = getattr(pair.plain, "optimizer", pair.plain)
    pair.plain = Layerwise(inner, pair.reference, lambda name: on_rank(strategy, owner.get(name, 0), "lars"))
    pair.strategy["clip"] = on_rank(strategy, 0, "clip") or {}
    steps = [(on_rank(strategy, index, "accumulate") or {"steps": 1})["steps"] for index in range(size)]
    scaled = "loss_scale" in (on_rank(strategy, 0, "precision") or {})

    for update in range(3):
        # A weight of None is a plain backward, and -1 is none at all.
        choices = [1, 7, 0, *([] if scaled else [None, None]), *([] if ddp else [-1])]
        work = [
            (index, part, pick.choice(choices), pick.randrange(2))
            for index in range(size)
            for part in range(steps[index])
        ]
        for index, part, weight, head in work:
            if index == rank():
                if weight != -1:
                    loss = loss_of(pair.model, update, part, index, head=head)
                    loss.backward() if weight is None else pair.optimizer.backward(loss, weight)
                pair.optimizer.step()
                pair.optimizer.zero_grad()
        weights = [1 if weight is None else max(weight, 0) for _, _, weight, _ in work]
        assert pair.optimizer.last_step.weight == sum(weights)
        if any(weights):
            pair.follow(
                (loss_of(pair.reference, update, part, i, head=head) for i, part, _, head in work), weights
            )
        pair.check()
        for optimizer in (pair.optimizer, pair.plain):
            optimizer.param_groups[0]["lr"] *= 0.8
    pair.optimizer.close()
    return True


def check_draws(seeds):
    accepted = 0
    for seed in seeds:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                accepted += check_draw(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {draw_strategy(random.Random(seed), world())}") from error
    return accepted


@pytest.mark.parametrize("first", range(0, DRAWS, CHUNK))
@pytest.mark.parametrize("size", [2, 3])
def test_a_draw_matches_one_process_or_is_refused(size, first):
    seeds = range(size * 10**6 + first, size * 10**6 + first + CHUNK)
    accepted, *_ = run(size, lambda: check_draws(seeds))
    print(f"accepted {accepted} of {CHUNK}")
    assert accepted >= CHUNK // 4


@pytest.mark.parametrize("first", range(0, DRAWS, 2 * CHUNK))
def test_a_draw_with_groups_matches_one_process_or_is_refused(first):
    seeds = range(4 * 10**6 + first, 4 * 10**6 + first + CHUNK // 3)
    accepted, *_ = run(4, lambda: check_draws(seeds))
    print(f"accepted {accepted} of {len(seeds)}")
    assert accepted >= len(seeds) // 4
