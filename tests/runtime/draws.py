"""Random strategies, and which of them the manual says are refused. Nothing here uses distopt.

To draw another stage, give it a row in `BLOCKS`, and one in `RULES` for each combination that it refuses.
Then teach `check_draw` in test_random.py what the stage does.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tests.runtime.oracle import TRANSPORTS

REFUSED_SHARE = 0.2


class Block(NamedTuple):
    chance: float
    values: list
    defaults: dict
    """Of the options that are drawn."""
    per_rank: tuple = ()
    """The options that may differ between ranks. "enabled" is whether the block is on."""


BLOCKS = {
    "accumulate": Block(
        0.4,
        [{"steps": 2}, {"steps": 3, "reduce": "last"}, {"steps": 2, "reduce": "every"}],
        {"reduce": "auto"},
        ("enabled", "steps"),
    ),
    "precision": Block(
        0.55,
        [
            {"master_weights": True},
            {"master_weights": True},
            {"master_weights": "packed"},
            {"master_weights": "packed", "state": "fp32"},
            {"master_weights": True, "loss_scale": {"growth_interval": 1}},
            {"loss_scale": 256},
            {"loss_scale": {"growth_interval": 1}},
        ],
        {"master_weights": False, "state": None, "loss_scale": None},
    ),
    "skip_nonfinite": Block(0.35, [True], {}),
    "skip_spikes": Block(0.3, [{"sigmas": 0.1, "window": 4}], {}),
    "monitor": Block(0.35, [True], {}),
    "clip": Block(
        0.4,
        [{"max_norm": 0.2}, {"max_norm": 50}, {"max_value": 2**-4}, {"max_norm": 0.2, "max_value": 2**-4}],
        {"max_norm": None, "max_value": None},
    ),
    "lars": Block(
        0.4,
        [True, {"coeff": 0.05, "exclude": [{"ndim": 1}]}, {"weight_decay": 0}],
        {},
        ("enabled", "coeff", "exclude", "weight_decay"),
    ),
    "sharded": Block(
        0.8,
        [True, {"stage": 2}, {"share": 0.3}],
        {"stage": 1, "share": 1, "group_size": None},
        ("enabled", "share"),
    ),
    "overlap": Block(
        0.6, [True, {"into": "forward"}, {"into": "auto"}], {"into": "backward"}, ("enabled", "into")
    ),
    "offload": Block(0.25, [True], {}, ("enabled",)),
    "ema": Block(
        0.3, [True, {"decay": 0.6}, {"decay": 0.6, "warmup": True}], {"decay": 0.999, "warmup": False}
    ),
}


@dataclass
class Draw:
    size: int
    strategy: dict
    optimizer: str
    ddp: dict | None

    def blocks(self, key):
        """Each rank's options of a block, or None where it is off."""
        result = []
        for index in range(self.size):
            base, override = self.strategy[key], self.strategy["ranks"].get(index, {}).get(key)
            options = dict(BLOCKS[key].defaults)
            for layer in (base, override):
                options |= layer if isinstance(layer, dict) else {}
            result.append(None if (base if override is None else override) is False else options)
        return result

    def option(self, key, name, off=None):
        """Each rank's value of one option."""
        return [off if block is None else block.get(name) for block in self.blocks(key)]

    def anywhere(self, key):
        return any(block is not None for block in self.blocks(key))

    @property
    def steps(self):
        return self.option("accumulate", "steps", off=1)

    @property
    def shares(self):
        return self.option("sharded", "share", off=1)

    @property
    def kernels(self):
        return [self.strategy["ranks"].get(index, {}).get("kernel", "auto") for index in range(self.size)]

    def refusals(self):
        """The rules that this draw breaks."""
        return [rule for rule, is_broken in RULES.items() if is_broken(self)]


def differ(values):
    return any(value != values[0] for value in values)


def _differs_where_it_must_not(key):
    def is_broken(draw):
        free, blocks = BLOCKS[key].per_rank, draw.blocks(key)
        on = [block for block in blocks if block is not None]
        common = [{name: value for name, value in block.items() if name not in free} for block in on]
        return differ(common) or ("enabled" not in free and 0 < len(on) < draw.size)

    return is_broken


def _differ_between_groups(draw, values):
    size = next(filter(None, draw.option("sharded", "group_size")), draw.size)
    return any(differ(values[position::size]) for position in range(size))


def _too_late(draw):
    return "backward" in draw.option("overlap", "into")


# By the key that the error must name, and what is wrong with it.
RULES = {(key, "differs between ranks"): _differs_where_it_must_not(key) for key in BLOCKS} | {
    ("clip", "with overlap into backward"): lambda d: _too_late(d) and any(d.option("clip", "max_norm")),
    ("skip_nonfinite", "with overlap into backward"): lambda d: _too_late(d) and d.anywhere("skip_nonfinite"),
    ("skip_spikes", "with overlap into backward"): lambda d: _too_late(d) and d.anywhere("skip_spikes"),
    ("precision.loss_scale", "with overlap into backward"): lambda d: (
        _too_late(d) and any(d.option("precision", "loss_scale"))
    ),
    ("offload", "with overlap into backward"): lambda d: _too_late(d) and d.anywhere("offload"),
    ("offload", "for an unknown optimizer"): lambda d: d.optimizer == "rmsprop" and d.anywhere("offload"),
    ("offload", "differs without sharding"): lambda d: (
        not d.anywhere("sharded") and differ(d.blocks("offload"))
    ),
    ("offload", "differs between groups"): lambda d: _differ_between_groups(d, d.blocks("offload")),
    ("precision", "packed for an unknown optimizer"): lambda d: (
        d.optimizer == "rmsprop" and "packed" in d.option("precision", "master_weights")
    ),
    ("accumulate.reduce", "`every` with unequal steps"): lambda d: (
        "every" in d.option("accumulate", "reduce") and differ(d.steps)
    ),
    ("accumulate.steps", "unequal under DDP"): lambda d: d.ddp is not None and differ(d.steps),
    ("lars", "over an unknown optimizer"): lambda d: d.optimizer == "rmsprop" and d.anywhere("lars"),
    ("lars", "differs without sharding"): lambda d: not d.anywhere("sharded") and differ(d.blocks("lars")),
    ("lars", "differs between groups"): lambda d: _differ_between_groups(d, d.blocks("lars")),
    ("kernel", "for an unknown optimizer"): lambda d: d.optimizer == "rmsprop" and set(d.kernels) != {"auto"},
    ("kernel", "differs without sharding"): lambda d: not d.anywhere("sharded") and differ(d.kernels),
    ("kernel", "differs between groups"): lambda d: _differ_between_groups(d, d.kernels),
    ("sharded.share", "is 0 everywhere"): lambda d: not any(d.shares),
    ("sharded.share", "differs between groups"): lambda d: _differ_between_groups(d, d.shares),
}


def _any_draw(pick, size, optimizers):
    def block(key, chance):
        return pick.choice(BLOCKS[key].values) if pick.random() < chance else False

    strategy = {key: block(key, BLOCKS[key].chance) for key in BLOCKS}
    strategy |= {"transport": pick.choice(TRANSPORTS), "bucket_mb": pick.choice([1e-6, 0.002, 1])}
    overrides = [
        lambda: {"overlap": block("overlap", 0.7)},
        lambda: {"sharded": pick.choice([False, {"share": 0}, {"share": 2.5}])},
        lambda: {"accumulate": {"steps": pick.randint(1, 3)}},
        lambda: {"kernel": pick.choice(["reference", "foreach", "fused"])},
        lambda: {"offload": block("offload", 0.5)},
        lambda: {"lars": block("lars", 0.7)},
        lambda: {key: block(key, 0.5) for key in pick.sample(sorted(BLOCKS), 1)},
    ]
    strategy["ranks"] = {index: pick.choice(overrides)() for index in range(size) if pick.random() < 0.45}
    if size == 4:
        options = strategy["sharded"] if isinstance(strategy["sharded"], dict) else {}
        strategy["sharded"] = options | {"group_size": pick.choice([1, 2, 2, 2, 2, 2])}
        if pick.random() < 0.6:  # Most overrides are refused unless the groups are alike.
            ranks = strategy["ranks"]
            strategy["ranks"] = {index: ranks[index % 2] for index in range(size) if index % 2 in ranks}
    ddp = {"find_unused_parameters": True, "gradient_as_bucket_view": pick.random() < 0.5}
    return Draw(size, strategy, pick.choice(optimizers), ddp if pick.random() < 0.25 else None)


def next_draw(pick, size, optimizers):
    """Most are valid. The others break exactly one rule, so that a second cannot hide a missing check."""
    if pick.random() < REFUSED_SHARE:
        candidates = [_any_draw(pick, size, optimizers) for _ in range(100)]
        by_rule = {rules[0]: draw for draw in candidates if len(rules := draw.refusals()) == 1}
        return by_rule[pick.choice(sorted(by_rule))]  # A rule that is seldom broken gets its turn too.
    while (draw := _any_draw(pick, size, optimizers)).refusals():
        pass
    return draw
