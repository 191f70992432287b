"""The examples of docs/huggingface.md, and through them the two scripts under launch/."""

import re

import torch
from transformers import LlamaForCausalLM, Seq2SeqTrainingArguments

from tests.docs.examples import runs
from tests.integrations.huggingface import barrier, examples, in_launch, tiny_model, weights_of
from tests.ranks import on_ranks

PAGE = "docs/huggingface.md"


@runs(PAGE, commands="launch/train_hf_trainer.py")
def test_the_scripts_learn(commands, tmp_path):
    output = commands.shell(tmp_path, replace={"--steps 300": "--steps 20"})
    # Guessing among some 90 characters gives 4.5.
    assert float(re.search(r"'eval_loss': '?([\d.]+)", output)[1]) < 3.3
    first, last = map(float, re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE))
    assert first > 4 and last < 3.3
    assert (tmp_path / "checkpoints/hf_trainer/model.safetensors").is_file()
    assert torch.load(tmp_path / "checkpoints/accelerate/optimizer.bin")["state"][0]["step"] == 20


@on_ranks(2)
@runs(PAGE, code="trainer.train()")
@in_launch
def test_the_trainer(code, tmp_path):
    trainer = code.python(tmp_path, model=tiny_model(), dataset=examples())["trainer"]
    barrier()
    assert trainer.optimizer.optimizer.last_step.update_count == trainer.state.global_step == 3
    saved = LlamaForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(weights_of(saved), weights_of(trainer.model.cpu()), atol=0, rtol=0)


@on_ranks(2)
@runs(PAGE, code="Seq2SeqTrainer")
@in_launch
def test_another_subclass(code, tmp_path):
    cls = code.python(tmp_path)["ShardedSeq2SeqTrainer"]
    arguments = Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, max_steps=2, save_strategy="no")
    trainer = cls(tiny_model(), arguments, train_dataset=examples(), strategy={"sharded": True})
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    assert optimizer.last_step.update_count == 2
    assert max(optimizer.plan.state_bytes) < optimizer.plan.unsharded_state_bytes


@on_ranks(2)
@runs(PAGE, code="accelerator.accumulate")
@in_launch
def test_the_accelerate_loop(code, tmp_path):
    model = tiny_model()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    loader = torch.utils.data.DataLoader(examples(), batch_size=2)
    code.python(tmp_path, model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
    barrier()
    state = torch.load(tmp_path / "state/optimizer.bin")["state"][0]
    assert state["step"] == 3 and state["exp_avg"].abs().sum() > 0
