"""The draws of test_random.py with `compress` on top, against its formulas in one process."""

import random
import warnings
from functools import partial

import pytest
import torch

from tests.ranks import each_device, run, world
from tests.runtime.draws import next_draw
from tests.runtime.rounding import Rounding
from tests.runtime.test_random import DRAWS, MAKE, check_draw, seeds_of

CHUNK = 20


def rounding_for(draw):
    """By the manual: when gradients are reduced, and where their sum goes."""
    group_size = next(filter(None, draw.option("sharded", "group_size")), None)
    shards_gradients = 2 in draw.option("sharded", "stage") or draw.anywhere("offload")
    consumed = shards_gradients or draw.anywhere("accumulate") or draw.anywhere("overlap")
    owned = None not in draw.blocks("sharded") and group_size != 1
    reduce = set(draw.option("accumulate", "reduce"))
    every = "every" in reduce or ("auto" in reduce and shards_gradients and len(set(draw.steps)) == 1)
    return partial(Rounding, twice=not (owned and consumed), every=every, group_size=group_size == 2 and 2)


def check_draws(seeds):
    for seed in seeds:
        pick = random.Random(seed)
        while (draw := next_draw(pick, world(), sorted(MAKE))).refusals() or any(
            draw.option("precision", "state")  # It takes no float64.
        ):
            pass
        sends_weights = None not in draw.blocks("sharded") and not draw.anywhere("offload")
        keys = pick.choice([["gradients", "weights"]] * 2 + [["weights"], ["gradients"]])
        draw.strategy["compress"] = dict.fromkeys(keys if sends_weights else ["gradients"], "int8")
        if any(draw.option("sharded", "group_size")):  # With several groups, `weights` alone is refused.
            draw.strategy["compress"]["gradients"] = "int8"
        if 1 in draw.option("sharded", "group_size"):
            draw.strategy["compress"] = {"gradients": "int8"}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                check_draw(draw, torch.float64, pick, seed, rounding_for(draw))
        except Exception as error:
            raise AssertionError(f"seed {seed}, {draw}") from error


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(CHUNK, DRAWS // 2, CHUNK))]
)
@pytest.mark.parametrize(
    "size", [pytest.param(2, marks=pytest.mark.slow), 3, pytest.param(4, marks=pytest.mark.slow)]
)
@each_device
def test_a_draw_follows_the_formulas(on, size, first):
    run(size, lambda: check_draws(seeds_of(size, first, CHUNK)), on=on)
