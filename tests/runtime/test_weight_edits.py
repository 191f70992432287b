"""Weights that are edited through `.data` give torch's result, or an error with the parameter's name."""

import multiprocessing
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing
from torch import nn

import distopt
from distopt.runtime.buckets.bucket import OptimizedBucket
from tests.old_torch import IS_OLD
from tests.places import is_simulated, own_device
from tests.ranks import on_accelerators, on_devices, on_ranks, rank, world
from tests.runtime import habits
from tests.runtime.oracle import MODES, OVERLAP, Pair, assert_same_weights, build, everyones, loss_of
from tests.runtime.test_any_optimizer import UNKNOWN
from tests.runtime.test_simulated import pair_in

modes = pytest.mark.parametrize("mode", MODES)
SEQUENCES = {
    "rebinding": ["rebind", "rebind"],
    "rolling back": ["snapshot_and_rebind", "clamp", "roll_back", "snapshot_and_rebind", "roll_back"],
    "swapping": ["swap_heads", "keep_a_state_dict", "swap_heads"],
    "borrowing": ["borrow", "edit_the_borrowed", "borrow", "let_go"],
    "a vector": ["from_a_vector", "clamp", "let_go"],
    "sharing": ["keep_a_state_dict", "share", "clamp", "rebind"],
    "strides": ["other_strides"],
}


def follow(pair, names):
    held = [{}, {}]
    pair.train(1)
    for step, name in enumerate(names, 1):
        habits.practise(pair, getattr(habits, name), held)
        pair.train(2, 2 * step)
        habits.check_held(held)


@on_devices(1, 2)
@modes
@pytest.mark.parametrize("optimizer", ["sgd", "rmsprop"])
@pytest.mark.parametrize("sequence", SEQUENCES)
def test_the_weights_and_the_tensors_that_the_user_holds_are_those_of_torch(sequence, optimizer, mode):
    follow(Pair(MODES[mode], UNKNOWN.get(optimizer, optimizer)), SEQUENCES[sequence])


@on_ranks(2)
@pytest.mark.parametrize("sequence", ["rolling back", "swapping"])
def test_on_a_torch_that_cannot_swap_a_storages_memory(sequence):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.UntypedStorage, "_swap_data_ptr_", property(), raising=False)
        follow(Pair(OVERLAP), SEQUENCES[sequence])


@on_devices(2)
@modes
def test_a_parameter_returns_to_its_bucket_once_the_user_lets_go(mode):
    pair = Pair(MODES[mode])
    home = pair.module.head.weight.data_ptr()
    follow(pair, ["borrow", "let_go"])
    assert pair.module.head.weight.data_ptr() == home


@on_devices(2)
@pytest.mark.parametrize("stages", [{"ema": True}, {"local_sgd": {"steps": 1, "begin_step": 0}}], ids=str)
def test_what_else_writes_weights_also_reaches_a_borrowed_tensor(stages):
    pair, held = Pair(stages, lambda params: torch.optim.SGD(params, lr=0.1)), [{}, {}]
    habits.practise(pair, habits.borrow, held)
    pair.train(2)
    if "ema" in stages:
        with pair.optimizer.ema_weights():
            assert not torch.allclose(held[0]["lent"][0], held[1]["lent"][0])
    habits.check_held(held)


@on_devices(2)
@modes
def test_an_alias_from_before_wrap_follows_the_first_ranks_weights(mode):
    model, reference = build(seed=rank()), build()
    aliases = [net.state_dict() for net in (model, reference)]
    pair = Pair(MODES[mode], model=model, reference=reference)
    for step in range(2):
        habits.check_held(aliases)
        pair.train(1, step)
    habits.check_held(aliases)


@on_devices(2)
def test_weights_that_were_moved_or_held_before_add_param_group():
    pair, held = Pair({"sharded": True}, lambda params: torch.optim.SGD(list(params)[2:], lr=0.1)), [{}, {}]
    for habit in (habits.share, habits.keep_a_state_dict):
        habits.practise(pair, habit, held)
    for model, optimizer in pair.sides():
        optimizer.add_param_group({"params": model.first.parameters()})
    pair.train(2)
    habits.check_held(held)


def square():
    return nn.Sequential(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))


@on_devices(2)
@modes
def test_transposing_a_square_weight(mode):
    pair = Pair(MODES[mode], model=build(square))
    for step in range(3):
        for model, _ in pair.sides():
            model[2].weight.data = model[2].weight.data.t()
        pair.train(1, step)


@on_devices(2)
@modes
def test_tying_and_resizing_raise_with_the_name(mode):
    pair = Pair(MODES[mode], model=build(square))
    pair.module[2].weight.data = pair.module[0].weight.data
    with pytest.raises(distopt.DistoptError, match=r"[02].weight and [02].weight now share their memory"):
        pair.train(1)
    pair = Pair(MODES[mode], model=build(square))
    for param in (pair.module[0].weight, pair.module[0].bias):
        param.data = param.data[:5]
    pair.module[2].weight.data = pair.module[2].weight.data[:, :5]
    with pytest.raises(distopt.DistoptError, match=r"[02].\w+ was \(\(7.*is now \(\([57]"):
        pair.train(1)


@on_devices(2)
@pytest.mark.parametrize("mode", ["stage1", "overlap", "forward"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_queue_that_moves_the_weights_in_mid_update_loses_none_of_it(moment, mode):
    pair, update, sent = Pair(MODES[mode]), OptimizedBucket.updating, []

    def feed():
        while sent:
            ForkingPickler.loads(ForkingPickler.dumps(sent.pop()))

    def interrupted(self, *args):
        updated = (yield from update(self, *args)) if moment == "after" else None
        (thread := threading.Thread(target=feed)).start()
        thread.join()
        return updated if moment == "after" else (yield from update(self, *args))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OptimizedBucket, "takes_unsummed", lambda *_: False)
        patch.setattr(OptimizedBucket, "updating", interrupted)
        pair.train(1)
        sent.append(pair.module.state_dict())
        pair.train(3, 1)
    assert not sent
    assert pair.module.head.weight.is_shared() or (IS_OLD and is_simulated())  # There it is always false.


@on_ranks(2)
def test_an_evaluator_gets_the_weights_through_a_queue():
    pair, queue = Pair(OVERLAP), multiprocessing.Queue()
    for step in range(10):
        if rank() == 0:
            queue.put(pair.module.state_dict())
        pair.train(1, step)
    for _ in range(10 * (rank() == 0)):
        torch.testing.assert_close(
            queue.get(timeout=30), pair.reference.state_dict()
        )  # It is live, as in torch.


RESTORES = {
    "copy_": lambda param, clean: param.data.copy_(clean),
    "sub_": lambda param, clean: param.data.sub_(0.01),
    "assignment": lambda param, clean: setattr(param, "data", clean),
    "no_grad": lambda param, clean: param.detach().copy_(clean),
}


def perturbed_step(model, optimizer, restore, ranks):
    clean = model.second.weight.data.clone()
    model.second.weight.data.add_(0.01)
    (sum(loss_of(model, 0, other) for other in ranks) / len(ranks)).backward()
    restore(model.second.weight, clean)
    optimizer.step()
    optimizer.zero_grad()


@on_ranks(1, 2)
@pytest.mark.parametrize("restore", RESTORES)
def test_weights_restored_before_step_raise_under_into_backward_and_are_right_under_the_remedy(restore):
    pair = Pair(OVERLAP)
    with pytest.raises(
        distopt.DistoptError, match=r"edited \(second.weight\).*use `overlap: {into: forward}`"
    ):
        perturbed_step(pair.module, pair.optimizer, RESTORES[restore], [rank()])
    pair = Pair(MODES["forward"])
    perturbed_step(pair.module, pair.optimizer, RESTORES[restore], [rank()])
    perturbed_step(pair.reference, pair.plain, RESTORES[restore], range(world()))
    pair.check()


@on_ranks(2)
def test_so_does_one_restored_row():
    pair = Pair(OVERLAP)
    with pytest.raises(distopt.DistoptError, match=r"edited \(second.weight\)"):
        perturbed_step(
            pair.module, pair.optimizer, lambda param, clean: param.data[3].copy_(clean[3]), [rank()]
        )


@on_accelerators(2)
def test_on_a_device_that_raises_once_the_samples_have_arrived():
    pair, steps = pair_in(OVERLAP), 0
    # A rank whose GPU is idle raises in the first step, and the other then only loses its connection.
    with pytest.raises(
        distopt.DistoptError, match=r"edited \(second.weight\)|that rank's own error"
    ) as caught:
        perturbed_step(pair.module, pair.optimizer, RESTORES["copy_"], [rank()])
        steps += 1
        torch.accelerator.synchronize()
        loss_of(pair.model, 1, rank()).backward()
        pair.optimizer.step()
    pair.optimizer.close()
    noticed = everyones("edited" in str(caught.value))
    assert (all(noticed) and steps == 1) if is_simulated() else any(noticed)


@on_accelerators(2)
@modes
def test_rebinding_on_a_device(mode):
    pair = pair_in(MODES[mode])
    follow(pair, ["rebind", "borrow", "let_go"])
    assert pair.module.head.weight.device == own_device()
    assert_same_weights(pair.module, pair.reference)
    pair.optimizer.close()
