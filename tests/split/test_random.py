"""Random strategies on random layouts match one process. DISTOPT_DRAWS sets their number."""

import contextlib
import random

import pytest

from tests.ranks import each_place, run
from tests.runtime.oracle import TRANSPORTS
from tests.runtime.test_random_loops import DRAWS
from tests.split import layouts, test_experts


def check_draw(seed):
    pick = random.Random(seed)
    layout, steps = pick.choice([*layouts.SPLIT, "experts", "experts"]), pick.choice([1, 1, 2])
    into = pick.choice([None, "auto", *([] if layout in layouts.UNDER_FSDP else ["backward", "forward"])])
    late = into != "backward"
    strategy = {
        "bucket_mb": pick.choice([1e-6, 0.002, 1]),
        "transport": pick.choice(TRANSPORTS),
        "sharded": layout not in layouts.UNDER_FSDP and pick.choice([False, True, {"stage": 2}]),
        "overlap": bool(into) and {"into": into},
        "accumulate": steps > 1 and {"steps": steps, "reduce": pick.choice(["last", "every"])},
        "precision": late and pick.choice([False, {"loss_scale": 64}]),
        "lars": pick.choice([False, True, {"exclude": [{"ndim": 1}]}]),
        **{key: pick.random() < 0.4 for key in ("monitor", "ema", "offload")},
        "skip_nonfinite": late and pick.random() < 0.4,
        "skip_spikes": late and pick.random() < 0.4 and {"sigmas": 0.1, "window": 4},
    } | pick.choice([{}, {"clip": {"max_value": 0.05}}, *[{"clip": {"max_norm": 0.3}}] * late])
    strategy["offload"] &= late
    if layout in ("fsdp", "hybrid") and pick.random() < 0.6:  # distopt does the splitting.
        blocks, group_size = pick.choice([None, "blocks.*.up", "*"]), 2 if layout == "hybrid" else None
        options = {"blocks": blocks, "group_size": group_size, "reshard": pick.random() < 0.5}
        layout, strategy["sharded"] = "data", {"stage": 3, **options}
    optimizer = pick.choice(["sgd", "adamw", "adagrad"])
    try:
        if layout == "experts":
            pair, loss_of = test_experts.Experts(strategy, optimizer), test_experts.loss_of
        else:
            pair, loss_of = layouts.Split(layout, strategy, optimizer), layouts.loss_of
        for update in range(4):
            keys = [(update, micro, other) for micro in range(steps) for other in pair.batches]
            weights = [pick.choice([1, 3, 8, 0] if key[2] else [2, 5]) for key in keys]
            for key, weight in zip(keys, weights, strict=True):
                if key[2] == pair.own:
                    pair.optimizer.backward(loss_of(pair.model, *key), weight)
                    pair.optimizer.step()
                    pair.optimizer.zero_grad()
            with pair.optimizer.asleep() if pick.random() < 0.3 else contextlib.nullcontext():
                pair.follow((loss_of(pair.reference, *key) for key in keys), weights)
        pair.check()
        pair.optimizer.close()
    except Exception as error:
        raise AssertionError(f"seed {seed}: {layout}, {optimizer}, {strategy}") from error


@pytest.mark.filterwarnings("ignore:Skipped an update")
@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(10, DRAWS, 10))]
)
@pytest.mark.filterwarnings("ignore:Skipped an update")
@each_place
def test_a_draw_matches_one_process(on, first):
    run(4, lambda: [check_draw(seed) for seed in range(first, first + 10)], on=on)
