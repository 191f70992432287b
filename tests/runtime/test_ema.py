"""`ema` against its formula in float64. test_random.py crosses it with every other stage."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import distopt
from distopt.meta import chain, custom
from distopt.meta.ema import AVERAGE, Ema
from distopt.plan import ElementState
from distopt.strategy import layers
from tests.places import own_device
from tests.ranks import each_device, on_devices, on_ranks, on_sparse_devices, rank, run, world
from tests.runtime.oracle import (
    FORWARD,
    MODES,
    OPTIMIZERS,
    OVERLAP,
    STAGE_2,
    TRANSPORTS,
    Average,
    Pair,
    bits,
    build,
    everyones,
    held,
    loss_of,
)

DECAY = 0.7
EMA = {"ema": {"decay": DECAY}}


def rmsprop(params):
    return torch.optim.RMSprop(params, lr=0.01, eps=1e-3)


class Averaged(Pair):
    def __init__(self, strategy=None, *args, **options):
        super().__init__(EMA | (strategy or {}), *args, **options)
        self.average = Average(self.reference, DECAY)

    def follow(self, *args, **options):
        super().follow(*args, **options)
        self.average.update()

    def check(self):
        super().check()
        self.average.check(self.module, self.optimizer)


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("optimizer", ["adamw", rmsprop])
def test_it_follows_the_formula_and_leaves_training_as_it_was(mode, transport, optimizer):
    pair = Averaged(MODES[mode] | {"transport": transport}, optimizer)
    pair.check()  # It starts from the weights at wrap().
    pair.train()


@on_devices(1, 3)
@pytest.mark.parametrize("mode", MODES)
def test_with_warmup_the_decay_grows_with_the_updates_that_were_applied(tmp_path, mode):
    skips = {} if mode == "overlap" else {"skip_nonfinite": True}
    strategy = MODES[mode] | skips | {"ema": {"decay": 0.4, "warmup": True}}
    pair = Averaged(strategy)
    pair.average = Average(pair.reference, 0.4, warmup=True)
    pair.train(2)
    if skips:
        (loss_of(pair.model, 0) * torch.nan).backward()
        with pytest.warns(UserWarning, match="Skipped an update"):
            pair.optimizer.step()
            pair.optimizer.synchronize()  # A device's verdict reaches the host only now.
        pair.optimizer.zero_grad()
    path = distopt.save(tmp_path, pair.module, pair.optimizer)
    pair.model = pair.module = build(seed=1)
    pair.optimizer = distopt.wrap(pair.module, OPTIMIZERS["sgd"](pair.module.parameters()), pair.strategy)
    distopt.load(path, pair.module, pair.optimizer)
    pair.train(5, start=2)  # From the fifth on, it is `decay`.


@on_devices(2)
def test_it_equals_torchs_averaged_model():
    pair = Pair(OVERLAP | EMA, ddp={})
    follow = torch.optim.swa_utils.get_ema_multi_avg_fn(DECAY)
    theirs = torch.optim.swa_utils.AveragedModel(pair.reference, multi_avg_fn=follow)
    for step in range(3):
        theirs.update_parameters(pair.reference)  # The first call only copies.
        pair.train(1, start=step)
    theirs.update_parameters(pair.reference)
    with pair.optimizer.ema_weights():
        torch.testing.assert_close(pair.module.state_dict(), theirs.module.state_dict())


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "overlap", "forward"])
@pytest.mark.parametrize("optimizer", ["sgd", rmsprop])
def test_a_weight_without_a_gradient_is_still_approached(mode, optimizer):
    model = build()
    model.first.requires_grad_(False)
    pair = Averaged(MODES[mode], optimizer, model)
    for step, extra in enumerate([True, False, False, True]):
        pair.step(lambda model, other, step=step, extra=extra: loss_of(model, step, other, extra=extra))
        for each in (pair.module, pair.reference):
            each.first.requires_grad_(step == 1)


@on_devices(2)
@pytest.mark.parametrize("strategy", [{}, STAGE_2, FORWARD], ids=["plain", "stage2", "forward"])
@pytest.mark.filterwarnings("ignore:Skipped an update")
def test_it_stands_still_on_a_skipped_update_and_inside_a_window(strategy):
    pair = Averaged(strategy | {"skip_nonfinite": True, "accumulate": {"steps": 2}})
    for update, factor in enumerate([1, float("inf"), 1]):
        for part in range(2):
            pair.check()
            (loss_of(pair.model, update, part, rank()) * (factor if rank() else 1)).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        assert pair.optimizer.last_step.applied == (factor == 1)
        if factor == 1:
            pair.follow(loss_of(pair.reference, update, part, r) for part in range(2) for r in range(2))
    pair.check()


@on_devices(2)
@pytest.mark.parametrize("masters", [False, True])
def test_small_steps_of_a_bf16_model_are_not_rounded_away(masters):
    model = nn.Linear(200, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    strategy = OVERLAP | {"ema": True, "precision": {"master_weights": masters}}
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters(), lr=0.5), strategy)
    for step in range(21):
        (model.weight.sum() * (step == 0)).backward()
        optimizer.step()
        optimizer.zero_grad()
    with optimizer.ema_weights():
        assert (model.weight == torch.tensor(0.5 + 0.5 * 0.999**21).bfloat16()).all()
        assert (model.weight < 1).all()


@on_sparse_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage2", "overlap"])
def test_all_rows_of_a_sparse_table_move(mode):
    model = build(lambda: nn.Embedding(50, 6, sparse=True))
    pair = Averaged(MODES[mode], lambda params: torch.optim.SGD(params, lr=0.1), model)
    for step in range(3):
        pair.step(
            lambda model, other, step=step: (
                model(torch.tensor([step, 40 + other], device=own_device())).square().sum()
            )
        )


@on_devices(2)
def test_under_local_sgd_it_is_the_mean_of_the_ranks_averages():
    pair = Pair(EMA | {"local_sgd": {"steps": 3}})
    own = Average(pair.module, DECAY)
    for step in range(5):
        loss_of(pair.model, step, rank()).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        own.update()
    mean, both = copy.copy(own), everyones(own.values)
    mean.values = {name: (both[0][name] + both[1][name]) / 2 for name in own.values}
    assert len(set(everyones(bits(pair.module)))) == 2
    mean.check(pair.module, pair.optimizer)


@on_devices(2)
def test_a_group_that_is_added_starts_from_its_weights():
    pair = Averaged(OVERLAP, lambda params: OPTIMIZERS["sgd"](list(params)[:-2]))
    for model in (pair.module, pair.reference):
        model.extra.requires_grad_(False)
    pair.train(2)
    for model, optimizer in ((pair.module, pair.optimizer), (pair.reference, pair.plain)):
        optimizer.add_param_group({"params": list(model.extra.requires_grad_().parameters())})
    pair.train(2, start=2)


@on_devices(3)
def test_it_is_sharded_and_the_update_stays_in_backward():
    pair, without = Averaged(OVERLAP, "adamw"), Pair(OVERLAP, "adamw")
    before = bits(pair.module)
    loss_of(pair.model, rank()).backward()
    assert bits(pair.module) != before
    pair.optimizer.step()
    count = sum(entry["distopt_ema"].numel() for entry in held(pair.optimizer).values())
    total = sum(param.numel() for param in pair.module.parameters())
    assert sum(everyones(count)) == total and count < total / 2
    assert pair.optimizer.plan.state_bytes[rank()] == 1.5 * without.optimizer.plan.state_bytes[rank()]


@pytest.mark.parametrize("optimizer", ["adamw", rmsprop])
@each_device
def test_three_ranks_resume_it_on_two_and_on_one(on, optimizer, tmp_path):
    def save():
        pair = Averaged(STAGE_2, optimizer)
        pair.train()
        distopt.save(tmp_path, pair.model, pair.optimizer)
        pair.optimizer.consolidate_state_dict()
        torch.save(pair.optimizer.state_dict(), file := io.BytesIO())
        return pair.reference.state_dict(), pair.plain.state_dict(), pair.average.values, file.getvalue()

    def resume(strategy, from_state_dict):
        pair = Averaged(strategy, optimizer, build(seed=1))
        pair.reference.load_state_dict(weights)
        pair.plain.load_state_dict(state)
        pair.average.values = {name: value.to(own_device()) for name, value in average.items()}
        if from_state_dict:
            pair.module.load_state_dict(weights)
            pair.optimizer.load_state_dict(torch.load(io.BytesIO(whole), weights_only=True))
        else:
            distopt.load(distopt.latest(tmp_path), pair.model, pair.optimizer)
        pair.check()
        pair.train(2, start=3)

    weights, state, average, whole = run(3, save, on=on)[0]
    for from_state_dict in (False, True):
        run(2, lambda chosen=from_state_dict: resume(FORWARD | {"bucket_mb": 1}, chosen), on=on)
        run(1, lambda chosen=from_state_dict: resume({}, chosen), on=on)


@on_devices(2)
@pytest.mark.parametrize("optimizer", ["adamw", rmsprop])
def test_it_can_be_turned_on_and_off_at_a_checkpoint(optimizer, tmp_path):
    first = Pair(OVERLAP, optimizer)
    first.train(2)
    second = Averaged(OVERLAP, optimizer, build(seed=1), reference=first.reference)
    second.plain = first.plain
    distopt.load(distopt.save(tmp_path, first.model, first.optimizer), second.model, second.optimizer)
    second.check()  # It starts from the weights that were loaded.
    second.train(2, start=2)
    distopt.load(distopt.save(tmp_path, second.model, second.optimizer), first.model, first.optimizer)
    first.train(2, start=4)
    assert not any("distopt_ema" in entry for entry in first.optimizer.state.values())


def through_state_dicts(pair, saved, folder):
    pair.optimizer.load_state_dict(saved.plain.state_dict())
    pair.module.load_state_dict(saved.reference.state_dict())


def through_dcp(pair, saved, folder):
    dcp.save(dict(enumerate(get_state_dict(saved.model, saved.optimizer))), checkpoint_id=folder)
    weights, state = get_state_dict(pair.model, pair.optimizer)
    dcp.load(
        {0: weights, 1: state}, checkpoint_id=folder, planner=DefaultLoadPlanner(allow_partial_load=True)
    )
    set_state_dict(pair.model, pair.optimizer, model_state_dict=weights, optim_state_dict=state)


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "overlap"])
@pytest.mark.parametrize("load", [through_state_dicts, through_dcp])
def test_it_starts_from_the_loaded_weights_however_they_come(load, mode, tmp_path):
    saved = Pair(MODES[mode], "adamw")
    saved.train(2)
    pair = Averaged(MODES[mode], "adamw", build(seed=1), reference=saved.reference)
    pair.plain = saved.plain
    load(pair, saved, tmp_path)
    pair.check()
    pair.train(2, start=2)


@on_devices(2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("optimizer", ["sgd", rmsprop])
def test_it_starts_from_pretrained_weights_that_are_loaded_after_wrap(mode, optimizer):
    pair = Averaged(MODES[mode], optimizer, build(seed=1), reference=build(seed=2))
    with pair.optimizer.ema_weights():
        pass
    pair.module.load_state_dict(pair.reference.state_dict())
    pair.train(2)


@on_devices(2)
def test_what_happens_to_the_buffers_inside_is_undone():
    model = nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3))
    model.register_buffer("cache", torch.ones(2))
    optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), OVERLAP | EMA)
    loss_of(model, rank()).backward()
    optimizer.step()
    before = copy.deepcopy(model.state_dict())
    with optimizer.ema_weights():
        torch.optim.swa_utils.update_bn([torch.randn(5, 7)], model)
        model.cache = torch.zeros(3)
        assert not torch.equal(model[1].running_mean, before["1.running_mean"])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


INSIDE = {
    "backward": lambda pair, folder: loss_of(pair.model, 0).backward(),
    "weighted backward": lambda pair, folder: pair.optimizer.backward(loss_of(pair.model, 0), 2),
    "step": lambda pair, folder: pair.optimizer.step(),
    "state_dict": lambda pair, folder: pair.optimizer.state_dict(),
    "consolidate": lambda pair, folder: pair.optimizer.consolidate_state_dict(),
    "save": lambda pair, folder: distopt.save(folder, pair.model, pair.optimizer),
    "load": lambda pair, folder: distopt.load(distopt.latest(folder), pair.model, pair.optimizer),
    "again": lambda pair, folder: pair.optimizer.ema_weights().__enter__(),
}


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "overlap"])
@pytest.mark.parametrize("action", INSIDE)
def test_training_and_saving_inside_are_refused_and_nothing_is_lost(action, mode, tmp_path):
    pair = Averaged(MODES[mode])
    distopt.save(tmp_path, pair.model, pair.optimizer)
    pair.train(2)
    with pytest.raises(distopt.DistoptError, match="Leave the `with"), pair.optimizer.ema_weights():
        INSIDE[action](pair, tmp_path)
    pair.train(2, start=2)


@on_devices(2)
def test_it_is_refused_without_the_stage_between_backward_and_step_and_on_one_rank_alone():
    with pytest.raises(distopt.DistoptError, match="Add `ema: "):
        Pair().optimizer.ema_weights()
    pair = Averaged(OVERLAP)
    with pytest.raises(distopt.StrategyError, match=r"rank 1 in ema_weights\(\)"):
        pair.optimizer.ema_weights().__enter__() if rank() else pair.optimizer.check_replicas()
    loss_of(pair.model, rank()).backward()
    with pytest.raises(distopt.DistoptError, match=r"Call step\(\) before"), pair.optimizer.ema_weights():
        pass
    pair.optimizer.step()
    pair.follow(loss_of(pair.reference, other) for other in range(world()))
    pair.check()


@on_ranks(2)
def test_autocast_does_not_carry_its_cached_weights_in_or_out():
    pair = Averaged(STAGE_2, model=build(dtype=torch.float32))
    pair.train()
    x = torch.ones(7)
    with torch.autocast("cpu"):
        trained = pair.module(x)
        with pair.optimizer.ema_weights():
            assert not torch.equal(pair.module(x), trained)
        assert torch.equal(pair.module(x), trained)


class Counted(Ema):
    """Another stage with state of its own: a count of the updates, from 5, for each weight."""

    element_state = (ElementState(AVERAGE, {"float64": "float32"}, start=5),)

    def after_bucket_update(self, state, update):
        state[AVERAGE].add_(1)


@on_devices(3)
def test_a_stages_state_has_the_dtype_and_the_start_that_it_declares():
    with mock.patch.object(chain, "STAGES", [Counted if one is Ema else one for one in chain.STAGES]):
        pair = Pair(OVERLAP | EMA)
    pair.train(2)
    assert {entry[AVERAGE].dtype for entry in pair.optimizer.state.values()} == {torch.float32}
    with pair.optimizer.ema_weights():
        assert all((param == 7).all() for param in pair.module.parameters())


@on_devices(2)
def test_a_users_own_stage_of_that_name_replaces_it():
    calls = []

    class Theirs:
        def __init__(self, rate):
            self.rate = rate

        def after_update(self, model, update_count):
            calls.append((self.rate, update_count))

    with mock.patch.dict(custom.CLASSES), mock.patch.dict(layers._custom_blocks):
        distopt.register_stage("ema")(Theirs)
        pair = Pair({"ema": {"rate": 3}})
    pair.train(2)
    assert calls == [(3, 1), (3, 2)]
    assert not any(AVERAGE in entry for entry in pair.optimizer.state.values())


@pytest.mark.parametrize("decay", [1, -0.1, "fast"])
def test_a_decay_out_of_range_is_refused(decay):
    with pytest.raises(distopt.StrategyError, match=r"ema\.decay"):
        distopt.Strategy({"ema": {"decay": decay}})
