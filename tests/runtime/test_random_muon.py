"""Muon under the random strategies and per-rank overrides of test_random.py."""

import random
import warnings
from functools import partial
from unittest import mock

import pytest
import torch

from tests.ranks import each_place, run
from tests.runtime import test_random
from tests.runtime.draws import next_draw
from tests.split.test_muon import beside_adamw, exact

DRAWS = 15


def check_draws(size):
    warnings.filterwarnings("ignore", "Skipped an update")
    make = beside_adamw(partial(exact, row_beta=0.9))
    for seed in range(DRAWS):
        pick = random.Random(f"muon {size} {seed}")
        draws = iter(partial(next_draw, pick, size, ["adamw"]), None)
        draw = next(
            d
            for d in draws
            if not (d.refusals() or d.anywhere("lars") or any(d.option("precision", "state")))
        )
        with (
            mock.patch.dict(test_random.MAKE, adamw=make),
            mock.patch.object(test_random, "Layerwise", lambda x, *_: x),
        ):
            try:
                test_random.check_draw(draw, torch.float64, pick, seed)
            except Exception as error:
                raise AssertionError(f"seed {seed}: {draw}") from error


@pytest.mark.slow
@each_place
@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_draw_matches_one_process(on, size):
    run(size, partial(check_draws, size), on=on)
