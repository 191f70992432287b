"""A tied Llama under `zero3` equals the stock run of the Trainer and Accelerate, and resumes elsewhere."""

import contextlib
import json
from functools import partial

import pytest
import torch
from accelerate import init_empty_weights
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import AutoModelForCausalLM

import distopt
from tests.integrations.huggingface import (
    CHECKPOINTING,
    STOCK,
    STRATEGIES,
    TRANSFORMERS_4,
    ZERO3,
    Loop,
    barrier,
    examples,
    in_launch,
    tiny_model,
    train,
    trainer,
    weights_of,
)
from tests.ranks import each_real_device, on_ranks, on_real_devices, rank, run, world
from tests.runtime.oracle import everyones
from tests.split.layouts import mesh

llama = partial(tiny_model, layers=2)
ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "adam_epsilon": 1e-4}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "max_grad_norm": 0.5}


def split_by_hand():
    model = llama()
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh(world()))
    return model


@on_real_devices(2)
@pytest.mark.parametrize("how", ["zero3", "recomputing", "by hand"])
@in_launch
def test_the_trainer_clips_accumulates_evaluates_and_saves_the_model(how, tmp_path):
    folder, options = everyones(tmp_path)[0], ADAM | EVALUATING | {CHECKPOINTING: how == "recomputing"}
    stock = trainer(folder, STOCK, llama(), **options)
    strategy, model = (STRATEGIES["fast"], split_by_hand()) if how == "by hand" else (ZERO3, llama())
    expected, ours = train(stock), trainer(folder, strategy, model, **options)
    ours.evaluate()
    train(ours).assert_close(expected)
    assert isinstance(model.model.layers[0], FSDPModule)
    ours.save_model(folder / "final")
    barrier()
    torch.testing.assert_close(
        weights_of(AutoModelForCausalLM.from_pretrained(folder / "final")), weights_of(model)
    )
    assert json.loads((folder / "final/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


@on_real_devices(2)
@in_launch
def test_ranks_may_generate_answers_of_different_lengths(tmp_path):
    expected = trainer(tmp_path, STOCK, llama())
    ours = trainer(tmp_path, ZERO3, llama())
    train(expected), train(ours)
    prompt = examples()[rank()]["input_ids"][None].to(ours.args.device)
    answers = [
        one.model.generate(prompt, max_new_tokens=2 + 3 * rank(), pad_token_id=0) for one in (ours, expected)
    ]
    assert torch.equal(*answers)


@in_launch
def saved_by(strategy, folder, checkpoint=None):
    options = ADAM | {"per_device_train_batch_size": 6 // world(), "gradient_accumulation_steps": 1}
    options |= {"save_strategy": "steps", "save_steps": 2, "num_train_epochs": 1}
    return train(trainer(folder, strategy, llama(), {"train_dataset": examples(24)}, **options), checkpoint)


@pytest.mark.slow
@each_real_device
def test_the_trainers_checkpoints_resume_on_other_ranks_and_under_other_strategies(on, tmp_path):
    expected, _ = run(2, partial(saved_by, STOCK, tmp_path / "stock"), on=on)
    run(2, partial(saved_by, ZERO3, tmp_path / "ours"), on=on)
    files = {path.name for path in (tmp_path / "ours/checkpoint-2").iterdir()}
    assert "distopt" in files and not files & {"optimizer.pt", "model.safetensors"}
    for ranks, strategy, source in [(3, ZERO3, "ours"), (2, STRATEGIES["fast"], "ours"), (2, ZERO3, "stock")]:
        checkpoint = tmp_path / source / "checkpoint-2"
        if TRANSFORMERS_4:  # It would take each rank's batch size from the checkpoint.
            state = checkpoint / "trainer_state.json"
            state.write_text(json.dumps(json.loads(state.read_text()) | {"train_batch_size": 6 // ranks}))
        for result in run(ranks, partial(saved_by, strategy, tmp_path / "again", checkpoint), on=on):
            result.assert_close(expected, keys=["learning_rate"])


@on_ranks(2)
@pytest.mark.slow
@pytest.mark.parametrize("only_the_model", [False, True])
@pytest.mark.parametrize("adapters", [False, True], ids=["full", "lora"])
@in_launch
def test_the_best_model_is_loaded_at_the_end(adapters, only_the_model, tmp_path):
    import peft

    def result(name, strategy):
        model, options = llama(), ADAM | EVALUATING | {"save_strategy": "steps", "save_steps": 2}
        if adapters:
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
        options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "learning_rate": 0.05}
        one = trainer(
            folder / name, strategy, model, save_only_model=only_the_model, label_names=["labels"], **options
        )
        outcome = train(one)
        assert one.state.best_global_step < 6
        one.save_model(folder / name)
        barrier()
        return outcome

    folder = everyones(tmp_path)[0]
    result("ours", ZERO3).assert_close(result("stock", STOCK), 2e-4)
    if adapters:
        saved = (peft.load_peft_weights(str(folder / name)) for name in ("ours", "stock"))
        torch.testing.assert_close(*saved, rtol=2e-4, atol=2e-4)


@on_real_devices(2)
@in_launch
def test_a_model_without_values_is_sharded_when_the_trainer_is_built_and_then_loaded(tmp_path):
    distopt.export(folder := everyones(tmp_path)[0], llama())
    with init_empty_weights():
        model = llama()
    model.tie_weights()
    ours = trainer(folder, ZERO3, model)
    distopt.load(folder, model)
    train(ours).assert_close(train(trainer(folder, STOCK, llama())))


@in_launch
def first_epoch(strategy, folder):
    loop = Loop(strategy, adam=True, model=llama())
    result = loop.run(1)
    loop.accelerator.save_state(folder)
    barrier()
    return result, loop.run(1)


@in_launch
def state_after_loading(strategy, folder):
    loop = Loop(strategy, adam=True, model=llama())
    loop.accelerator.load_state(folder)
    state = loop.optimizer.state_dict()["state"]
    moments = {number: entry["exp_avg"].to("cpu", copy=True) for number, entry in state.items()}
    loop.accelerator.save_model(loop.model, folder / "weights")
    whole = loop.accelerator.get_state_dict(loop.model)
    assert bool(whole) == (not rank() or strategy != ZERO3)
    return weights_of(loop.plain), moments, loop.run(1)


@pytest.mark.slow
@each_real_device
def test_accelerate_trains_saves_and_resumes(on, tmp_path):
    (middle, end), _ = run(2, partial(first_epoch, STOCK, tmp_path / "stock"), on=on)
    (ours, our_end), _ = run(2, partial(first_epoch, ZERO3, tmp_path / "ours"), on=on)
    ours.assert_close(middle, 1e-4), our_end.assert_close(end, 1e-4)
    assert not (tmp_path / "ours/optimizer.bin").exists()
    saved = torch.load(tmp_path / "stock/optimizer.bin", "cpu")["state"]
    for ranks, strategy, source in [(3, ZERO3, "ours"), (2, {}, "ours"), (2, ZERO3, "stock")]:
        weights, moments, result = run(
            ranks, partial(state_after_loading, strategy, tmp_path / source), on=on
        )[0]
        expected = middle.weights, {number: entry["exp_avg"] for number, entry in saved.items()}
        torch.testing.assert_close((weights, moments), expected, rtol=1e-4, atol=1e-4)
        if ranks == 2:
            result.assert_close(end, 1e-4)


@on_ranks(2)
@pytest.mark.parametrize("order", [(ZERO3, {}), ({}, ZERO3)], ids=["sharded first", "whole first"])
@in_launch
def test_the_newest_state_in_a_folder_wins_whatever_its_form_and_a_teacher_comes_along(order, tmp_path):
    def started(strategy, epochs):
        loop = Loop(strategy, adam=True, model=llama())
        teacher = loop.accelerator.prepare(tiny_model().requires_grad_(False))
        for param in teacher.parameters():
            param.data.fill_(epochs)
        loop.run(epochs)
        return loop, teacher

    folder = everyones(tmp_path)[0]
    for epochs, strategy in enumerate(order, 1):
        loop, teacher = started(strategy, epochs)
        loop.accelerator.save_state(folder)
        barrier()
    expected = weights_of(loop.plain), weights_of(teacher)
    loop, teacher = started(order[0], 0)
    loop.accelerator.load_state(folder)
    torch.testing.assert_close((weights_of(loop.plain), weights_of(teacher)), expected, rtol=0, atol=0)


@on_ranks(2)
@in_launch
def test_a_trainers_checkpoint_keeps_nothing_of_an_earlier_run_in_its_folder(tmp_path):
    folder = everyones(tmp_path)[0]
    for strategy in ({}, ZERO3, {}):
        train(trainer(folder, strategy, llama(), save_strategy="steps", save_steps=2, max_steps=2))
        barrier()
        files = {path.name for path in (folder / "checkpoint-2").iterdir()}
        expected = {"distopt"} if strategy else {"optimizer.pt", "model.safetensors"}
        assert files & {"distopt", "optimizer.pt", "model.safetensors"} == expected
        barrier()


@on_real_devices(2)
@in_launch
def test_all_ranks_shard_at_once_if_only_the_first_has_values(tmp_path):
    with init_empty_weights() if rank() else contextlib.nullcontext():
        model = llama()
    model.tie_weights()
    ours = trainer(tmp_path, ZERO3, model)
    assert isinstance(model, FSDPModule)
    train(ours).assert_close(train(trainer(tmp_path, STOCK, llama())))


@on_real_devices(2)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@in_launch
def test_an_adapter_is_saved_with_the_embeddings_that_peft_wants(tmp_path):
    import peft

    folder = everyones(tmp_path)[0]
    for name, strategy in ("stock", STOCK), ("ours", ZERO3):
        model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"]))
        train(one := trainer(folder / name, strategy, model, max_steps=1, label_names=["labels"]))
        one.save_model(folder / name)
        barrier()
    ours, stock = (peft.load_peft_weights(str(folder / name)) for name in ("ours", "stock"))
    assert any("base_layer" in name for name in stock)
    torch.testing.assert_close(ours, stock, rtol=2e-4, atol=2e-4)
