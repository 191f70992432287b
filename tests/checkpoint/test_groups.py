"""Saving a state of which every group of `sharded.group_size` has a copy."""

import copy

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.checkpoint.runs import BF16, MASTERS, SHARDED, Run, assert_identical
from tests.checkpoint.test_state_dict import through_a_file
from tests.ranks import on_devices, rank

GROUPS = {"sharded": {"group_size": 2}}
SETUPS = {
    "masters": {"strategy": GROUPS | MASTERS, **BF16},
    "unknown": {"strategy": GROUPS, "optimizer": "rmsprop"},
    "mirror": {"strategy": GROUPS | {"ranks": {2: {"sharded": False}}}},
}


def written(path):
    """How many elements, or values, the files hold under each key."""
    return {
        key: sum(chunk.sizes.numel() for chunk in item.chunks) if hasattr(item, "chunks") else 1
        for key, item in dcp.FileSystemReader(path).read_metadata().state_dict_metadata.items()
    }


def on_last_rank(run):
    run.optimizer.consolidate_state_dict(3)
    return copy.deepcopy((run.module.state_dict(), run.optimizer.state_dict())) if rank() == 3 else None


@on_devices(4)
@pytest.mark.parametrize("setup", SETUPS)
def test_each_element_is_written_once_and_loads_into_other_layouts_and_back(setup, tmp_path):
    first = Run(**SETUPS[setup]).train(2)
    path, whole = first.save(tmp_path / "groups"), on_last_rank(first)
    expected = first.train(1).everything()

    other = Run(**SETUPS[setup] | {"strategy": SHARDED | (MASTERS if setup == "masters" else {})}, seed=1)
    other.load(path)
    assert_identical(on_last_rank(other), whole)
    again = other.save(tmp_path / "one group")
    assert written(path) == written(again)

    second = Run(**SETUPS[setup], seed=1)
    second.load(again)
    assert_identical(second.train(1).everything(), expected)


@on_devices(4)
@pytest.mark.parametrize("setup", ["masters", "unknown"])
def test_state_dicts_resume_by_rank_and_through_torchs_checkpoints(setup, tmp_path):
    first = Run(**SETUPS[setup]).train(2)
    loop, own = first.loop_state(), through_a_file(first.optimizer.local_state_dict())
    dcp.save({"optimizer": get_state_dict(first.model, first.optimizer)[1]}, checkpoint_id=tmp_path)
    expected = first.train(1).everything()

    for through_torch in (False, True):
        second = Run(**SETUPS[setup], seed=1 + rank())
        if through_torch:
            weights, state = get_state_dict(second.model, second.optimizer)
            dcp.load({"optimizer": state}, checkpoint_id=tmp_path)
            set_state_dict(second.model, second.optimizer, model_state_dict=weights, optim_state_dict=state)
        else:
            second.optimizer.load_state_dict(own)
        second.set_loop_state(loop)
        assert_identical(second.train(1).everything(), expected)
