"""One checkpoint, and one state dict, for every layout."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import distopt
from tests.checkpoint.test_format import command
from tests.ranks import on_devices, rank
from tests.runtime.oracle import OPTIMIZERS, STAGE_2, bits, build, everyones
from tests.split.layouts import LAYOUTS, UNDER_FSDP, Model, Split, fsdp, loss_of, mesh, whole_weights

LAMB = {"lars": True, "clip": {"max_norm": 0.5}}


def start(layout, stages=LAMB, seed=0, **options):
    sharding = STAGE_2 if layout in ("data", "sequence") else {}
    return Split(layout, stages | sharding, "adamw", seed=seed, **options)


def going_on(second, first):
    """`second` has loaded what `first` saved, and so has to follow the same reference."""
    second.reference, second.plain = copy.deepcopy((first.reference, first.plain))
    second.check()
    second.train(1, start=5)


@on_devices(4)
@pytest.mark.parametrize(
    "saving", [*(pytest.param(one, marks=pytest.mark.slow) for one in list(LAYOUTS)[:-1]), list(LAYOUTS)[-1]]
)
def test_a_checkpoint_resumes_in_every_layout(saving, tmp_path):
    first = start(saving).train(2)
    path = distopt.save(tmp_path, first.model, first.optimizer)
    for loading in LAYOUTS:
        second = start(loading, seed=1)
        distopt.load(path, second.model, second.optimizer)
        going_on(second, first)


@pytest.mark.slow
@on_devices(4)
@pytest.mark.parametrize("layout", ["fsdp over tensor", "sequence"])
def test_compact_state_resumes_bit_for_bit(layout, tmp_path):
    stages = {"precision": {"state": "int8", "master_weights": "packed"}, "ema": True}
    first, second = (start(layout, stages, seed, dtype=torch.bfloat16) for seed in range(2))

    def train(pair):
        for step in range(2):
            loss_of(pair.model, step, pair.own).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        with pair.optimizer.ema_weights():
            average = bits(whole_weights(pair.model))
        return average, bits(whole_weights(pair.model))

    train(first)
    distopt.load(
        distopt.save(tmp_path, first.model, first.optimizer, blocking=False).wait(),
        second.model,
        second.optimizer,
    )
    assert train(first) == train(second)


@pytest.mark.slow
@on_devices(4)
@pytest.mark.parametrize("layout", ["hybrid", "tensor", "sequence", "fsdp over tensor"])
def test_a_state_dict_is_whole_and_a_local_one_is_a_ranks_own(layout, tmp_path):
    first = start(layout, {}).train(2)
    torch.save(first.optimizer.local_state_dict(), own := io.BytesIO())
    torch.save(first.optimizer.state_dict() if rank() == 3 else None, file := io.BytesIO())
    whole = torch.load(io.BytesIO(everyones(file.getvalue())[3]), weights_only=True)
    trained = {key: entry for key, entry in whole["state"].items() if entry}
    torch.testing.assert_close(trained, first.plain.state_dict()["state"], check_device=False)
    path = distopt.save(tmp_path, first.model, first.optimizer)
    command("export", path, out := tmp_path / f"out{rank()}")
    torch.testing.assert_close(torch.load(out / "optimizer.pt")["state"], trained, check_device=False)
    shards = [torch.load(io.BytesIO(data), weights_only=True) for data in everyones(own.getvalue())]
    for saved in (whole, shards[rank()]):
        second = start(layout, {}, seed=1)
        second.model.load_state_dict(first.model.state_dict())
        with pytest.raises(distopt.CheckpointError, match="another rank"):
            second.optimizer.load_state_dict(shards[rank() ^ 1])
        second.optimizer.load_state_dict(saved)
        going_on(second, first)


@pytest.mark.slow
@on_devices(4)
@pytest.mark.parametrize(("saving", "loading"), [("fsdp over tensor", "sequence"), ("tensor", "hybrid")])
def test_torchs_checkpoints_reshard_too(saving, loading, tmp_path):
    first, second = start(saving).train(2), start(loading, seed=1)
    dcp.save(dict(enumerate(get_state_dict(first.model, first.optimizer))), checkpoint_id=tmp_path)
    weights, state = get_state_dict(second.model, second.optimizer)
    dcp.load({0: weights, 1: state}, checkpoint_id=tmp_path)
    set_state_dict(second.model, second.optimizer, model_state_dict=weights, optim_state_dict=state)
    going_on(second, first)


@on_devices(4)
@pytest.mark.parametrize("layout", UNDER_FSDP[:1])
def test_the_state_of_torchs_optimizer_carries_over(layout):
    pair = start(layout, {})
    pair.optimizer.close()
    pair.optimizer = OPTIMIZERS["adamw"](pair.model.parameters())
    pair.optimizer.check_replicas = lambda: None
    pair.train(2)
    pair.optimizer = distopt.wrap(pair.model, pair.optimizer)
    pair.train(2, start=2)


@pytest.mark.slow
@on_devices(4)
def test_activation_checkpoints_change_neither_the_result_nor_the_names(tmp_path):
    pair, model = start("data").train(1), build(Model)
    model.head, model.blocks[0] = checkpoint_wrapper(model.head), checkpoint_wrapper(model.blocks[0])
    fsdp(model, mesh(4))
    optimizer = distopt.wrap(model, OPTIMIZERS["adamw"](model.parameters()), LAMB)
    distopt.load(distopt.save(tmp_path, pair.model, pair.optimizer), model, optimizer)
    pair.model, pair.optimizer = model, optimizer
    pair.train(2, start=1)
