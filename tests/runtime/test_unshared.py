"""What is each rank's own stays so, and all other buffers are synced, whenever they were registered."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distopt
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import (
    MODES,
    OPTIMIZERS,
    SMALL_BUCKETS,
    Pair,
    assert_same_weights,
    bits,
    build,
    everyones,
    loss_of,
)

modes = pytest.mark.parametrize("mode", MODES)
OWN = ["extra.weight", "extra.bias", "cache"]


def mixture(listed):
    model = build(seed=rank())
    model.register_buffer("cache", torch.full([1 + rank()], rank()))
    model.register_buffer("common", torch.tensor(rank()))
    if listed:
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, OWN)
    return model


def train(model, optimizer, steps):
    for step in steps:
        loss_of(model, step, rank()).backward()
        optimizer.step()
        optimizer.zero_grad()


@on_ranks(2, 3)
@modes
@pytest.mark.parametrize("how", ["ignore list", "unshared"])
@pytest.mark.parametrize("rule", ["sgd", "adamw"])
def test_it_trains_as_under_ddp_with_that_ignore_list_and_resumes(rule, how, mode, tmp_path):
    def wrapped():
        model = mixture(how == "ignore list")
        strategy = (
            SMALL_BUCKETS | MODES[mode] | ({"unshared": ["extra.*", "cache"]} if how == "unshared" else {})
        )
        return model, distopt.wrap(model, OPTIMIZERS[rule](model.parameters()), strategy)

    reference, first, second = mixture(True), wrapped(), wrapped()
    train(DistributedDataParallel(reference), OPTIMIZERS[rule](reference.parameters()), range(14))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*drifted")
        train(*first, range(2))
        distopt.load(distopt.save(tmp_path, *first), *second)
        train(*second, range(2, 14))
    assert_same_weights(second[0], reference)
    assert second[0].cache.tolist() == [rank()] * (1 + rank()) and second[0].common == 0
    assert len(set(everyones(bits(second[0].extra)))) == world()


@on_ranks(2)
@modes
def test_without_sync_buffers_each_rank_keeps_its_own(mode):
    model = mixture(False)
    optimizer = distopt.wrap(
        model, OPTIMIZERS["sgd"](model.parameters()), MODES[mode] | {"sync_buffers": False}
    )
    train(model, optimizer, range(2))
    optimizer.check_replicas()
    assert model.common == rank() and len(model.cache) == 1 + rank()


@on_ranks(2)
def test_under_ddp_the_keys_are_applied_or_refused():
    def wrap(strategy, listed=True, **options):
        ddp = DistributedDataParallel(mixture(listed), **options)
        return ddp.module, distopt.wrap(ddp, OPTIMIZERS["sgd"](ddp.parameters()), strategy)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        assert (
            wrap({"unshared": "extra.*", "sync_buffers": False}, broadcast_buffers=False)[0].common == rank()
        )
    with pytest.raises(distopt.StrategyError, match=r"sync_buffers.*broadcast_buffers=False"):
        wrap({"sync_buffers": False})
    with pytest.raises(distopt.StrategyError, match=r"unshared.*DDP would still keep head.weight"):
        wrap({"unshared": "head.*"})


@on_ranks(2)
def test_a_pattern_that_matches_nothing_or_differs_by_rank_is_refused():
    with pytest.raises(
        distopt.StrategyError, match=r'"\*.cach" matches none of the model\'s parameters and buf'
    ):
        Pair({"unshared": "*.cach"})
    with pytest.raises(distopt.StrategyError, match=r"unshared on rank 1: it differs"):
        Pair({"ranks": {1: {"unshared": "head.*"}}})


@on_ranks(2)
@modes
def test_buffers_and_modules_that_are_added_later_are_synced(mode):
    model = build()
    model.head.register_buffer("cache", None)
    pair = Pair(MODES[mode] | {"unshared": "*.cache"}, model=model)
    pair.train(1)
    model.first.register_buffer("seen", torch.tensor(rank() + 5))
    with torch.inference_mode():
        model.second.register_buffer("table", torch.tensor(rank() + 6))
    model.head.cache = torch.tensor(rank())
    model.watcher = nn.BatchNorm1d(2, affine=False)
    model.watcher.running_mean += rank() + 7
    pair.train(1, 1)
    loss_of(model, 0)
    assert (model.first.seen, model.second.table, model.head.cache) == (5, 6, rank())
    assert model.watcher.running_mean.tolist() == [7, 7]


@on_ranks(2)
@modes
def test_late_buffers_that_differ_between_ranks_are_left_alone_with_one_warning(mode):
    model = build()
    model.register_buffer("common", torch.tensor(0))
    pair = Pair(MODES[mode], model=model, reference=copy.deepcopy(model))
    model.common += rank()
    if rank() == 0:
        model.register_buffer("log", torch.ones(3))
    with pytest.warns(UserWarning, match="registered after wrap") as caught:
        pair.train(3)
    assert len(caught) == 1 and model.common == 0
