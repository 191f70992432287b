"""TRL's trainers with LoRA and `DistoptTrainer` mixed in, against the same trainers under DDP.

TRL takes seconds to import, so only the ranks do that, in the slow tier.
"""

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import distopt
from distopt.integrations.transformers import DistoptTrainer
from tests.docs.examples import runs
from tests.integrations.huggingface import (
    STRATEGIES,
    ZERO3,
    barrier,
    examples,
    in_launch,
    tiny_model,
    train,
    weights_of,
    with_buckets,
)
from tests.ranks import on_ranks, on_real_devices, on_the_cpu, rank
from tests.runtime.oracle import everyones

pytestmark = pytest.mark.slow


def tokenizer():
    """Each of the tiny model's tokens is its number, written out."""
    words = Tokenizer(models.WordLevel({str(number): number for number in range(23)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")


def dataset(**columns):
    """Each column is a slice of the examples' tokens, as text."""
    import datasets

    datasets.disable_progress_bars()
    rows = [example["input_ids"].tolist() for example in examples()]
    return datasets.Dataset.from_dict(
        {
            name: ["".join(f"{token} " for token in row[part]) for row in rows]
            for name, part in columns.items()
        }
    )


@on_real_devices(2)
@pytest.mark.parametrize(
    ("kind", "columns"),
    [
        ("SFT", {"text": slice(8)}),
        ("DPO", {"prompt": slice(2), "chosen": slice(2, 5), "rejected": slice(5, 8)}),
    ],
    ids=["sft", "dpo"],
)
@in_launch
def test_it_trains_the_same_adapters(kind, columns, tmp_path):
    import peft
    import trl

    stock = getattr(trl, f"{kind}Trainer")

    class Mixed(DistoptTrainer, stock):
        pass

    def build(cls, **own):
        arguments = getattr(trl, f"{kind}Config")(
            str(tmp_path),
            use_cpu=on_the_cpu(),
            bf16=False,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0.01,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        adapters = peft.LoraConfig(r=2, lora_alpha=32, target_modules="all-linear")
        parts = {
            "train_dataset": dataset(**columns),
            "processing_class": tokenizer(),
            "peft_config": adapters,
        }
        return cls(model=tiny_model(layers=2), args=arguments, **parts, **own)

    reference = build(stock)
    before, expected = weights_of(reference.model), train(reference)
    moved = {name for name, value in before.items() if (value - expected.weights[name]).abs().max() > 1e-4}
    assert moved and all("lora_" in name for name in moved)
    assert len(expected.logs["loss"]) == 6 and max(expected.logs["grad_norm"]) > 0.01
    for strategy in ({}, STRATEGIES["fast"], ZERO3):
        ours = build(Mixed, **with_buckets(strategy))
        train(ours).assert_close(expected, 2e-6)
        assert ours.optimizer.optimizer.last_step.update_count == 6
    with_muon = build(
        Mixed, strategy=distopt.Strategy("muon").to_dict() | {"optimizer": {"name": "muon", "lr": 0.01}}
    )
    after = train(with_muon).weights
    assert {name for name, value in before.items() if not torch.equal(value, after[name])} >= moved
    assert "Muon takes" in str(with_muon.optimizer.optimizer.plan)


def long_answers(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


@on_real_devices(2)
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
@in_launch
def test_all_weights_train_under_stage_3_beside_a_reference_model(kind, tmp_path):
    import trl

    stock, source = getattr(trl, f"{kind}Trainer"), everyones(tmp_path)[0] / "model"
    if not rank():
        tiny_model(layers=2).save_pretrained(source)
    barrier()
    columns, options, parts = {"text": slice(8)}, {}, {}
    if kind == "DPO":
        columns = {"prompt": slice(2), "chosen": slice(2, 5), "rejected": slice(5, 8)}
        options = {"sync_ref_model": True, "ref_model_sync_steps": 1}
    elif kind == "GRPO":  # The answers end at different lengths.
        columns, parts = {"prompt": slice(3)}, {"reward_funcs": long_answers}
        options = {"num_generations": 2, "max_completion_length": 12, "beta": 0.1}

    def trained(cls, **own):
        common = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3}
        common |= {
            "use_cpu": on_the_cpu(),
            "bf16": False,
            "optim": "sgd",
            "learning_rate": 0.1,
            "logging_steps": 1,
        }
        arguments = getattr(trl, f"{kind}Config")(
            str(tmp_path), save_strategy="no", disable_tqdm=True, **common, **options
        )
        data = {"train_dataset": dataset(**columns), "processing_class": tokenizer()}
        return train(cls(model=str(source), args=arguments, **data, **parts, **own))

    expected = trained(stock)
    assert max(expected.logs["grad_norm"]) > 0.01
    trained(type("Mixed", (DistoptTrainer, stock), {}), strategy="zero3").assert_close(expected)


@on_ranks(2)
@runs("docs/frameworks.md", code="ShardedSFTTrainer")
@in_launch
def test_the_example(code, tmp_path):
    names = code.python(tmp_path, model=tiny_model(), dataset=dataset(text=slice(8)), tokenizer=tokenizer())
    optimizer = names["trainer"].optimizer.optimizer
    assert optimizer.last_step.update_count == 6
    assert max(optimizer.plan.state_bytes) < optimizer.plan.unsharded_state_bytes
    learned = [value for name, value in weights_of(names["trainer"].model).items() if "lora_B" in name]
    assert learned and all(map(torch.any, learned))
