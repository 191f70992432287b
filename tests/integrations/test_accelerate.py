"""`DistoptAccelerator` against the stock Accelerator under DDP."""

import os
from functools import partial

import pytest
import schedulefree
import torch
from accelerate import DDPCommunicationHookType, DistributedDataParallelKwargs, GradScalerKwargs
from accelerate.utils import GradientAccumulationPlugin, ProjectConfiguration
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import distopt
from tests.integrations.huggingface import (
    CHECKPOINTING,
    CLIPPING,
    FORWARD,
    STOCK,
    STRATEGIES,
    TRANSFORMERS_4,
    Loop,
    accelerator,
    barrier,
    fp16_on_cpu,
    in_launch,
    tiny_model,
)
from tests.ranks import on_ranks, on_real_devices, rank, run
from tests.runtime.oracle import FAST, OVERLAP, assert_same_weights, build, loss_of
from tests.split.layouts import mesh


@in_launch
def compare(names, tolerance=2e-6, **options):
    expected = Loop(STOCK, **options).run()
    if options.get("max_norm") != 0:
        assert len(expected.logs["grad_norm"]) == 6 and max(expected.logs["grad_norm"]) > 1
    for name in names:
        Loop(STRATEGIES[name], **options).run().assert_close(expected, tolerance)
    return expected


@on_real_devices(2)
@in_launch
def test_it_clips_accumulates_and_schedules_as_under_ddp():
    expected, model = compare(CLIPPING), tiny_model().train()
    getattr(model, f"{CHECKPOINTING}_enable")({"use_reentrant": True})
    Loop(FORWARD, model=model).run().assert_close(expected, 2e-6)
    compare(["backward"], max_norm=0)


@on_real_devices(2)
def test_bf16():
    compare(["stage 1", "forward"], 2e-4, mixed_precision="bf16")


@on_ranks(2)
@pytest.mark.parametrize("models", [1, 2])
@in_launch
def test_ddps_ignore_list_and_broadcast_buffers_are_honoured(models):
    ours = accelerator(FORWARD, kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)])
    layers = [nn.Linear(4, 4) for _ in range(models + 1)]  # The last has no optimizer.
    for layer in layers:
        layer.register_buffer("cache", torch.full([1 + rank()], rank()))
        layer._ddp_params_and_buffers_to_ignore = ["bias"]
        for param in layer.parameters():
            nn.init.constant_(param, rank())
    trained = nn.Sequential(*layers[:-1])
    optimizer = ours.prepare(*layers, torch.optim.SGD(trained.parameters(), lr=0))[-1]
    ours.backward(trained(torch.ones(4)).sum())
    optimizer.step()
    for layer in layers:
        assert layer.cache.tolist() == [rank()] * (1 + rank())
        assert layer.bias.tolist() == [rank()] * 4 and not layer.weight.any()


@on_ranks(2)
@in_launch
def test_a_schedule_free_optimizer_is_switched_through_accelerates_wrapper():
    results = []
    for strategy in (STOCK, FORWARD):
        ours, model = accelerator(strategy), build()
        model, optimizer = ours.prepare(model, schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05))
        for step in range(3):
            optimizer.train()
            ours.backward(loss_of(model, step, rank()))
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()
        results.append(ours.unwrap_model(model))
    assert_same_weights(*results)


def test_one_process():
    compare(["plain", "forward"], 2e-5, adam=True)
    compare(["backward"], max_norm=0)


@on_real_devices(2)
@in_launch
def test_fp16_skips_and_holds_the_scheduler_as_the_grad_scaler_does():
    scaled = {"precision": {"loss_scale": {"init": 2.0**19}}}
    with fp16_on_cpu(init_scale=2.0**19):
        expected = Loop(STOCK, mixed_precision="fp16").run()
        assert 0 < sum(expected.logs["skipped"]) < 8
        for strategy in (STRATEGIES["stage 1"], STRATEGIES["fast"], scaled, scaled | FORWARD):
            Loop(strategy, mixed_precision="fp16").run().assert_close(expected, 1e-3)


@on_real_devices(2)
@pytest.mark.parametrize("name", ["plain", "forward", "backward"])
@in_launch
def test_a_resumed_run_is_bit_identical(name, tmp_path):
    def loop():
        config = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=1)
        limit = float(name != "backward")
        return Loop(STRATEGIES[name], True, limit, tiny_model(dropout=0.1).train(), project_config=config)

    first = loop()
    for _ in range(2):
        first.run(1)
        first.accelerator.save_state()
        barrier()
    expected, second = first.run(1), loop()
    second.accelerator.load_state()
    second.run(1).assert_close(expected, 0)


@in_launch
def second_epoch(strategy, folder, saves):
    # One scheduler step per update, whatever the number of ranks; and no mean over unequal token counts.
    loop = Loop(strategy, adam=True, step_scheduler_with_optimizer=False)
    for example in loop.loader.dataset:
        example["labels"] = example["input_ids"]
    if saves:
        loop.run(1)
        loop.accelerator.save_state(folder)
    else:
        loop.accelerator.load_state(folder)
    return loop.run(1)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")  # It steps with each micro-batch.
def test_checkpoints_pass_between_world_sizes_and_the_stock_accelerator(tmp_path):
    expected, _ = run(2, partial(second_epoch, STOCK, tmp_path / "stock", saves=True))
    run(2, partial(second_epoch, FORWARD, tmp_path / "ours", saves=True))
    results = [second_epoch(FORWARD, tmp_path / "ours", saves=False)]
    for strategy, source in [(FORWARD, "stock"), (STOCK, "ours")]:
        results += run(2, partial(second_epoch, strategy, tmp_path / source, saves=False))
    for result in results:
        result.assert_close(expected, keys=["grad_norm", "lr"])


@on_ranks(2)
@in_launch
def test_a_save_inside_a_window_changes_nothing(tmp_path):
    for name in ("stage 1", "forward", "backward"):
        loop = Loop(STRATEGIES[name], max_norm=0)
        # Between forward and backward of every micro-batch.
        loop.plain.register_forward_hook(lambda *_, save=loop.accelerator.save_state: save(tmp_path) and None)
        loop.run(1).assert_close(Loop(STRATEGIES[name], max_norm=0).run(1), 0)


@on_ranks(2)
@pytest.mark.parametrize("name", ["stage 1", "forward"])
@in_launch
def test_the_main_process_alone_saves_the_whole_state(name, tmp_path):
    first, second = (Loop(STRATEGIES[name], True) for _ in range(2))
    first.run(1)
    if first.accelerator.is_main_process:
        first.accelerator.save_state(tmp_path)
    expected = first.run(1)  # The other rank has gone ahead meanwhile.
    state = torch.load(tmp_path / "optimizer.bin", weights_only=True)["state"]
    shapes = [param.shape for param in first.plain.parameters()]
    assert [entry["exp_avg"].shape for entry in state.values()] == shapes
    second.accelerator.load_state(tmp_path)
    second.run(1).assert_close(expected, 0)


def layers(count):
    torch.manual_seed(rank())  # prepare() has to make the ranks' weights equal.
    return [nn.Linear(4, 4) for _ in range(count)]


def sgd(*modules):
    return torch.optim.SGD(nn.ModuleList(modules).parameters(), lr=0.1, momentum=0.9)


@on_ranks(2)
@in_launch
def test_several_models_and_optimizers_prepared_one_by_one():
    def weights(strategy):
        ours, plain = accelerator(strategy, gradient_accumulation_steps=2), layers(3)
        optimizers = sgd(*plain[:2]), sgd(plain[2])
        models = [ours.prepare(model) for model in plain]
        optimizers = ours.prepare(*optimizers)
        for _ in range(4):
            with ours.accumulate(*models):
                ours.backward(nn.Sequential(*models)(torch.randn(3, 4)).square().sum())
                if ours.sync_gradients:
                    ours.clip_grad_norm_(models[2].parameters(), 0.1)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        return [model.state_dict() for model in plain]

    torch.testing.assert_close(weights(FORWARD), weights(STOCK))


@on_ranks(2)
@in_launch
def test_a_model_without_an_optimizer_starts_from_the_first_ranks_weights():
    def weights(strategy):
        ours, (model, target, alone, own) = accelerator(strategy), layers(4)
        target.register_buffer("turned", torch.randn(2, 3).t())
        ours.prepare(model, target, sgd(model))
        ours.prepare_model(alone)
        ours.prepare_model(own, evaluation_mode=True)(torch.ones(4)).sum().backward()
        return [each.state_dict() for each in (model, target, alone, own)]

    torch.testing.assert_close(weights(FORWARD), weights(STOCK), atol=0, rtol=0)
    with pytest.raises(distopt.StrategyError, match="same model"):
        accelerator(FORWARD).prepare(nn.Linear(4, 1 + rank()))


@on_ranks(2)
@in_launch
def test_a_gradient_that_nothing_would_average_is_refused():
    ours, (model,) = accelerator({}), layers(1)
    for _ in range(2):  # The second time, the model has had an optimizer.
        ours.prepare(model)
        with pytest.raises(distopt.DistoptError, match="Linear whose optimizer was not prepared"):
            model(torch.ones(4)).sum().backward()
        model.zero_grad()
        ours.prepare(sgd(model))
        model(torch.full((4,), float(rank()))).sum().backward()
        assert model.weight.grad.eq(0.5).all()
        ours.free_memory()


@on_ranks(2)
@in_launch
@pytest.mark.parametrize("strategy", [FAST, OVERLAP], ids=["fast", "into backward"])
def test_accumulation_may_begin_late(strategy):
    def weights(strategy):
        ours, (plain,) = accelerator(strategy), layers(1)
        model, optimizer = ours.prepare(plain, sgd(plain))
        for batch in range(9):
            ours.gradient_accumulation_steps = 1 if batch < 3 else 3
            with ours.accumulate(model):
                ours.backward(model(torch.randn(3, 4)).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return plain.state_dict()

    torch.testing.assert_close(weights(strategy), weights(STOCK))


@on_ranks(2)
@in_launch
def test_a_backward_inside_no_sync_can_be_made_to_average():
    ours, (model,) = accelerator(STRATEGIES["stage 1"]), layers(1)
    ours.prepare(model, sgd(model))
    with ours.no_sync(model):
        with ours.trigger_sync_in_backward(model):
            ours.backward(model(torch.full((4,), float(rank()))).sum())
        assert model.weight.grad.eq(0.5).all()
        ours.backward(model(torch.full((4,), float(rank()))).sum())
        assert model.weight.grad.eq(0.5 + rank()).all()


@on_ranks(2)
@in_launch
def test_other_clipping_is_right_or_loud():
    def weight(strategy, clip):
        ours, (model,) = accelerator(strategy), layers(1)
        prepared, optimizer = ours.prepare(model, sgd(model))
        ours.backward(prepared(torch.randn(3, 4)).square().sum())
        clip(ours, model)
        optimizer.step()
        return model.state_dict()

    for clip in (
        lambda ours, model: ours.clip_grad_norm_([model.bias], 0.1),
        lambda ours, model: ours.clip_grad_norm_(model.parameters(), 0.1, norm_type=1),
        lambda ours, model: ours.clip_grad_value_(model.parameters(), 0.1),
    ):
        for strategy in (STRATEGIES["stage 1"], FORWARD):
            torch.testing.assert_close(weight(strategy, clip), weight(STOCK, clip))
    with pytest.raises(distopt.DistoptError, match="into: forward"):
        Loop(STRATEGIES["backward"]).run()


@on_ranks(2)
@in_launch
def test_what_prepare_cannot_serve_is_refused():
    ours, (model, other) = accelerator(FORWARD), layers(2)
    with pytest.raises(distopt.StrategyError, match="in no prepared model"):
        ours.prepare(model, sgd(model, other))
    first = ours.prepare(torch.optim.SGD([model.weight]))
    with pytest.raises(distopt.StrategyError, match="as one list"):
        ours.prepare(torch.optim.SGD([model.bias]))
    ours.free_memory()
    second = ours.prepare(sgd(model))
    with pytest.raises(distopt.DistoptError, match="closed"):
        first.step()
    second.step()
    accelerator(FORWARD).prepare(model, second)[1].step()
    with pytest.raises(distopt.StrategyError, match="under another strategy"):
        accelerator({}).prepare(model, second)
    with pytest.raises(distopt.DistoptError, match="even_batches"):
        ours.join_uneven_inputs([model])

    scaled, models = accelerator({"precision": {"loss_scale": 8}}), layers(2)
    scaled.prepare(*models, *map(sgd, models))
    with pytest.raises(distopt.StrategyError, match="as one list"):
        scaled.backward(models[0](torch.ones(4)).sum())


@on_ranks(2)
@in_launch
def test_contradictions_are_refused_with_the_remedy():
    hook = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.BF16)
    each_batch = GradientAccumulationPlugin(num_steps=2, sync_each_batch=True)
    for strategy, options, message in [
        ({"accumulate": {"steps": 4}}, {}, "set gradient_accumulation_steps=4"),
        ({"optimizer": {"name": "sgd"}}, {}, r"prepare\(\)"),
        ({"precision": {"loss_scale": 8}}, {"kwargs_handlers": [GradScalerKwargs()]}, "Move its options"),
        ({"overlap": True}, {"gradient_accumulation_plugin": each_batch}, "sync_each_batch"),
        ({}, {"kwargs_handlers": [hook]}, "reduce_dtype"),
        ({}, {"deepspeed_plugin": object()}, "DeepSpeed is on"),
        ({}, {"fsdp_plugin": object()}, "FSDP is on.*`zero3`"),
        ({"experts": {"match": "*", "ranks": 2}}, {}, "first rank's experts.*large-models.md"),
    ]:
        with pytest.raises(distopt.StrategyError, match=message):
            accelerator(strategy, **options)
    if TRANSFORMERS_4:  # The accelerate of that time joins CPU ranks without being asked.
        assert accelerator({}, cpu=False).num_processes == 2
    elif not torch.accelerator.is_available():
        with pytest.raises(distopt.StrategyError, match="cpu=True"):
            accelerator({}, cpu=False)
    model = torch.nn.Linear(2, 2)
    parallelize_module(model, mesh(2), ColwiseParallel())
    with pytest.raises(distopt.StrategyError, match=r"has split the model.*large-models.md"):
        accelerator({}).prepare(model, torch.optim.SGD(model.parameters()))
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"  # As `accelerate launch` passes on its config.
    with pytest.raises(distopt.StrategyError, match="accelerate config"):
        accelerator({})


@on_ranks(2)
@in_launch
def test_errors_name_the_call_that_the_user_has_made():
    def by_prepare(model):
        return accelerator({}).prepare(model, torch.optim.SGD(model.parameters()))[1]

    def by_wrap(model):
        return distopt.wrap(model, torch.optim.SGD(model.parameters()))

    for start, call in (by_prepare, r"accelerator\.prepare"), (by_wrap, "wrap"):
        optimizer = start(model := nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        model.double()
        with pytest.raises(distopt.DistoptError, match=rf"before {call}\(\)"):
            optimizer.step()
