"""The examples of docs/frameworks.md, and the two scripts under launch/."""

import os
import re
import runpy
from unittest import mock

import pytest
import torch
from transformers import LlamaForCausalLM, Seq2SeqTrainingArguments

from tests.docs.examples import runs
from tests.integrations.huggingface import (
    barrier,
    examples,
    forget_accelerators,
    in_launch,
    tiny_model,
    weights_of,
)
from tests.launch.commands import ROOT
from tests.ranks import on_ranks

PAGE = "docs/frameworks.md"


@pytest.mark.slow
@runs(PAGE, commands="launch/train_accelerate.py")
def test_the_accelerate_script_learns_under_torchrun(commands, tmp_path):
    # Fresh ranks take long to import transformers, so the next test runs that script in the pool.
    trainer = "torchrun --standalone --nproc-per-node 2 launch/train_hf_trainer.py --steps 300\n"
    output = commands.shell(tmp_path, replace={trainer: "", "--steps 300": "--steps 20"})
    first, last = map(float, re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE))
    assert first > 4 and last < 3.3  # Guessing among some 90 characters gives 4.5.


@pytest.mark.slow
@on_ranks(2)
@in_launch
def test_the_scripts_resume(tmp_path):
    def script(name, steps, out):
        forget_accelerators()
        with mock.patch("sys.argv", [name, f"--steps={steps}", f"--root={tmp_path / out}"]):
            names = runpy.run_path(str(ROOT / "launch" / name))
        barrier()
        return names

    os.environ["FORK_LAUNCHED"] = "1"  # So end_training() leaves the pool's process group alone.
    script("train_hf_trainer.py", 10, "trainer")
    first, *_, totals, evaluation = script("train_hf_trainer.py", 15, "trainer")["trainer"].state.log_history
    assert first["loss"] > 4 and totals["train_loss"] < 3.4 and evaluation["eval_loss"] < 3.4
    script("train_accelerate.py", 1, "parts")
    resumed, whole = (script("train_accelerate.py", 2, out)["model"] for out in ("parts", "whole"))
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), atol=0, rtol=0)


@on_ranks(2)
@runs(PAGE, code="trainer.save_model()")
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
