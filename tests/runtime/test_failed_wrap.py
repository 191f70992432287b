"""A `wrap` that fails leaves the model and the optimizer as they were, and nothing open."""

import copy
import threading

import pytest
import torch
from torch.distributed import distributed_c10d
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt.runtime.buckets.store import Store
from distopt.runtime.core import context
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import MODES, OPTIMIZERS, SMALL_BUCKETS, Pair, bits, build, loss_of


def open_things():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("distopt")]
    return len(distributed_c10d._world.pg_map), len(threads)


def stepped(model, optimizer):
    loss_of(model, 0).backward()
    optimizer.step()
    optimizer.zero_grad()


def out_of_memory(*_):
    raise torch.OutOfMemoryError("no room")


@on_ranks(2)
@pytest.mark.parametrize("mode", ["plain", "stage2", "overlap"])
@pytest.mark.parametrize("ddp", [False, True])
@pytest.mark.parametrize("cause", ["state", "memory on one rank", "transport", "strategy"])
def test_nothing_has_changed(cause, ddp, mode):
    module = build()
    optimizer = OPTIMIZERS["adamw"](module.parameters())
    stepped(module, optimizer)
    model = DistributedDataParallel(module) if ddp else module
    module.head.bias.data += rank()
    twin, twins_optimizer = copy.deepcopy((module, optimizer))
    alias, before, entry = module.first.weight.data, open_things(), optimizer.state[module.head.weight]
    strategy = SMALL_BUCKETS | MODES[mode] | ({"lars": {"exclude": "typo"}} if cause == "strategy" else {})
    with pytest.MonkeyPatch.context() as patch, pytest.raises((distopt.DistoptError, torch.OutOfMemoryError)):
        if cause == "state":
            patch.setitem(entry, "exp_avg", torch.zeros(2, 2))
        if cause == "memory on one rank" and rank():
            patch.setattr(Store, "allocate", out_of_memory)
        if cause == "transport":
            patch.setattr(context, "connect", out_of_memory)
        distopt.wrap(model, optimizer, strategy)
    assert open_things() == before and bits(module) == bits(twin)
    stepped(module, optimizer), stepped(twin, twins_optimizer)
    assert bits(module) == bits(twin) and torch.equal(alias, twin.first.weight)
    assert optimizer.state_dict()["state"].keys() == twins_optimizer.state_dict()["state"].keys()
    if ddp:
        model.register_comm_hook(None, lambda state, bucket: None)
    else:
        optimizer.state.clear()  # It differs by rank now.
        distopt.wrap(model, optimizer, MODES[mode]).close()


@on_ranks(2)
def test_join_is_refused_with_the_loop_that_takes_its_place():
    pair = Pair(ddp={})
    with pytest.raises(distopt.DistoptError, match=r"Join.*plain module.*step\(\) without a backward"):
        Join([pair.model, pair.optimizer])


@on_ranks(2)
def test_the_remedy_for_a_plain_backward_under_a_loss_scale_gives_the_mean():
    pair = Pair({"precision": {"loss_scale": 8}})
    with pytest.raises(distopt.DistoptError, match=r"optimizer.backward\(loss\) once.*If you divide.*stop"):
        (loss_of(pair.model, 0, rank()) / 3).backward()
    pair.optimizer.zero_grad()
    for part in range(3):
        pair.optimizer.backward(loss_of(pair.model, part, rank()))
    pair.optimizer.step()
    pair.follow(loss_of(pair.reference, part, other) for part in range(3) for other in range(2))
    pair.check()
