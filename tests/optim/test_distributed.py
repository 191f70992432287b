"""distopt.optim inside torch's own distributed wrappers, on two ranks, against one process."""

import itertools
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distopt import optim

# Adagrad's fifth argument is eps here, and a warm-up factor in the functional class.
ARGUMENTS = {
    "Adam": {"lr": 0.05, "betas": (0.8, 0.9)},
    "AdamW": {"lr": 0.05},
    "Adagrad": {
        "lr": 0.1,
        "lr_decay": 0.1,
        "weight_decay": 0.1,
        "initial_accumulator_value": 0.0,
        "eps": 0.5,
    },
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5},
    "FusedAdam": {"lr": 0.05, "bias_correction": False},
    "LARS": {"lr": 20.0, "momentum": 0.9},
    "LAMB": {"lr": 0.05},
}
STEPS = 4


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def backward(model, step, rows=slice(None)):
    batch = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(step))
    model.zero_grad()
    model(batch[rows]).square().mean().backward()


def in_fused_ddp(cls, arguments, rank):
    model = DistributedDataParallel(make_model())
    model._register_fused_optim(cls, *arguments.values())
    for step in range(STEPS):
        backward(model, step, rank)
    return model.module


def in_zero(cls, arguments, rank):
    """With a new optimizer, loaded from a consolidated state, at each step."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, saved = DistributedDataParallel(make_model()), [None]
    for step in range(STEPS):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), cls, **arguments)
        if step:
            optimizer.load_state_dict(saved[0])
        backward(model, step, rank)
        optimizer.step()
        optimizer.consolidate_state_dict(to=0)
        saved = [optimizer.state_dict() if rank == 0 else None]
        dist.broadcast_object_list(saved)
    return model.module


WRAPPERS = {wrapper.__name__: wrapper for wrapper in (in_fused_ddp, in_zero)}


def work(rank, folder):
    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, rank=rank, world_size=2, timeout=timedelta(seconds=60))
    results = {}
    for wrapper, name in itertools.product(WRAPPERS, ARGUMENTS):
        try:
            results[wrapper, name] = WRAPPERS[wrapper](
                getattr(optim, name), ARGUMENTS[name], rank
            ).state_dict()
        except Exception:
            results[wrapper, name] = traceback.format_exc()
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(work, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", ARGUMENTS)
def test_equals_one_process(ranks, wrapper, name):
    model = make_model()
    optimizer = (getattr(torch.optim, name, None) or getattr(optim, name))(
        model.parameters(), **ARGUMENTS[name]
    )
    for step in range(STEPS):
        backward(model, step)
        optimizer.step()
    for results in ranks:
        assert not isinstance(results[wrapper, name], str), results[wrapper, name]
        torch.testing.assert_close(results[wrapper, name], model.state_dict())


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_counterpart_that_zero_overlaps_with_ddp(name):
    """ZeRO refuses to overlap on Gloo, so this makes the calls that it would."""
    from torch.distributed.optim.utils import functional_optim_map

    cls, model, wanted = getattr(optim, name), make_model(), make_model()
    params = list(model.parameters())
    counterpart = functional_optim_map[cls](params, **ARGUMENTS[name], _allow_empty_param_list=True)
    optimizer = cls(wanted.parameters(), **ARGUMENTS[name])
    for step in range(STEPS):
        backward(model, step)
        counterpart.step(gradients=[params[0].grad, None, None, None])
        counterpart.step(gradients=[None, *(param.grad for param in params[1:])])
        backward(wanted, step)
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)
