"""`optimizer.state` and `state_dict()` are what they are in torch, and so is the effect of an edit."""

import collections
import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import distopt
from distopt.runtime.state.whole_state import OUTLINE
from tests.checkpoint.test_state_dict import moved
from tests.places import own_device
from tests.ranks import on_devices, rank
from tests.runtime.fetches import questions
from tests.runtime.oracle import FAST, MODES, OVERLAP, Pair, loss_of
from tests.runtime.test_any_optimizer import UNKNOWN

modes = pytest.mark.parametrize("mode", MODES)


def saved(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    assert b"distopt." not in file.getvalue(), "it names a class of distopt's"
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def assert_saved_like(optimizer, plain):
    torch.testing.assert_close(*(saved(one.state_dict())["state"] for one in (optimizer, plain)))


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
    with questions() as asked:
        for model, optimizer in pair.sides():
            for param in model.parameters():
                WHOLE[edit](optimizer.state[param]["exp_avg"])
    assert not asked or edit in ("its own mask", "copy_")
    assert_saved_like(pair.optimizer, pair.plain)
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


KEYS = {"adamw": "exp_avg", "sgd": "momentum_buffer", UNKNOWN["rmsprop"]: "square_avg"}
rules = pytest.mark.parametrize("rule", KEYS, ids=["adamw", "sgd", "rmsprop"])


@on_devices(3)
@modes
@rules
def test_so_do_edits_by_position(mode, rule):
    pair = Pair(MODES[mode], rule)
    for step, edit in enumerate(BY_POSITION.values()):
        pair.train(1, step)
        for model, optimizer in pair.sides():
            edit(moment := optimizer.state[model.second.weight][KEYS[rule]])
            moment.add_(moment.abs().mean())
    pair.train(1)


def replace_a_tensor(model, optimizer, key):
    entry = optimizer.state[model.second.weight]
    entry[key] = entry[key].flip(0).abs()


def assign_data(model, optimizer, key):
    moment = optimizer.state[model.second.weight][key]
    moment.data = moment.abs() + 0.01


def swap(model, optimizer, key):
    state, first, second = optimizer.state, model.head.weight, model.extra.weight
    state[first], state[second] = state[second], state[first]


def set_anew(model, optimizer, key):
    optimizer.state = collections.defaultdict(dict)


def there_and_back(model, optimizer, key):
    for device in ("cpu", own_device()):
        for entry in optimizer.state.values():
            entry[key] = entry[key].to(device, copy=True)


REPLACEMENTS = {
    **{one.__name__: one for one in (replace_a_tensor, assign_data, swap, set_anew, there_and_back)},
    "clear": lambda model, optimizer, key: optimizer.state.clear(),
    "del": lambda model, optimizer, key: optimizer.state.__delitem__(model.second.weight),
    "empty entry": lambda model, optimizer, key: optimizer.state.__setitem__(model.first.bias, {}),
    "clear an entry": lambda model, optimizer, key: optimizer.state[model.first.weight].clear(),
}


@on_devices(3)
@modes
@rules
@pytest.mark.parametrize("how", REPLACEMENTS)
def test_entries_can_be_replaced_and_removed(mode, rule, how):
    pair = Pair(MODES[mode], rule)
    for start in (0, 2):
        pair.train(2, start)
        for model, optimizer in pair.sides():
            REPLACEMENTS[how](model, optimizer, KEYS[rule])
    pair.train(1)
    assert_saved_like(pair.optimizer, pair.plain)


@on_devices(2)
@modes
def test_a_tensor_follows_the_state_until_it_is_replaced_and_then_keeps_its_values(mode):
    pair = Pair(MODES[mode], "adamw")
    pair.train(1)
    entries = [optimizer.state[model.second.weight] for model, optimizer in pair.sides()]
    old = [entry["exp_avg"] for entry in entries]
    pair.train(1, 1)
    for entry in entries:
        entry["exp_avg"] = torch.zeros_like(entry["exp_avg"])
    pair.train(1, 2)
    before = [optimizer.state_dict()["state"][2]["exp_avg_sq"] for _, optimizer in pair.sides()]
    for _, optimizer in pair.sides():
        other = copy.deepcopy(optimizer.state_dict())
        other["state"][2]["exp_avg_sq"] += 1
        optimizer.load_state_dict(other)
    pair.train(1, 3)
    torch.testing.assert_close([old[0].clone(), before[0].clone()], [old[1], before[1]])


@on_devices(2)
def test_a_replacement_of_another_shape_raises_until_it_is_mended():
    pair = Pair(FAST, "adamw")
    pair.train(1)
    entry = pair.optimizer.state[pair.module.second.weight]
    before, entry["exp_avg"] = entry["exp_avg"], torch.zeros(3)
    with pytest.raises(distopt.DistoptError, match=r"exp_avg of second.weight .* is \(3,\)"):
        pair.optimizer.step()
    entry["exp_avg"] = before
    pair.train(1, 1)


@on_devices(2)
def test_a_key_of_the_users_own_stays_and_is_saved_or_refused(tmp_path):
    pair, other = Pair(FAST, "adamw"), Pair(FAST, "adamw")
    pair.train(1)
    for model, optimizer in pair.sides():
        optimizer.state[model.head.bias]["slow"] = model.head.bias.detach().clone()
    pair.train(1, 1)
    other.optimizer.load_state_dict(saved(pair.optimizer.state_dict()))
    assert_saved_like(other.optimizer, pair.plain)
    with pytest.raises(distopt.CheckpointError, match="has the key 'slow'"):
        distopt.save(tmp_path, pair.model, pair.optimizer)


@on_devices(3)
@rules
def test_a_round_trip_and_torchs_checkpoints_fetch_no_tensor(rule, tmp_path):
    pair = Pair(FAST | {"ema": True}, rule)
    pair.train(2)
    for model, optimizer in pair.sides():
        optimizer.state[model.first.weight][KEYS[rule]].mul_(0.5)
    with questions() as asked:
        pair.optimizer.load_state_dict(moved(pair.optimizer.state_dict(), own_device()))
    # A count that moves from the host to a device is read.
    assert all(name[1] in (OUTLINE, ("step", 0)) for question in asked for name in question.names)
    with questions() as asked:
        state = get_optimizer_state_dict(pair.model, pair.optimizer)
        dcp.save(state, checkpoint_id=tmp_path)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(pair.model, pair.optimizer, state)
        pair.optimizer.load_state_dict(pair.optimizer.local_state_dict())
        pair.train(2, 2)
    assert not asked


@on_devices(2)
@rules
def test_torchs_full_state_dict_is_whole(rule):
    pair = Pair(FAST, rule)
    pair.train(2)
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    ours, theirs = (saved(get_optimizer_state_dict(*side, options=options)) for side in pair.sides())
    assert bool(theirs) == bool(ours) == (rank() == 0)
    torch.testing.assert_close(ours.get("state"), theirs.get("state"))


class Windowed(torch.optim.Optimizer):
    """It keeps a list of tensors, and a number."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for param in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            state = self.state[param]
            state["last"] = [*state.get("last", [])[-2:], param.grad.clone()]
            state["count"] = state.get("count", 0) + 1
            param.sub_(sum(state["last"]) / state["count"], alpha=0.05)


@on_devices(3)
def test_an_unknown_optimizers_lists_and_numbers_can_be_read_and_edited():
    pair = Pair(FAST, Windowed)
    pair.train(3)
    if rank() == 2:
        assert_saved_like(pair.optimizer, pair.plain)
    for model, optimizer in pair.sides():
        for param in model.parameters():
            entry = optimizer.state[param]
            entry["count"] += 5
            entry["last"].reverse()
            entry["last"][1].mul_(2)
    pair.train(2, 3)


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
    pair.optimizer.zero_grad()
    loss_of(pair.model, rank()).backward()
    assert pair.optimizer.state[pair.module.second.weight]["exp_avg"].isfinite().all()
    pair.optimizer.step()


@on_devices(2)
@pytest.mark.parametrize("strategy", [{}, FAST, FAST | {"ema": True}])
def test_a_state_dict_from_before_the_first_step_resets_the_optimizer(strategy):
    pair = Pair(strategy, "adamw")
    first = [optimizer.state_dict() for _, optimizer in pair.sides()]
    assert first[0]["state"] == first[1]["state"] == {}
    pair.train(2)
    for (_, optimizer), state_dict in zip(pair.sides(), first, strict=True):
        optimizer.load_state_dict(state_dict)
    pair.train(2, 2)


@on_devices(2)
def test_but_it_has_what_was_put_there():
    pair = Pair(FAST, "adamw")
    pair.optimizer.state[pair.module.first.weight]["exp_avg_sq"].fill_(2)
    for _ in range(2):
        state_dict = saved(pair.optimizer.state_dict())
        assert any(entry["exp_avg_sq"].eq(2).all() for entry in state_dict["state"].values() if entry)
        pair.optimizer.load_state_dict(state_dict)


@on_devices(3)
@pytest.mark.parametrize("rule", ["adamw", UNKNOWN["rmsprop"]], ids=["adamw", "rmsprop"])
def test_one_rank_alone_may_take_its_shard_after_edits(rule):
    pair, key = Pair(FAST, rule), "exp_avg_sq" if rule == "adamw" else "square_avg"
    pair.train(2)
    for model, optimizer in pair.sides():
        optimizer.state[model.first.weight][key].mul_(2)
        optimizer.state[model.first.bias][key][:2].fill_(1)
        optimizer.state[model.second.weight][key] = torch.ones_like(model.second.weight)
    for reader in range(3):
        if rank() == reader:
            shard = copy.deepcopy(pair.optimizer.local_state_dict())
            assert_saved_like(pair.optimizer, pair.plain)
        torch.distributed.barrier()
    pair.optimizer.load_state_dict(shard)
    pair.train(2, 2)
