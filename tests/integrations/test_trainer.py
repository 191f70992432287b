"""`DistoptTrainer` against the stock Trainer under DDP."""

import json
import os
from functools import partial

import pytest
import torch
from torch import nn
from transformers import LlamaForCausalLM, TrainerCallback, TrainingArguments

import distopt
from distopt.integrations.transformers import DistoptTrainer
from tests.integrations.huggingface import (
    CHECKPOINTING,
    CLIPPING,
    FORWARD,
    STOCK,
    STRATEGIES,
    TRANSFORMERS_4,
    Result,
    barrier,
    fp16_on_cpu,
    in_launch,
    stock_run,
    tiny_model,
    train,
    trainer,
    weights_of,
)
from tests.optim.muon_formula import AsOne
from tests.ranks import each_real_device, on_ranks, on_real_devices, rank, run

ADAM = {"optim": "adamw_torch_fused", "learning_rate": 0.01}
SAVING = {"save_strategy": "steps", "save_steps": 2}
CLIPPED = {"eval_strategy": "steps", "eval_steps": 3, "max_grad_norm": 1.2}


@on_real_devices(2)
@pytest.mark.parametrize(
    ("names", "options", "tolerance"),
    [
        (CLIPPING, {}, 2e-6),
        (["stage 2"], {"bf16": True}, 2e-4),
        (["forward"], {"average_tokens_across_devices": False, CHECKPOINTING: True}, 2e-6),
    ],
    ids=["sgd", "bf16", "own tokens, checkpointing"],
)
@in_launch
def test_it_clips_accumulates_schedules_and_logs_as_under_ddp(names, options, tolerance, tmp_path):
    expected = stock_run(**CLIPPED, **options)
    assert len(expected.logs["grad_norm"]) == 6 and max(expected.logs["grad_norm"]) > 1.2
    for name in names:
        train(trainer(tmp_path, STRATEGIES[name], **CLIPPED, **options)).assert_close(expected, tolerance)


@on_ranks(2)
@in_launch
def test_ddp_broadcast_buffers_false_leaves_each_ranks_buffers_alone(tmp_path):
    results = []
    for strategy in (STOCK, FORWARD):
        model = tiny_model()
        model.model.rotary_emb.inv_freq *= (
            1 + rank()
        )  # As dynamic RoPE does, by the length of a rank's batch.
        own = model.model.rotary_emb.inv_freq.clone()
        results.append(train(trainer(tmp_path, strategy, model, ddp_broadcast_buffers=False)))
        assert torch.equal(model.model.rotary_emb.inv_freq, own)
    results[1].assert_close(results[0], 2e-6)


@in_launch
def without_clipping(folder):
    expected = train(trainer(folder, STOCK, max_grad_norm=0))
    train(trainer(folder, FORWARD, max_grad_norm=0)).assert_close(expected, 2e-6)
    for name in ("fast", "backward"):
        train(trainer(folder, STRATEGIES[name], max_grad_norm=0)).assert_close(expected, 2e-6)
    result = train(trainer(folder, STRATEGIES["backward"] | {"monitor": False}, max_grad_norm=0))
    result.assert_close(expected, 2e-6, keys=["loss", "learning_rate"])
    assert result.logs["grad_norm"] == []


@pytest.mark.slow
def test_without_clipping_in_one_process_and_on_two_ranks(tmp_path):
    without_clipping(tmp_path)
    run(2, partial(without_clipping, tmp_path))


@on_ranks(2)
@in_launch
def test_the_strategy_can_do_the_clipping(tmp_path):
    for limit in (0, 1.2):
        ours = trainer(tmp_path, FORWARD | {"clip": {"max_norm": 1.2}}, **CLIPPED | {"max_grad_norm": limit})
        # Transformers 4 logs the norm only if the Trainer clips.
        keys = ["loss", "eval_loss"] if TRANSFORMERS_4 and not limit else None
        train(ours).assert_close(stock_run(**CLIPPED), 2e-6, keys)


@on_ranks(2)
@in_launch
def test_stage_2_holds_no_gradient_between_micro_batches(tmp_path):
    held = []

    class Look(TrainerCallback):
        def on_substep_end(self, args, state, control, model, **_):
            held.extend(
                param.grad.source.number in param.grad.source.ledger.unreduced for param in model.parameters()
            )

    ours = trainer(tmp_path, STRATEGIES["stage 2"], init={"callbacks": [Look]}, max_steps=2)
    train(ours)
    assert held and not any(held) and ours.model_wrapped is ours.model


@pytest.mark.slow
@on_real_devices(2)
@in_launch
def test_fp16_skips_and_resumes_as_the_grad_scaler_does(tmp_path):
    options, scale = {"fp16": True, **SAVING}, 2.0**18
    scaled = FORWARD | {"precision": {"loss_scale": {"init": scale}}}
    with fp16_on_cpu(init_scale=scale):
        stock = trainer(tmp_path / "stock", STOCK, **options)
        expected = train(stock)
        assert 0 < stock.lr_scheduler.last_epoch < 6  # Some updates overflowed.
        for index, strategy in enumerate((STRATEGIES["stage 1"], FORWARD, scaled)):
            result = train(trainer(tmp_path / f"{index}", strategy, **options))
            result.assert_close(expected, 5e-4, keys=["loss", "learning_rate"])
            resumed = train(trainer(tmp_path, strategy, **options), tmp_path / f"{index}/checkpoint-2")
            resumed.assert_close(result, 0, keys=["loss", "learning_rate"])
        switched = train(trainer(tmp_path, scaled, **options), tmp_path / "stock/checkpoint-4")
        stayed = train(trainer(tmp_path, STOCK, **options), tmp_path / "stock/checkpoint-4")
        assert switched.logs["loss"][4] == pytest.approx(stayed.logs["loss"][4], abs=1e-5)
        with pytest.raises(distopt.StrategyError, match=r"GradScaler.*into: auto"):
            trainer(tmp_path, STRATEGIES["backward"], **options)


@on_real_devices(2)
@pytest.mark.parametrize("name", ["plain", "backward", "masters", "adafactor"])
@in_launch
def test_a_resumed_run_is_bit_identical(name, tmp_path):
    strategy, dtype = STRATEGIES.get(name, FORWARD), torch.float32
    options = ADAM | SAVING | {"max_grad_norm": float(name != "backward")}
    if name == "masters":
        strategy, dtype = strategy | {"precision": True}, torch.bfloat16
    if name == "adafactor":
        options["optim"] = name
    whole = train(trainer(tmp_path, strategy, tiny_model(0.1, dtype), **options))
    again = trainer(tmp_path / "again", strategy, tiny_model(0.1, dtype), **options)
    train(again, tmp_path / "checkpoint-2").assert_close(whole, 0)


@in_launch
def saved_by(strategy, folder, checkpoint=None):
    return train(trainer(folder, strategy, **ADAM, **SAVING), checkpoint)


@pytest.mark.slow
@each_real_device
def test_checkpoints_pass_between_world_sizes_and_the_stock_trainer(on, tmp_path):
    expected, _ = run(2, partial(saved_by, STOCK, tmp_path / "stock"), on=on)
    run(2, partial(saved_by, FORWARD, tmp_path / "ours"), on=on)
    # The stock Trainer of transformers 4 repeats its run only from the first epoch, and on one CPU rank.
    step, stock_ranks = (2, 1) if TRANSFORMERS_4 else (4, 2)
    if TRANSFORMERS_4:  # It would take each rank's batch size from the checkpoint of two ranks.
        state = tmp_path / f"ours/checkpoint-{step}/trainer_state.json"
        state.write_text(json.dumps(json.loads(state.read_text()) | {"train_batch_size": 4}))
    for ranks, strategy, source in [(2, FORWARD, "stock"), (stock_ranks, STOCK, "ours")]:
        checkpoint = tmp_path / source / f"checkpoint-{step}"
        for result in run(ranks, partial(saved_by, strategy, tmp_path, checkpoint), on=on):
            result.assert_close(expected)
    saved_by(FORWARD, tmp_path, tmp_path / f"ours/checkpoint-{step}").assert_close(expected)


@on_real_devices(2)
@in_launch
def test_the_best_model_is_kept_loaded_and_saved(tmp_path):
    options = ADAM | SAVING | {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 2}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    stock = trainer(tmp_path / "stock", STOCK, **options)
    expected, ours = train(stock), trainer(tmp_path / "ours", FORWARD, **options)
    result = train(ours)
    result.assert_close(expected)
    assert ours.state.best_global_step == stock.state.best_global_step < 6

    def files(name):
        return sorted(path.relative_to(tmp_path / name) for path in (tmp_path / name).rglob("*"))

    assert files("ours") == files("stock")
    barrier()
    ours.save_model(tmp_path / "model")
    barrier()
    Result(weights_of(LlamaForCausalLM.from_pretrained(tmp_path / "model")), result.logs).assert_close(
        result, 0
    )
    assert ours.evaluate()["eval_loss"] == min(result.logs["eval_loss"])


@on_ranks(2)
@in_launch
def test_each_node_can_save_the_whole_state(tmp_path):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
    states = []
    for strategy in (STOCK, FORWARD):
        folder = tmp_path / f"node{rank()}"
        train(trainer(folder, strategy, **ADAM, **SAVING, max_steps=2, save_on_each_node=True))
        states.append(torch.load(folder / "checkpoint-2/optimizer.pt")["state"])
    torch.testing.assert_close(states[1], states[0])


class Bigrams(nn.Module):
    """Far quicker to trace than a transformer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.logits = nn.Sequential(nn.Embedding(23, 16), nn.Linear(16, 23))

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.cross_entropy(self.logits(input_ids[:, :-1]).mT, labels[:, 1:])}


@on_ranks(2)
@in_launch
def test_compiled_and_evaluated_first(tmp_path):
    expected = train(trainer(tmp_path, STOCK, Bigrams()))
    ours = trainer(tmp_path, FORWARD, Bigrams(), torch_compile_backend="eager")
    assert ours.evaluate()["eval_loss"] > 0
    train(ours).assert_close(expected, 2e-6)
    assert ours.model_wrapped._orig_mod is ours.model


@on_real_devices(2)
@in_launch
def test_training_again_with_the_same_trainer_and_with_another(tmp_path):
    def thrice(strategy):
        first = trainer(tmp_path, strategy, **ADAM, num_train_epochs=1)
        train(first)
        train(first)
        if strategy is STOCK:
            # The first DDP must go, and Accelerate builds no second one around a model that it has seen.
            model = tiny_model()
            model.load_state_dict(first.model.state_dict())
            return train(trainer(tmp_path, strategy, model, max_steps=2))
        return train(trainer(tmp_path, strategy, first.model, max_steps=2))

    thrice(FORWARD).assert_close(thrice(STOCK))


@pytest.mark.slow
@on_ranks(2)
@in_launch
def test_model_init_and_optimizers_of_ones_own(tmp_path):
    expected = train(trainer(tmp_path, STOCK, weight_decay=0))
    ours = trainer(tmp_path, FORWARD, init={"model_init": lambda: tiny_model()}, weight_decay=0)
    for _ in range(2):
        train(ours).assert_close(expected, 2e-6)
    model = tiny_model()
    halves = [torch.optim.SGD(list(model.parameters())[start::2], lr=0.1) for start in (0, 1)]
    ours = trainer(tmp_path, FORWARD, model, init={"optimizers": (halves, None)})
    if TRANSFORMERS_4:
        with pytest.raises(distopt.StrategyError, match="single optimizer, or upgrade"):
            train(ours)
    else:
        train(ours).assert_close(expected, 2e-6)


@on_ranks(2)
@in_launch
def test_contradictions_are_refused_with_the_remedy(tmp_path):
    for strategy, options, message in [
        ({"overlap": True}, {}, r"into: auto.*max_grad_norm=0"),
        ({"ranks": {1: {"overlap": True}}}, {}, r"overlap on rank 1.*max_grad_norm=0"),
        ({"clip": {"max_norm": 2}}, {}, r"set max_grad_norm=2\.0"),
        ({"accumulate": {"steps": 4}}, {}, "set gradient_accumulation_steps=4"),
        ({"optimizer": {"name": "sgd"}}, {}, "TrainingArguments"),
        ({"local_sgd": {"steps": 2}}, {}, r"distopt\.wrap"),
        *(
            []
            if TRANSFORMERS_4
            else [({"overlap": True}, {"enable_jit_checkpoint": True, "max_grad_norm": 0}, "save_steps")]
        ),
        ({}, {"optim": "lomo"}, "Choose another"),
        ({}, {"optim": "galore_adamw_layerwise"}, "Choose another"),
        ({}, {"fsdp": True}, "FSDP is on"),
    ]:
        with pytest.raises(distopt.StrategyError, match=message):
            trainer(tmp_path, strategy, **options)
    arguments = TrainingArguments(str(tmp_path), use_cpu=True)
    arguments.deepspeed = "zero.json"  # The constructor would start DeepSpeed.
    with pytest.raises(distopt.StrategyError, match="DeepSpeed is on"):
        DistoptTrainer(tiny_model(), arguments)


@on_real_devices(2)
@in_launch
def test_muon_comes_from_the_strategy_and_resumes(tmp_path):
    model, strategy = tiny_model(), FORWARD | {"optimizer": {"name": "muon", "ns_dtype": "fp64"}}
    hidden = [p for p in model.model.layers.parameters() if p.ndim == 2]
    gains = {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0}
    plain = AsOne(
        distopt.optim.Muon(hidden, lr=0.01, ns_dtype=torch.float64),
        torch.optim.AdamW([{"params": [model.lm_head.weight]}, gains], lr=0.01, eps=1e-4, weight_decay=0.1),
    )
    options = {"learning_rate": 0.01, "adam_epsilon": 1e-4}
    expected = train(trainer(tmp_path, STOCK, model, {"optimizers": (plain, None)}, **options))
    first = train(trainer(tmp_path, strategy, **options, **SAVING))
    first.assert_close(expected, 1e-4)
    train(trainer(tmp_path, strategy, **options, **SAVING), tmp_path / "checkpoint-2").assert_close(
        first, 1e-6
    )
    with pytest.raises(distopt.StrategyError, match="given an optimizer as well"):
        train(trainer(tmp_path, strategy, model, {"optimizers": (plain, None)}))
