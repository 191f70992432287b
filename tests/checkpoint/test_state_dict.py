"""torch's own ways to save an optimizer, and switching to and from its other optimizers."""

import copy
import io
import math
from collections.abc import Mapping

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import distopt
from distopt.runtime import boxes
from tests.checkpoint.runs import APART, MIRROR, SETUPS, SHARDED, Run, Zoo, assert_identical
from tests.ranks import each_device, on_devices, rank, run, world
from tests.runtime.oracle import OPTIMIZERS, SMALL_BUCKETS, STAGE_2, Pair, build, everyones, loss_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ALL = SETUPS | APART
# When and where a gradient is reduced makes no difference to a state dict.
LAYOUTS = [name for name in SETUPS if name not in ("forward", "bf16", "accumulate", "ddp")]
MAKE = OPTIMIZERS | {
    "rmsprop": lambda params: torch.optim.RMSprop(params, lr=0.01, momentum=0.5),
    "dampened": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, dampening=0.5),
}


def through_a_file(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def moved(value, device="cpu"):
    """What frameworks do to a state dict: rebuild each container, and move each tensor."""
    if isinstance(value, Mapping):
        return type(value)({key: moved(item, device) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(moved(item, device) for item in value)
    return value.to(torch.device(device)) if isinstance(value, torch.Tensor) else value


@on_devices(2)
@pytest.mark.parametrize("setup", [*LAYOUTS, *APART])
def test_each_rank_resumes_from_its_own_state_dict(setup):
    first = Run(**ALL[setup]).train()
    loop, saved = first.loop_state(), through_a_file(first.optimizer.local_state_dict())
    expected = first.train().everything()

    second = Run(**ALL[setup])
    second.optimizer.load_state_dict(moved(second.optimizer.local_state_dict()))
    assert_identical(second.train(6).everything(), expected)
    second.set_loop_state(loop)
    second.optimizer.load_state_dict(copy.deepcopy(saved))
    assert_identical(second.train().everything(), expected)
    assert second.optimizer.last_step.update_count == 6


@on_devices(3)
@pytest.mark.parametrize("setup", LAYOUTS)
def test_a_consolidated_state_dict_resumes_on_every_rank(setup):
    first = Run(**SETUPS[setup]).train()
    loop, saved = first.loop_state(), through_a_file(first.whole())
    expected = first.train().everything()
    second = Run(**SETUPS[setup], seed=1)
    second.optimizer.load_state_dict(saved)
    second.set_loop_state(loop)
    result = second.train().everything()
    for entry in (*result["state"].values(), *expected["state"].values()):
        if SETUPS[setup].get("optimizer") in ("sgd", "dampened") or "momentum_buffer" in entry:
            entry.pop("step", None)  # torch's layouts for SGD and Muon have no count.
    assert_identical(result, expected)


@on_devices(2)
@pytest.mark.parametrize("setup", [name for name in LAYOUTS if name != "several"])
def test_a_consolidated_state_dict_loads_into_the_plain_optimizer(setup):
    options = {key: value for key, value in SETUPS[setup].items() if key in ("dtype", "sparse", "complex_")}
    first, model = Run(**SETUPS[setup]).train(), Zoo(**options)
    plain = first.make(model)
    plain.load_state_dict(first.whole())
    assert [group.keys() for group in plain.param_groups] == [g.keys() for g in first.optimizer.param_groups]
    # These have had no gradient, and the plain optimizer must be able to start their state.
    model.requires_grad_(True)
    (model(late=True) + model.never.weight.sum()).backward()
    before = model.never.weight.clone()
    plain.step()
    assert not torch.equal(model.never.weight, before)


@on_devices(1, 3)
@pytest.mark.parametrize("optimizer", MAKE)
def test_switching_from_torch_optim_and_back(optimizer):
    def plain_steps(model, plain, steps):
        for step in steps:
            sum(loss_of(model, step, other, extra=step > 0) for other in range(world())).div(
                world()
            ).backward()
            plain.step()
            plain.zero_grad()

    pair = Pair(STAGE_2, MAKE[optimizer])
    plain_steps(pair.reference, pair.plain, [0])
    pair.module.load_state_dict(pair.reference.state_dict())
    pair.optimizer.load_state_dict(pair.plain.state_dict())
    assert pair.optimizer.last_step.update_count == 1
    pair.train(2, start=1)
    pair.optimizer.consolidate_state_dict(world() - 1)
    if rank() == world() - 1:
        ours, theirs = pair.optimizer.state_dict(), pair.plain.state_dict()
        assert ours["param_groups"] == theirs["param_groups"]
        torch.testing.assert_close(ours["state"], theirs["state"], check_device=False)
        model = build()
        model.load_state_dict(pair.module.state_dict())
        plain = MAKE[optimizer](model.parameters())
        plain.load_state_dict(ours)
        plain_steps(model, plain, [3, 4])
        plain_steps(pair.reference, pair.plain, [3, 4])
        torch.testing.assert_close(model.state_dict(), pair.reference.state_dict())


@on_devices(1, 3)
@pytest.mark.parametrize("optimizer", MAKE)
def test_wrap_takes_over_the_state_that_the_optimizer_has(optimizer):
    def warm(params):
        made = MAKE[optimizer](params := list(params))
        for _ in range(2):
            for param in params[:-2]:
                param.grad = param.detach().sin()
            made.step()
        made.zero_grad()
        return made

    pair = Pair(STAGE_2, warm)
    # torch's SGD does not count its steps.
    assert pair.optimizer.last_step.update_count == (1 if optimizer in ("sgd", "dampened") else 2)
    pair.train()


def _peer(name, params, **options):
    if name == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(list(params), **options)
    from fairscale.optim import OSS

    return OSS(list(params), optim=options.pop("optimizer_class"), **options)


@on_devices(2)
@pytest.mark.parametrize("peer", ["zero", "fairscale"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_switching_from_a_sharded_peer_and_back(peer, optimizer):
    def peer_steps(steps):
        for step in steps:
            sum(loss_of(model, step, other) for other in range(2)).div(2).backward()
            theirs.step()
            theirs.zero_grad()
            pair.follow(loss_of(pair.reference, step, other) for other in range(2))

    pair, model = Pair(STAGE_2, optimizer), build()
    options = {
        key: pair.plain.defaults[key]
        for key in ("lr", "momentum", "eps", "weight_decay")
        if key in pair.plain.defaults
    }
    theirs = _peer(peer, model.parameters(), optimizer_class=type(pair.plain), **options)
    peer_steps([0, 1])
    theirs.consolidate_state_dict()
    pair.optimizer.load_state_dict(everyones(None if rank() else theirs.state_dict())[0])
    pair.module.load_state_dict(model.state_dict())
    pair.train(2, start=2)

    pair.optimizer.consolidate_state_dict()
    theirs.load_state_dict(everyones(None if rank() else pair.optimizer.state_dict())[0])
    model.load_state_dict(pair.module.state_dict())
    peer_steps([4, 5])
    torch.testing.assert_close(model.state_dict(), pair.reference.state_dict())


@on_devices(2)
@pytest.mark.parametrize("setup", ["stage1", "no-share", "masters", "unknown-sharded", "several"])
def test_one_ranks_shard_is_never_taken_for_the_whole(setup):
    first = Run(**SETUPS[setup]).train()
    shard = through_a_file(first.optimizer.local_state_dict()) if rank() == 0 else None
    shard = everyones(shard)[0]
    plain = torch.optim.SGD([{"params": group["params"]} for group in first.optimizer.param_groups])
    with pytest.raises(distopt.CheckpointError, match=r"one rank's shard.*state_dict"):
        plain.load_state_dict(shard)
    if rank() == 1:
        before = first.everything()
        with pytest.raises(distopt.CheckpointError, match="shard from another rank"):
            first.optimizer.load_state_dict(shard)
        assert_identical(first.everything(), before)


@on_devices(2)
def test_a_state_dict_that_does_not_fit_changes_nothing():
    first = Run().train()
    before, good = first.everything(), first.whole()
    wrong_shape, bad_option = copy.deepcopy(good), copy.deepcopy(good)
    wrong_shape["state"][3]["exp_avg_sq"] = torch.zeros(5)
    bad_option["param_groups"][0]["lr"] = "fast"
    cases = {
        "not an optimizer's state dict": first.module.state_dict(),
        "groups of": OPTIMIZERS["adamw"](build().parameters()).state_dict(),
        r"exp_avg_sq of conv\.weight": wrong_shape,
        "Group 0": bad_option,
        "momentum_buffer, which is not what adam keeps": Run(optimizer="sgd").train(1).whole(),
        "square_avg": Run(optimizer="rmsprop").train(1).whole(),
    }
    for message, saved in cases.items():
        with pytest.raises(distopt.CheckpointError, match=message):
            first.optimizer.load_state_dict(saved)
    assert_identical(first.everything(), before)


def dcp_save(first, path, save=dcp.save, **options):
    model, optimizer = get_state_dict(first.model, first.optimizer, options=StateDictOptions(**options))
    return save({"model": model, "optimizer": optimizer}, checkpoint_id=path)


def dcp_load(second, path, **options):
    model, optimizer = get_state_dict(second.model, second.optimizer, options=StateDictOptions(**options))
    dcp.load({"model": model, "optimizer": optimizer}, checkpoint_id=path)
    set_state_dict(second.model, second.optimizer, model_state_dict=model, optim_state_dict=optimizer)


@on_devices(2)
@pytest.mark.parametrize("setup", [name for name in (*LAYOUTS, *APART) if name != "stage2"])
def test_torchs_distributed_checkpoint_resumes_bit_for_bit(setup, tmp_path):
    first = Run(**ALL[setup]).train()
    loop = first.loop_state()
    dcp_save(first, tmp_path)
    expected = first.train().everything()
    second = Run(**ALL[setup], seed=1)
    if setup == "stage1":  # With `.grad` set, torch's own optimizers load nothing.
        second.model(late=False).backward()
    dcp_load(second, tmp_path)
    second.optimizer.zero_grad()
    second.set_loop_state(loop)
    assert_identical(second.train().everything(), expected)
    assert second.optimizer.last_step.update_count == 6


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["overlap", "masters", "mirror", "loss-scale", "unknown-sharded"])
@each_device
def test_torchs_distributed_checkpoint_loads_on_another_world_size(on, setup, tmp_path):
    options = SETUPS[setup]
    stages = {
        key: value for key, value in options["strategy"].items() if key in ("precision", "skip_nonfinite")
    }

    def go_on(strategy, source, target):
        second = Run(**options | {"strategy": strategy | stages}, order=torch.contiguous_format, seed=1)
        dcp_load(second, tmp_path / source)
        assert_identical(second.whole(), expected)
        dcp_save(second, tmp_path / target, cpu_offload=True)

    def save():
        first = Run(**options).train().level()
        dcp_save(first, tmp_path / "three")
        return first.whole()

    expected = run(3, save, on=on)[0]
    run(1, lambda: go_on({}, "three", "one"), on=on)
    run(2, lambda: go_on(MIRROR, "one", "two"), on=on)
    run(3, lambda: go_on(SHARDED, "two", "again"), on=on)


@on_devices(2)
def test_torchs_async_save_and_the_optimizer_as_a_stateful(tmp_path):
    first = Run(**SETUPS["several"]).train()
    expected = first.everything()["state"]
    group = torch.distributed.new_group(backend="gloo")
    pending = dcp.async_save({"optimizer": first.optimizer}, checkpoint_id=tmp_path, process_group=group)
    first.train(1)
    pending.result()
    second = Run(**SETUPS["several"], seed=1)
    dcp.load({"optimizer": second.optimizer}, checkpoint_id=tmp_path)
    assert_identical(second.everything()["state"], expected)


@on_devices(2)
def test_a_distributed_checkpoint_of_plain_adamw_loads_and_so_does_the_reverse(tmp_path):
    class Plain:
        def __init__(self, model, optimizer):
            self.model, self.optimizer = model, optimizer

    pair = Pair(SHARDED, "adamw")
    pair.follow([loss_of(pair.reference, 9)])
    dcp_save(Plain(pair.reference, pair.plain), tmp_path / "plain")
    dcp_load(pair, tmp_path / "plain")
    pair.train(2)
    dcp_save(pair, tmp_path / "ours")
    model = build(seed=1)
    plain = Plain(model, OPTIMIZERS["adamw"](model.parameters()))
    dcp_load(plain, tmp_path / "ours")
    torch.testing.assert_close(plain.optimizer.state_dict()["state"], pair.plain.state_dict()["state"])


@on_devices(2)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "rmsprop"])
def test_set_state_dict_takes_a_full_state_dict(optimizer):
    pair = Pair(SHARDED, MAKE[optimizer])
    pair.follow([loss_of(pair.reference, 9)])
    model, state = get_state_dict(pair.reference, pair.plain)
    options = StateDictOptions(full_state_dict=optimizer != "rmsprop")
    set_state_dict(
        pair.model, pair.optimizer, model_state_dict=model, optim_state_dict=state, options=options
    )
    pair.train(2)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it looks up every key of a live entry, as documented")
@on_devices(2)
def test_torchs_flat_keys(tmp_path):
    pair, other = Pair(SHARDED, "adamw"), Pair(SMALL_BUCKETS | STAGE_2, "adamw", model=build(seed=1))
    pair.train(2)
    dcp_save(pair, tmp_path, flatten_optimizer_state_dict=True)
    dcp_load(other, tmp_path, flatten_optimizer_state_dict=True)
    other.reference, other.plain = pair.reference, pair.plain
    other.train(2, start=2)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_tile_any_range_of_any_memory_order(shape, data):
    count = math.prod(shape)
    start = data.draw(st.integers(0, count))
    stop, limit = data.draw(st.integers(start, count)), data.draw(st.integers(1, count))
    like = torch.empty_permuted(shape, data.draw(st.permutations(range(len(shape)))))
    positions = torch.arange(count).as_strided(like.shape, like.stride())
    seen = []
    for offsets, values in boxes(torch.arange(start, stop), start, like, limit):
        place = tuple(slice(low, low + size) for low, size in zip(offsets, values.shape, strict=True))
        assert torch.equal(positions[place], values) and values.numel() <= limit
        seen += values.flatten().tolist()
    assert sorted(seen) == list(range(start, stop))
