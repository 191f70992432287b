"""State dicts, to and from torch's classes."""

import io
import pickle
from copy import deepcopy
from itertools import permutations

import pytest
import torch

from distopt import DistoptError, optim
from tests.optim.training import make_params, train

OPTIONS = {
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "SGD": {"momentum": 0.9, "dampening": 0.5},
}
each_class = pytest.mark.parametrize("name", OPTIONS)


def build(module, name, dtype=torch.float32):
    return getattr(module, name)(make_params(dtype), lr=0.1, **OPTIONS.get(name, {}))


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@each_class
@pytest.mark.parametrize(
    ("source", "target"), [(optim, torch.optim), (torch.optim, optim)], ids=["out", "in"]
)
@pytest.mark.parametrize("done", [0, 1, 3])
def test_a_run_goes_on_in_the_other_library(name, source, target, done):
    first = build(source, name)
    second = getattr(target, name)(train(first, range(done)))
    second.load_state_dict(through_a_file(first.state_dict()))
    torch.testing.assert_close(train(second, range(done, 6)), train(build(torch.optim, name), range(6)))


@each_class
def test_the_state_has_torchs_layout(name):
    ours, theirs = build(optim, name), build(torch.optim, name)
    for optimizer in (ours, theirs):
        train(optimizer, range(1))
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert ours.state_dict()["param_groups"][0].items() >= theirs.state_dict()["param_groups"][0].items()


@each_class
def test_an_old_state_dict_loads(name):
    first = build(torch.optim, name)
    second = getattr(optim, name)(train(first, range(1)))
    saved = deepcopy(first.state_dict())
    for key in ("maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"):
        saved["param_groups"][0].pop(key, None)
    for entry in saved["state"].values():
        if "step" in entry:
            entry["step"] = int(entry["step"])
    if name == "SGD":
        saved["state"][1] = {"momentum_buffer": None}
    second.load_state_dict(saved)
    assert second.param_groups[0].keys() == second.defaults.keys() | {"params"}
    torch.testing.assert_close(train(second, range(1, 6)), train(build(torch.optim, name), range(6)))


def test_a_step_count_per_group_is_taken_over():
    first = optim.LAMB(make_params(), lr=0.1)
    second = optim.LAMB(train(first, range(3), gaps=False))
    saved = deepcopy(first.state_dict())
    saved["param_groups"][0]["step"] = 3
    for entry in saved["state"].values():
        del entry["step"]
    second.load_state_dict(saved)
    wanted = train(optim.LAMB(make_params(), lr=0.1), range(6), gaps=False)
    torch.testing.assert_close(train(second, range(3, 6), gaps=False), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", sorted(set(optim.__all__) - {"Muon"}))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_resuming_and_pickling_keep_every_bit(name, dtype):
    first = build(optim, name, dtype)
    params = train(first, range(3))
    pickled = pickle.loads(pickle.dumps(first))
    resumed = getattr(optim, name)(deepcopy(params))
    resumed.load_state_dict(through_a_file(first.state_dict()))
    wanted = train(first, range(3, 6))
    for optimizer in (pickled, resumed):
        torch.testing.assert_close(train(optimizer, range(3, 6)), wanted, rtol=0, atol=0)
        optimizer.zero_grad()


def test_state_of_another_shape_is_refused_and_changes_nothing():
    optimizer = build(optim, "Adam")
    train(optimizer, range(2))
    before, saved = deepcopy(optimizer.state_dict()), deepcopy(optimizer.state_dict())
    saved["state"][4]["exp_avg"] = torch.ones(3)
    saved["param_groups"][0]["lr"] = 7.0
    with pytest.raises(DistoptError, match=r"saved exp_avg \(of shape \(3,\)\) does not fit"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.1
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_state_that_is_written_directly_is_used():
    def run(module):
        optimizer = module.SGD(make_params(), 0.1, 0.9, 0.5)
        for param in train(optimizer, range(2)):
            optimizer.state[param] = {"momentum_buffer": torch.ones_like(param)}
        return train(optimizer, range(2, 4))

    torch.testing.assert_close(run(optim), run(torch.optim))


def test_adagrad_shares_its_sums():
    optimizer = build(optim, "Adagrad")
    optimizer.share_memory()
    params = train(optimizer, range(3))
    assert optimizer.state[params[0]]["sum"].is_shared()
    torch.testing.assert_close(params, train(build(torch.optim, "Adagrad"), range(3)))


@pytest.mark.parametrize(
    ("source", "target"), [*permutations(["Adam", "Adagrad", "SGD"], 2), ("RMSprop", "Adam")]
)
def test_another_optimizers_state_is_refused(source, target):
    first = build(torch.optim, source)
    second = getattr(optim, target)(train(first, range(2)), lr=0.5)
    with pytest.raises(DistoptError, match=f"not what {target} keeps"):
        second.load_state_dict(first.state_dict())
    assert second.param_groups[0]["lr"] == 0.5


def test_momentum_without_the_learning_rate_loads_only_into_that_form_of_lars():
    first = torch.optim.SGD(make_params(), lr=0.1, momentum=0.9)
    params = train(first, range(2))
    with pytest.raises(DistoptError, match="lr_in_momentum=False"):
        optim.LARS(params).load_state_dict(first.state_dict())
    second = optim.LARS(deepcopy(params), lr_in_momentum=False, always_adapt=False)
    second.load_state_dict(deepcopy(first.state_dict()))
    torch.testing.assert_close(train(second, range(2, 4)), train(first, range(2, 4)))
