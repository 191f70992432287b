"""`.grad` never lies: it is the average and edits to it count, or it is consumed and reading it raises."""

import pytest
import torch
from torch import nn

import distopt
from tests.places import own_device
from tests.ranks import on_devices, rank, world
from tests.runtime.oracle import MODES, OVERLAP, STAGE_2, Pair, bits, build, loss_of

kept = pytest.mark.parametrize("mode", ["plain", "stage1"])
wrappers = pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
CONSUMING = [STAGE_2, OVERLAP, {"accumulate": {"steps": 2}}, {"ranks": {1: {"overlap": True}}}]


def backward_both(pair, *key, **options):
    loss_of(pair.model, *key, rank(), **options).backward()
    (sum(loss_of(pair.reference, *key, other, **options) for other in range(world())) / world()).backward()


def step_both(pair):
    for optimizer in (pair.optimizer, pair.plain):
        optimizer.step()
        optimizer.zero_grad()
    pair.check()


@on_devices(3)
@kept
@wrappers
def test_a_kept_grad_is_the_average_and_edits_count(mode, ddp):
    pair = Pair(MODES[mode], ddp=ddp)
    for step in range(3):
        backward_both(pair, step)
        for ours, theirs in zip(pair.module.parameters(), pair.reference.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
        for model in (pair.module, pair.reference):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            model.first.weight.grad = model.first.weight.grad * 3
            model.second.weight.grad = model.second.weight.grad.flip(0)
            model.head.bias.grad = None
        step_both(pair)


@on_devices(2)
@kept
def test_an_unused_parameter_has_no_grad_and_an_uncleared_one_adds_up(mode):
    pair = Pair(MODES[mode])
    for step in range(3):
        backward_both(pair, step, extra=False)
        assert pair.module.extra.weight.grad is None
        pair.optimizer.step()
        pair.plain.step()
        pair.check()


@on_devices(2)
@kept
@wrappers
def test_a_gradient_that_the_user_holds_is_not_overwritten(mode, ddp):
    pair = Pair(MODES[mode], ddp=ddp)
    held = []
    for step in range(4):
        backward_both(pair, step)
        grad = pair.module.second.weight.grad
        held.append((grad if step % 2 else grad.view(-1), grad.clone()))
        del grad
        step_both(pair)
    for grad, copy in held:
        assert torch.equal(grad.view_as(copy), copy)


@on_devices(2)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_kept_grad_reuses_its_memory(set_to_none):
    pair = Pair()
    addresses = set()
    for step in range(3):
        loss_of(pair.model, step).backward()
        addresses.add(pair.module.second.weight.grad.data_ptr())
        pair.optimizer.step()
        pair.optimizer.zero_grad(set_to_none)
    assert len(addresses) == 1


@on_devices(2)
@kept
def test_stock_grad_scaler_works_on_a_kept_grad(mode):
    pair = Pair(MODES[mode], model=build(dtype=torch.float32))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(3):
        overflow = float("inf") if (step, rank()) == (1, 1) else 1.0
        scaler.scale(loss_of(pair.model, step, rank()) * overflow).backward()
        scaler.unscale_(pair.optimizer)
        nn.utils.clip_grad_norm_(pair.model.parameters(), 0.3)
        scaler.step(pair.optimizer)
        scaler.update()
        pair.optimizer.zero_grad()
        if step != 1:
            pair.follow((loss_of(pair.reference, step, other) for other in range(2)), max_norm=0.3)
        pair.check()
    assert scaler.get_scale() == 512


@on_devices(2)
@wrappers
@pytest.mark.parametrize("strategy", [{"overlap": True}, {"accumulate": {"steps": 2}}], ids=str)
def test_reading_a_gradient_that_is_gone_or_not_there_yet_raises_and_names_the_remedy(strategy, ddp):
    pair = Pair(strategy, model=build(dtype=torch.float32), ddp=ddp)
    loss_of(pair.model, rank()).backward()
    grad = pair.module.head.weight.grad
    reads = [
        lambda: grad.data.sum(),
        lambda: grad + 1,
        lambda: torch.zeros_like(pair.module.head.weight).add_(grad),
        grad.clone,
        grad.tolist,
        grad.numpy,
    ]
    for read in reads:
        with pytest.raises(distopt.DistoptError, match=r"use `overlap: .into: forward|drop `accumulate`"):
            read()
    assert "cannot be read" in repr(grad)
    assert grad.shape == pair.module.head.weight.shape


@on_devices(2)
@wrappers
@pytest.mark.parametrize("mode", ["plain", "stage2", "forward"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_clearing_before_step_discards_the_backward(mode, set_to_none, ddp):
    pair = Pair(MODES[mode], ddp=ddp)
    for step in range(2):
        pair.optimizer.backward(loss_of(pair.model, 99, rank()) * float("nan"), weight=5 + rank())
        pair.model.zero_grad(set_to_none)
        pair.optimizer.backward(loss_of(pair.model, step, rank()), weight=1 + rank())
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        pair.follow((loss_of(pair.reference, step, other) for other in range(2)), [1, 2])
        pair.check()
    loss_of(pair.model, 7).backward()
    pair.optimizer.zero_grad()
    pair.optimizer.step()
    assert not pair.optimizer.last_step.applied
    pair.check()


@on_devices(3)
@pytest.mark.parametrize("mode", ["stage2", "forward"])
def test_clearing_setting_and_adding_to_single_consumed_gradients(mode):
    pair = Pair(MODES[mode])
    for step in range(3):
        backward_both(pair, step)
        for model in (pair.module, pair.reference):
            model.first.bias.grad = None
            model.second.weight.grad.data.zero_()
            model.head.weight.grad = torch.ones_like(model.head.weight)
            model.head.bias.grad.add_(model.head.bias.detach(), alpha=0.5)
        step_both(pair)


@on_devices(2)
@pytest.mark.parametrize("mode", MODES)
def test_gradients_set_by_hand_are_averaged(mode):
    pair = Pair(MODES[mode])
    for step in range(3):
        params = list(pair.module.parameters())
        for param, grad in zip(
            params, torch.autograd.grad(loss_of(pair.model, step, rank()), params), strict=True
        ):
            param.grad = grad
        pair.optimizer.step()
        pair.follow(loss_of(pair.reference, step, other) for other in range(2))
        pair.check()


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage1", "stage2"])
def test_one_rank_cannot_clear_what_is_already_in_the_average(mode):
    pair = Pair(MODES[mode])
    before = bits(pair.module)
    loss_of(pair.model, rank()).backward()
    if rank() == 1:
        pair.optimizer.zero_grad()
    with pytest.raises(distopt.StrategyError, match=r"weight=0"):
        pair.optimizer.step()
    assert bits(pair.module) == before
    pair.optimizer.zero_grad()
    pair.train(2)


@on_devices(2)
@wrappers
@pytest.mark.parametrize(
    "strategy", [OVERLAP, {"sharded": True, "ranks": {0: {"overlap": True}}}], ids=["all", "one"]
)
def test_what_comes_too_late_for_overlap_raises(strategy, ddp):
    pair = Pair(strategy, ddp=ddp)

    def change_lr():
        pair.optimizer.param_groups[0]["lr"] *= 2

    def set_grad():
        pair.module.head.bias.grad = torch.ones_like(pair.reference.head.bias)

    def edit_weight():
        pair.module.head.bias.detach().mul_(1)

    for step, (late, cause) in enumerate(
        [(change_lr, "lr"), (pair.model.zero_grad, "cleared"), (set_grad, "set"), (edit_weight, "edited")]
    ):
        loss_of(pair.model, step, rank()).backward()
        late()
        with pytest.raises(distopt.DistoptError, match=f"{cause}.*into: forward"):
            pair.optimizer.step()
        pair.optimizer.zero_grad()
        # The update stands as it was made, on every rank.
        pair.follow(loss_of(pair.reference, step, other) for other in range(2))
        pair.plain.param_groups[0]["lr"] = pair.optimizer.param_groups[0]["lr"]
        pair.check()

    loss_of(pair.model, rank()).backward()
    with pytest.raises(distopt.DistoptError, match="into: forward"):
        pair.optimizer.clip_grad_norm_(1.0)
    with pytest.raises(distopt.CheckpointError, match=r"step\(\)"):
        pair.optimizer.state_dict()
    with pytest.raises(distopt.DistoptError, match=r"second backward.*no_sync"):
        loss_of(pair.model, 5).backward()
    pair.optimizer.step()
    pair.follow(loss_of(pair.reference, other) for other in range(2))
    pair.check()


@on_devices(2)
@kept
@pytest.mark.parametrize(
    "how", ["zeroes in place", "clears and retries", "clips before the other has finished"]
)
def test_kept_gradients_that_the_ranks_treat_differently_raise(how, mode):
    pair = Pair(MODES[mode])
    loss_of(pair.model, rank()).backward()
    if "zeroes" in how and own_device().type != "cpu":  # To see zeros there, the host would have to wait.
        if rank() == 1:
            pair.model.zero_grad(set_to_none=False)
        pair.optimizer.step()  # It counts as an edit, which holds for all ranks.
        pair.follow([0 * loss_of(pair.reference, 0)])
        return pair.check()
    with pytest.raises(
        distopt.StrategyError, match="no_sync" if "clips" in how else r"Only rank 1.*weight=0"
    ):
        if rank() == 1 and "clips" not in how:
            pair.model.zero_grad(set_to_none="retries" in how)
        if rank() == 0 and "clips" in how:
            nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1)
        elif rank() == 1 and "zeroes" not in how:
            loss_of(pair.model, 5).backward()
        pair.optimizer.step()
    pair.check()
    pair.optimizer.zero_grad()
    pair.train(2)


@on_devices(3)
@kept
def test_an_edit_that_only_one_rank_makes_holds_for_all(mode):
    pair = Pair(MODES[mode])
    for step in range(2):
        backward_both(pair, step)
        for model in (pair.reference, pair.module) if rank() == 1 else (pair.reference,):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        step_both(pair)


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage2"])
def test_clearing_discards_the_weight_also_beside_a_parameter_outside_the_optimizer(mode):
    pair = Pair(MODES[mode], lambda params: torch.optim.SGD(list(params)[2:], lr=0.1))
    pair.optimizer.backward(loss_of(pair.model, 9), weight=100)
    pair.optimizer.clip_grad_norm_(1e-3)
    pair.optimizer.zero_grad()
    pair.optimizer.backward(loss_of(pair.model, rank()), weight=4)
    pair.optimizer.step()
    assert (pair.optimizer.last_step.weight, pair.optimizer.last_step.clip_coefficient) == (8, None)
    pair.follow(loss_of(pair.reference, other) for other in range(2))
    pair.check()


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage2"])
def test_a_backward_after_one_of_weight_0_does_not_count_the_others_twice(mode):
    pair = Pair(MODES[mode])
    weights = [(0, 3), (2, 1)]
    for key, weight in enumerate(weights[rank()]):
        pair.optimizer.backward(loss_of(pair.model, key, rank()), weight)
    pair.optimizer.step()
    pair.follow((loss_of(pair.reference, key, other) for other in range(2) for key in range(2)), [0, 3, 2, 1])
    pair.check()


@on_devices(1)
def test_a_grad_written_in_place_without_a_backward_raises():
    pair = Pair()
    loss_of(pair.model, 0).backward()
    pair.optimizer.step()
    pair.module.head.bias.grad.fill_(1)
    with pytest.raises(distopt.DistoptError, match="assign them"):
        pair.optimizer.step()
