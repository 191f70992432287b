"""FSDP2 and tensor parallelism under `wrap`, against one process."""

import copy
import types

import pytest
import torch
from torch import nn

import distopt
from distopt.runtime.core.tensors import Scratch
from distopt.runtime.step.drift import SWEEP
from tests.places import own_device
from tests.ranks import on_accelerators, on_devices, on_ranks, rank
from tests.runtime.oracle import FAST, MODES, STAGE_2, TRANSPORTS, Average, assert_same_weights, bits, build
from tests.runtime.test_offload import held_on
from tests.split.layouts import LAYOUTS, SPLIT, UNDER_FSDP, Model, Split, loss_of, mesh, whole_weights

LAMB = {"lars": True, "clip": {"max_norm": 0.5}}
each_layout = pytest.mark.parametrize("layout", SPLIT)
both_kinds = pytest.mark.parametrize("layout", ["fsdp in parts", "sequence"])


@on_devices(4)
@each_layout
def test_sgd_and_lamb_with_clipping_match_one_process(layout):
    assert Split(layout).train().optimizer.last_step.weight == 4 / LAYOUTS[layout][1]
    pair = Split(layout, LAMB | {"monitor": True}, "adamw").train()
    assert pair.optimizer.last_step.grad_norm == pytest.approx(pair.norm.item())
    assert pair.optimizer.last_step.grad_norms == pytest.approx(pair.norms)


@on_accelerators(4)
@both_kinds
def test_offload_moves_the_state_of_the_parts_to_the_host(layout):
    pair = Split(layout, LAMB | {"offload": True, "overlap": {"into": "auto"}}, "adamw").train()
    assert held_on(pair.optimizer) == {"cpu"}


@on_devices(4)
@each_layout
def test_a_spike_in_one_batch_is_skipped(layout):
    pair = Split(layout, {"skip_spikes": {"sigmas": 20, "window": 4}}).train(3)
    with pytest.warns(UserWarning, match="`skip_spikes` allows"):
        pair.step(lambda model, other: loss_of(model, 3, other) * (1 if other else 1e4))
    assert pair.spikes.skipped and pair.train(1, 4).optimizer.last_step.update_count == 4


@on_devices(3)
def test_fsdp_on_three_ranks_in_fp32_and_under_auto():
    pair = Split("fsdp", {"overlap": {"into": "auto"}, "lars": True}, "adamw", torch.float32).train(4)
    assert "updates inside step(), because FSDP" in str(pair.optimizer.plan) and "Under FSDP" in str(
        pair.optimizer.plan
    )


@pytest.mark.slow
@on_ranks(4)
@pytest.mark.parametrize("mode", [*MODES, "fast", "shares", "mirror"])
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tensor_parallel_parts_are_sharded_and_overlapped(mode, transport):
    strategy = {
        "fast": FAST,
        "shares": STAGE_2 | {"ranks": {"0-1": {"sharded": {"share": 0.2}}}},
        "mirror": STAGE_2 | {"ranks": {"2-3": {"sharded": False}}},
    } | MODES
    for stages, optimizer, dtype in (({}, "sgd", torch.float32), ({"lars": True}, "adamw", torch.float64)):
        Split("sequence", strategy[mode] | stages | {"transport": transport}, optimizer, dtype).train(4)


@on_devices(4)
def test_the_next_forward_waits_for_a_dtensor_that_is_updated_behind_it():
    pair = Split("tensor", MODES["forward"] | {"clip": {"max_norm": 0.5}})
    weight, pending = pair.model.blocks[0].up.weight, 0
    for step in range(6):
        loss_of(pair.model, step, pair.own).backward()
        pair.optimizer.step()
        pending += type(weight).__name__ == "PendingDTensor"
        pair.optimizer.zero_grad()
        pair.follow(loss_of(pair.reference, step, other) for other in pair.batches)
    pair.check()
    assert pending


@pytest.mark.slow
@on_devices(4)
@each_layout
@pytest.mark.parametrize("reduce", ["every", "last"])
def test_unequal_weights_in_a_scaled_window(layout, reduce):
    strategy = {"accumulate": {"steps": 2, "reduce": reduce}, "precision": {"loss_scale": 1024}}
    pair, weights = Split(layout, strategy | {"clip": {"max_norm": 2}}), [[1, 7, 3, 0], [0, 2, 5, 5]]
    for step in range(2):
        for micro, own in enumerate(weights):
            pair.optimizer.backward(loss_of(pair.model, step, micro, pair.own), own[pair.own])
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        keys = [(micro, other) for micro in range(2) for other in pair.batches]
        given = [weights[micro][other] for micro, other in keys]
        pair.follow((loss_of(pair.reference, step, *key) for key in keys), given)
        pair.check()
        assert pair.optimizer.last_step.weight == sum(given)


@pytest.mark.slow
@on_devices(4)
@each_layout
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_stock_loop_accumulates_scales_and_clips(layout, set_to_none):
    pair, scaler = Split(layout), torch.amp.GradScaler("cpu")
    for step in range(3):
        for micro in range(2):
            if "fsdp" in layout:
                pair.model.blocks[0].set_requires_gradient_sync(micro == 1)
            scaler.scale(loss_of(pair.model, step, micro, pair.own) / 2).backward()
        scaler.unscale_(pair.optimizer)
        largest = nn.utils.get_total_norm(
            [p.grad for p in pair.model.parameters() if p.requires_grad], torch.inf
        )
        norm = nn.utils.clip_grad_norm_(pair.model.parameters(), 0.5)
        scaler.step(pair.optimizer)
        scaler.update()
        pair.optimizer.zero_grad(set_to_none)
        losses = (loss_of(pair.reference, step, micro, other) for micro in range(2) for other in pair.batches)
        assert norm.item() == pytest.approx(pair.follow(losses, max_norm=0.5).item()) and 0 < largest < norm
        pair.check()


@pytest.mark.slow
@on_devices(4)
@each_layout
@pytest.mark.filterwarnings("ignore:Skipped an update")
def test_an_inf_in_one_ranks_part_makes_all_skip(layout):
    pair = Split(layout, {"skip_nonfinite": True}, "adamw").train(1)

    def spoil(param):
        if rank() == 3:
            param.grad.to_local()[0, 0] = torch.inf

    hook = pair.model.blocks[1].up.weight.register_post_accumulate_grad_hook(spoil)
    loss_of(pair.model, 1, pair.own).backward()
    pair.optimizer.step()
    pair.optimizer.zero_grad()
    hook.remove()
    assert not pair.optimizer.last_step.applied
    pair.train(1, start=2)


@on_devices(4)
@both_kinds
def test_the_average_is_shown_also_after_a_forward_without_a_backward(layout):
    layout = layout.replace(" in parts", "")
    pair = Split(layout, {"ema": {"decay": 0.5}})
    average = Average(pair.reference, 0.5)
    for step in range(2):
        pair.train(1, step)
        average.update()
        (shown := copy.deepcopy(pair.reference)).load_state_dict(average.values)
        with torch.no_grad():
            loss_of(pair.model, 9)
            with pair.optimizer.ema_weights():
                torch.testing.assert_close(loss_of(pair.model, 9), loss_of(shown, 9))
            torch.testing.assert_close(loss_of(pair.model, 9), loss_of(pair.reference, 9))


@pytest.mark.slow
@on_devices(4)
@both_kinds
@pytest.mark.parametrize(
    "precision", [{"master_weights": True}, {"master_weights": "packed", "state": "int8"}]
)
def test_masters_keep_small_steps_of_bf16_parts(layout, precision):
    def make(params):
        return torch.optim.SGD(params, lr=1e-4, momentum=0.5)

    pair = Split(layout, {"precision": precision}, make, torch.bfloat16)
    start, exact = copy.deepcopy(pair.reference), copy.deepcopy(pair.reference).double()
    plain = make(exact.parameters())
    for _ in range(20):
        loss_of(pair.model, pair.own).backward()
        sum(loss_of(exact, other) for other in pair.batches).div(len(pair.batches)).backward()
        for optimizer in (pair.optimizer, plain):
            optimizer.step()
            optimizer.zero_grad()
    pair.optimizer.consolidate_state_dict(to=1)
    if rank() == 1:
        states = pair.optimizer.state_dict()["state"].values()
        for entry, before, wanted in zip(states, start.parameters(), exact.parameters(), strict=True):
            if before.requires_grad:
                assert (entry["master_weight"].to(wanted.device) - wanted).norm() < 0.1 * (
                    wanted - before
                ).norm()


@pytest.mark.slow
@on_devices(4)
@both_kinds
def test_loaded_weights_win_and_a_state_dict_from_before_wrap_stays_live(layout):
    pair = Split(layout).train(1)
    pair.optimizer.close()
    early = pair.model.state_dict()
    pair.plain = torch.optim.SGD(pair.reference.parameters(), lr=0.05)
    pair.optimizer = distopt.wrap(
        pair.model, torch.optim.SGD(pair.model.parameters(), lr=0.05), pair.strategy
    )
    pair.train(2)
    assert torch.equal(
        early["blocks.0.up.weight"].full_tensor(), whole_weights(pair.model).blocks[0].up.weight
    )
    del early
    other = Split(layout, seed=1)
    pair.model.load_state_dict(other.model.state_dict())
    pair.reference.load_state_dict(other.reference.state_dict())
    pair.train(2)


@on_devices(4)
@pytest.mark.parametrize("layout", ["hybrid", "tensor"])
def test_holders_start_from_their_first_and_a_difference_is_named(layout):
    pair = Split(layout, seed=rank() // 2)
    assert_same_weights(whole_weights(pair.model), build(Model))
    with torch.no_grad():
        pair.model.blocks[0].up.bias.to_local().add_(rank() == 3)
    with pytest.raises(distopt.DistoptError, match=r"blocks.0.up.bias on rank 3 is not that on rank 1"):
        pair.optimizer.check_replicas()


@pytest.mark.slow
@on_devices(4)
@both_kinds
def test_a_frozen_part_joins_later(layout):
    def make(params):
        return torch.optim.SGD([param for param in params if param.requires_grad], lr=0.05, momentum=0.9)

    pair = Split(layout.replace(" in parts", ""), {}, make).train(1)
    for model, optimizer in pair.sides():
        optimizer.add_param_group({"params": list(model.frozen.requires_grad_().parameters())})
    pair.train(2, start=1)


@pytest.mark.slow
@on_devices(4)
def test_local_sgd_under_tensor_parallelism_is_that_of_two_ranks(tmp_path):
    strategy = {"local_sgd": {"steps": 2, "begin_step": 0}} | LAMB
    pair, copies = Split("sequence", strategy, "adamw"), [Split("data", LAMB, "adamw") for _ in range(2)]
    for step in range(4):
        loss_of(pair.model, step, pair.own).backward()
        assert nn.utils.get_total_norm([pair.model.blocks[0].up.weight.grad], 1) > 0
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        for index, each in enumerate(copies):
            each.follow([loss_of(each.reference, step, index)])
        for first, second in zip(*(each.reference.parameters() for each in copies), strict=True):
            if step % 2:
                first.data.copy_(second.data.lerp_(first, 0.5))
        assert_same_weights(whole_weights(pair.model), copies[pair.own].reference)
        if step == 0:
            path = distopt.save(tmp_path, pair.model, pair.optimizer)
            pair = Split("tensor", strategy, "adamw", seed=1)
            distopt.load(path, pair.model, pair.optimizer)
            merged = Split("data", strategy, "adamw", seed=1)
            distopt.load(path, merged.model, merged.optimizer)
            merged.optimizer.check_replicas()
            wanted = sum(each.reference.blocks[0].up.weight for each in copies) / 2
            torch.testing.assert_close(merged.model.blocks[0].up.weight, wanted)


@pytest.mark.slow
@on_devices(4)
def test_two_jobs_under_fsdp_train_side_by_side():
    model = build(Model)
    reference, half = copy.deepcopy(model), mesh(2, 2)["inner"]
    torch.distributed.fsdp.fully_shard(model, mesh=half)
    with pytest.raises(distopt.StrategyError, match=r"over 2 ranks, but 4 batches.*`process_group`"):
        distopt.wrap(model, torch.optim.SGD(model.parameters()))
    optimizer = distopt.wrap(
        model, torch.optim.SGD(model.parameters(), lr=0.1), process_group=half.get_group()
    )
    loss_of(model, rank()).backward()
    sum(loss_of(reference, rank() // 2 * 2 + other) / 2 for other in range(2)).backward()
    optimizer.step()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert_same_weights(whole_weights(model), reference)


@on_devices(4)
def test_tensor_parallel_parts_travel_as_codes():
    pair = Split(
        "sequence", FAST | {"compress": {"gradients": "int8", "weights": "int8"}}, dtype=torch.float32
    )
    pair.check = lambda: Split.check(pair, rtol=0, atol=0.01)
    pair.train(4)
    with pytest.raises(AssertionError):
        Split.check(pair)


REFUSALS = [
    ("fsdp", {"sharded": {"share": 2}}, "all ranks equal parts"),
    ("fsdp", {"sharded": {"group_size": 2}}, "has sharded the model among 4"),
    ("tensor", {"sharded": {"stage": 3}}, "data-parallel dimension of your mesh"),
    ("hybrid", {"compress": {"gradients": "int8"}}, "under hybrid sharding"),
    ("fsdp", {"overlap": True}, "FSDP decides when.*into: auto"),
    ("fsdp", {"local_sgd": {"steps": 2}}, "FSDP averages"),
    ("fsdp", {"precision": {"reduce_dtype": "bf16"}}, "MixedPrecisionPolicy"),
    ("fsdp", {"compress": {"weights": "int8"}}, "no rank keeps the weights"),
    ("fsdp", {"ranks": {0: {"accumulate": {"steps": 2}}}}, "all ranks in every micro-batch"),
    ("fsdp", {"experts": {"match": "head.*", "ranks": 2}}, "is a DTensor.*ignored_params"),
    ("tensor", {"experts": {"match": "head.*", "ranks": 2}}, "several ranks one batch"),
    ("tensor", {"sharded": {"group_size": 2}}, "all ranks that have it"),
    ("tensor", {"sharded": True, "ranks": {0: {"overlap": True}}}, "one model between them"),
    ("tensor", {"unshared": ["*.up.*"]}, "out of `unshared`"),
]


@on_devices(4)
def test_what_cannot_be_served_is_refused():
    for layout, strategy, message in REFUSALS:
        with pytest.raises(distopt.StrategyError, match=message):
            Split(layout, strategy)
    for layout in ("fsdp", "tensor"):
        with pytest.raises(distopt.StrategyError, match="updated by rows"):
            Split(layout, {}, distopt.optim.RowWiseAdagrad)
    with pytest.raises(distopt.StrategyError, match="are in one tensor-parallel mesh"):
        Split("tensor", process_group=torch.distributed.group.WORLD)


@on_devices(4)
def test_weights_that_cannot_be_right_raise_on_all_ranks_and_change_nothing():
    pair = Split("fsdp")
    with pytest.raises(distopt.DistoptError, match="weight 0 on rank 2 is not finite"):
        pair.optimizer.backward(loss_of(pair.model, 0) * (torch.nan if rank() == 2 else 1), rank() != 2)
    pair.model.set_requires_gradient_sync(False)
    with pytest.raises(distopt.DistoptError, match="gradient sync is off"):
        pair.optimizer.backward(loss_of(pair.model, 0))
    pair.model.set_requires_gradient_sync(True)
    pair.train(1)
    pair = Split("tensor")
    with pytest.raises(distopt.DistoptError, match="give them the same weight"):
        pair.optimizer.backward(loss_of(pair.model, 0), 1 + rank())
    pair.train(1)


@on_devices(4)
@pytest.mark.parametrize("layout", UNDER_FSDP[:1])
def test_a_consumed_gradient_reads_whole_and_the_model_outlives_close(layout):
    pair = Split(layout, {"accumulate": {"steps": 1}}).train(1)
    loss_of(pair.model, 0).backward()
    loss_of(pair.reference, 0).backward()
    if rank() == 1:
        torch.testing.assert_close(*(side.blocks[0].up.weight.grad.clone() for side, _ in pair.sides()))
    pair.plain.zero_grad()
    before = bits(whole_weights(pair.model))
    pair.optimizer.close()
    assert bits(whole_weights(pair.model)) == before
    pair.optimizer, pair.plain = (torch.optim.SGD(side.parameters(), lr=0.1) for side, _ in pair.sides())
    pair.optimizer.check_replicas = lambda: None
    pair.train(1)


@on_devices(3)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_penalty_on_fsdps_own_parameters_adds_to_the_gradient_of_the_data(set_to_none):
    pair = Split("fsdp")
    params = {model: [model.first.weight, model.blocks[1].up.weight] for model, _ in pair.sides()}

    def loss(model, step, other):
        data = loss_of(model, step, other)
        whole = (p.full_tensor() if model is pair.model else p for p in params[model])
        return data + sum(p.square().sum() for p in whole) / 10

    for step in range(2):
        loss(pair.model, step, rank()).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad(set_to_none)
        pair.follow(loss(pair.reference, step, other) for other in pair.batches)
        pair.check()


@on_devices(2)
def test_a_pass_that_reaches_no_parameter_has_no_weight_and_another_method_is_seen():
    pair = Split("fsdp", {"precision": {"loss_scale": 8}})
    pair.model.other = types.MethodType(Model.forward, pair.model)
    torch.distributed.fsdp.register_fsdp_forward_method(pair.model, "other")
    x = torch.ones(3, 4, 7, dtype=torch.float64, device=own_device())
    for _ in range(2):
        torch.autograd.grad(pair.model(x.requires_grad_()).sum(), x)
        pair.optimizer.backward(pair.model.other(x.detach()).mean())
        pair.optimizer.step()
        pair.optimizer.zero_grad(set_to_none=False)
        pair.follow([pair.reference(x).mean()])
        pair.check()
        assert pair.optimizer.last_step.weight == 2


@pytest.mark.slow
@on_devices(4)
@pytest.mark.parametrize(("layout", "first"), [("hybrid", 1), ("tensor", 1), ("fsdp over tensor", 2)])
def test_copies_of_a_part_that_drift_raise(layout, first):
    pair = Split(layout)
    name = "first.bias" if first == 2 else "blocks.0.up.bias"
    with torch.no_grad():
        pair.model.get_parameter(name).to_local().add_(rank() == 3)
    with pytest.raises(distopt.DistoptError, match=f"{name} on rank 3 was not that on rank {first}"):
        for step in range(3):
            loss_of(pair.model, step, pair.own).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()


@pytest.mark.slow
@on_devices(4)
@pytest.mark.parametrize("layout", ["fsdp", "fsdp in parts", "tensor"])
def test_splitting_after_wrap_raises(layout):
    pair = Split("data")
    LAYOUTS[layout][0](pair.model)
    loss_of(pair.model, 0).backward()
    with pytest.raises(distopt.DistoptError, match=r"has become a DTensor since wrap\(\)"):
        pair.optimizer.step()


@on_devices(4)
def test_what_scratch_memory_held_before_is_not_taken_for_drift():
    get = Scratch.get
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scratch, "get", lambda *args: get(*args).fill_(rank()))
        pair = Split("hybrid")
        for step in range(SWEEP + 2):
            for micro in range(2):
                (loss_of(pair.model, step, micro, pair.own) / 2).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
            pair.follow(loss_of(pair.reference, step, i, other) for i in range(2) for other in pair.batches)
    pair.check()
