"""An edit through `optimizer.state` takes effect as in torch, or raises."""

import copy
import io

import pytest
import torch

import distopt
from tests.places import own_device
from tests.ranks import on_devices, rank
from tests.runtime.oracle import MODES, OVERLAP, Pair, loss_of
from tests.runtime.test_any_optimizer import UNKNOWN

modes = pytest.mark.parametrize("mode", MODES)


def by_value(moment):
    moment[moment.abs() > 0.01] = 0


WHOLE = {
    "zero_": torch.Tensor.zero_,
    "through data": lambda moment: moment.data.mul_(0.5),
    "all": lambda moment: moment.__setitem__(slice(None), 0.01),
    "ellipsis": lambda moment: moment[...].clamp_(-0.01, 0.01),
    "its own mask": by_value,
    "copy_": lambda moment: moment.copy_(torch.where(moment > 0, moment, torch.zeros_like(moment))),
    "foreach": lambda moment: torch._foreach_mul_([moment], 2),
}


@on_devices(3)
@modes
@pytest.mark.parametrize("edit", WHOLE)
def test_edits_of_whole_tensors_take_effect(edit, mode):
    pair = Pair(MODES[mode], "adamw")
    pair.train(2)
    for model, optimizer in pair.sides():
        for param in model.parameters():
            WHOLE[edit](optimizer.state[param]["exp_avg"])
    pair.train(2, 2)


BY_POSITION = {
    "rows": lambda moment: moment.__setitem__(slice(7), 0),
    "a view of rows": lambda moment: moment[:7].zero_(),
    "through data": lambda moment: moment.data[:7].zero_(),
    "a list of rows": lambda moment: moment.__setitem__(torch.tensor([1, 2]), 0),
    "a column": lambda moment: moment[:, 1].zero_(),
    "index_fill_": lambda moment: moment.index_fill_(0, torch.tensor([1]).to(own_device()), 0),
    "narrow": lambda moment: moment.narrow(0, 0, 1).zero_(),
    "a mask": lambda moment: moment.mul_(torch.ones(21, 33).tril().to(own_device())),
    "a mask of rows": lambda moment: moment.masked_fill_(torch.arange(21).to(own_device())[:, None] < 7, 0),
    "view": lambda moment: moment.view(21, -1)[0].zero_(),
}


@on_devices(3)
def test_edits_by_position_are_right_on_a_whole_tensor_and_raise_on_a_shard():
    whole, sharded = Pair({}, "adamw"), Pair({"sharded": True, "bucket_mb": 1}, "adamw")
    for step, edit in enumerate(BY_POSITION.values()):
        for pair in (whole, sharded):
            pair.train(1, step)
        for model, optimizer in whole.sides():
            edit(optimizer.state[model.second.weight]["exp_avg"])
        with pytest.raises(distopt.DistoptError, match=r"exp_avg of second.weight is a shard"):
            edit(sharded.optimizer.state[sharded.module.second.weight]["exp_avg"])
    whole.train(1), sharded.train(1)


@on_devices(2)
def test_the_remedy_for_some_rows_works():
    pair = Pair({"sharded": True}, "adamw")
    pair.train(2)
    for other in range(2):
        pair.optimizer.consolidate_state_dict(to=other)
        if other == rank():
            whole = pair.optimizer.state_dict()
    whole["state"][2]["exp_avg"][:7] = pair.plain.state[pair.reference.second.weight]["exp_avg"][:7] = 0
    pair.optimizer.load_state_dict(whole)
    pair.train(2, 2)


@on_devices(2)
def test_a_shard_can_be_read_copied_and_saved():
    pair, file = Pair({"sharded": True}, "adamw"), io.BytesIO()
    pair.train(1)
    moment = pair.optimizer.state[pair.module.second.weight]["exp_avg"]
    torch.save(moment, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert type(loaded) is torch.Tensor and len(loaded) and torch.equal(loaded, copy.deepcopy(moment))
    assert moment.norm() == loaded.norm() and moment.tolist() == loaded.tolist() and "." in f"{moment}"


@on_devices(2)
@modes
@pytest.mark.parametrize("key", ["exp_avg", "step"])
def test_rebinding_data_raises_also_through_an_entry_from_long_ago(key, mode):
    pair = Pair(MODES[mode], "adamw")
    pair.train(1)
    entry = pair.optimizer.state[pair.module.second.weight]
    pair.train(2, 1)
    entry[key].data = torch.ones_like(entry[key])
    with pytest.raises(distopt.DistoptError, match=rf"{key} of second.weight was given other memory"):
        pair.train(1)


@on_devices(2)
@modes
def test_an_unknown_optimizers_tensors_can_be_rebound_on_their_owner(mode):
    pair = Pair(MODES[mode], UNKNOWN["rmsprop"])
    pair.train(1)
    for model, optimizer in pair.sides():
        entry = optimizer.state[model.second.weight]
        if (average := entry.get("square_avg")) is not None:
            average.data = average + 1
        else:
            with pytest.raises(KeyError, match="shard"):
                entry["square_avg"]
    pair.train(2, 1)


@on_devices(2)
@modes
@pytest.mark.parametrize("through_data", [False, True])
def test_one_parameters_step_count_can_be_reset(through_data, mode):
    pair = Pair(MODES[mode] | {"bucket_mb": 1}, "adamw")
    pair.train(3)
    for model, optimizer in pair.sides():
        count = optimizer.state[model.second.bias]["step"]
        (count.data if through_data else count).zero_()
    pair.train(2, 3)


@on_devices(2)
def test_an_edit_between_backward_and_step_is_too_late_for_an_update_in_backward():
    pair = Pair(OVERLAP, "adamw")
    loss_of(pair.model, rank()).backward()
    pair.optimizer.state[pair.module.second.weight]["exp_avg"].zero_()
    with pytest.raises(distopt.DistoptError, match=r"optimizer.state was edited between backward and step"):
        pair.optimizer.step()
    loss_of(pair.model, rank()).backward()
    assert pair.optimizer.state[pair.module.second.weight]["exp_avg"].isfinite().all()
    pair.optimizer.step()
