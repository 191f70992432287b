"""What the second release saved loads for good, with the state of every stage that it had."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor

import distopt
from tests.ranks import on_ranks, rank, world
from tests.release import runs, second_runs
from tests.release.runs import RANKS, SAVED_AT
from tests.release.second_runs import CASES, END, FILES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
CLOSE = {"rtol": 1e-5, "atol": 1e-6}
# How far each may be from one process of a plain optimizer in fp32.
ROUNDING = {"int8": 2e-3, "packed": 2**-8, "compress": 5e-3}


def read(*path):
    return torch.load(FILES.joinpath(*path), weights_only=True)


def restart(name):
    model, optimizer = second_runs.start(name, sharded_weights=world() > 1)
    saved = read(name, "model.pt")
    for key, param in model.named_parameters():
        if isinstance(param, DTensor):
            saved[key] = distribute_tensor(saved[key], param.device_mesh, param.placements)
    model.load_state_dict(saved)
    return model, optimizer


def finish_and_compare(name, model, optimizer):
    ranks = [rank()] if world() == RANKS else range(RANKS)
    second_runs.train(name, model, optimizer, range(SAVED_AT, END), ranks)
    assert optimizer.last_step.update_count == END
    found = second_runs.outcome(name, model, optimizer)
    optimizer.close()
    if name != "compress" or world() == RANKS:  # Other ranks send other gradients, which round differently.
        torch.testing.assert_close(found, read(name, "never-stopped.pt"), **CLOSE)
    plain = runs.train_unwrapped(CASES[name].make(list(runs.Model().parameters())), range(END))
    bounds = {"rtol": 0, "atol": ROUNDING[name]} if name in ROUNDING else CLOSE
    torch.testing.assert_close([value.float() for value in found["weights"].values()], plain, **bounds)


@on_ranks(1, RANKS, 3)
@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_resumes_on_any_number_of_ranks(name):
    model, optimizer = second_runs.start(name, sharded_weights=world() > 1)
    distopt.load(distopt.latest(FILES / name), model, optimizer)
    finish_and_compare(name, model, optimizer)


@on_ranks(RANKS)
@pytest.mark.parametrize("name", CASES)
def test_each_rank_resumes_from_its_own_state_dict(name):
    model, optimizer = restart(name)
    optimizer.load_state_dict(read(name, f"rank{rank()}.pt"))
    finish_and_compare(name, model, optimizer)


@on_ranks(1, RANKS)
@pytest.mark.parametrize("name", CASES)
def test_every_rank_resumes_from_the_consolidated_state_dict(name):
    model, optimizer = restart(name)
    optimizer.load_state_dict(read(name, "consolidated.pt"))
    finish_and_compare(name, model, optimizer)


@on_ranks(1, RANKS)
@pytest.mark.parametrize("name", ["fast", "ema"])
def test_resuming_from_torchs_distributed_checkpoint(name):
    model, optimizer = restart(name)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"optimizer": state}, checkpoint_id=FILES / name / "dcp")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    finish_and_compare(name, model, optimizer)


def test_the_files_of_fast_have_a_key_that_only_that_release_knew():
    assert read("fast", "consolidated.pt")["distopt"]["overlap_obstacle"]
