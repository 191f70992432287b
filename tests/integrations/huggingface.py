"""A tiny language model, its data, and a run of it under the Trainer or Accelerate, stock or ours."""

import contextlib
import functools
import gc
import os
import tempfile
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments

from distopt.integrations.accelerate import DistoptAccelerator
from distopt.integrations.transformers import DistoptTrainer
from tests.places import own_device
from tests.ranks import on_the_cpu, rank, ranks_per_host, world
from tests.split.layouts import whole

STOCK = None  # In place of a strategy: the framework's own DDP.
SMALL_BUCKETS = {"bucket_mb": 0.004}
STRATEGIES = {
    "plain": {},
    "stage 1": {"sharded": True},
    "stage 2": {"sharded": {"stage": 2}},
    "forward": {"sharded": {"stage": 2}, "overlap": {"into": "forward"}},
    "fast": {"sharded": {"stage": 2}, "overlap": {"into": "auto"}},
    "backward": {"sharded": {"stage": 2}, "overlap": True},
}
CLIPPING = [name for name in STRATEGIES if name != "backward"]
FORWARD, ZERO3 = STRATEGIES["forward"], {"sharded": {"stage": 3}}
# test_releases.py runs these tests with the oldest supported releases too.
TRANSFORMERS_4 = transformers.__version__.startswith("4.")
CHECKPOINTING = (
    "activation_checkpointing"
    if hasattr(TrainingArguments, "activation_checkpointing")
    else "gradient_checkpointing"
)

# Each train() collects garbage, which would take longer than the training with transformers to scan.
gc.collect()
gc.freeze()


@contextlib.contextmanager
def launched():
    """Shows a pool's worker as a rank under torchrun, or this process as a lone one. Leaves no trace."""
    variables = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    if world() > 1:
        variables |= {"RANK": str(rank()), "LOCAL_RANK": str(rank() % ranks_per_host())}
        variables |= {"WORLD_SIZE": str(world()), "LOCAL_WORLD_SIZE": str(ranks_per_host())}
    # Where DeepSpeed is installed, Accelerate imports it just to unwrap a model, which takes seconds.
    no_deepspeed = mock.patch("accelerate.utils.other.is_deepspeed_available", lambda: False)
    with mock.patch.dict(os.environ, variables), no_deepspeed:
        try:
            yield
        finally:
            forget_accelerators()


def in_launch(body):
    """`launched` around the body of a test. Unlike the context as a decorator, this can be pickled."""

    @functools.wraps(body)
    def test(*args, **kwargs):
        with launched():
            return body(*args, **kwargs)

    return test


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextlib.contextmanager
def fp16_on_cpu(**options):
    """Accelerate turns on fp16 autocast and a GradScaler only on an accelerator. This does so on the CPU."""
    original = Accelerator.__init__

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.native_amp, self.scaler = True, torch.amp.GradScaler(own_device().type, **options)

    with mock.patch.object(Accelerator, "__init__", init):
        yield


def barrier():
    if world() > 1:
        dist.barrier()


def tiny_model(dropout=0.0, dtype=torch.float32, layers=1):
    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(
        **sizes, num_hidden_layers=layers, attention_dropout=dropout, tie_word_embeddings=True
    )
    return LlamaForCausalLM(config).to(dtype)


def examples(count=20, seed=0):
    """They have from 1 to 7 labelled tokens. On two ranks, 20 are five batches of two each."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(23, (count, 8), generator=generator)
    lengths = torch.randint(2, 9, (count, 1), generator=generator)
    labels = rows.masked_fill(torch.arange(8) >= lengths, -100)
    return [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]


@dataclass
class Result:
    weights: dict
    logs: dict

    def assert_close(self, expected, tolerance=2e-5, keys=None):
        torch.testing.assert_close(self.weights, expected.weights, atol=tolerance, rtol=tolerance)
        keys = keys or expected.logs
        if "loss" in keys:  # Before rounding adds up, this tells one precision from another.
            torch.testing.assert_close(self.logs["loss"][0], expected.logs["loss"][0], atol=1e-6, rtol=0)
        for key in keys:
            torch.testing.assert_close(
                self.logs[key], expected.logs[key], atol=tolerance, rtol=10 * tolerance
            )


def weights_of(model):
    return {name: whole(value).to("cpu", copy=True) for name, value in model.state_dict().items()}


def with_buckets(strategy):
    return {"strategy": SMALL_BUCKETS | strategy}


def trainer(folder, strategy, model=None, init=None, cls=DistoptTrainer, **options):
    """Two epochs of five batches in windows of two, so each ends with a short window."""
    defaults = {
        "use_cpu": on_the_cpu(),
        "data_seed": 0,
        "per_device_train_batch_size": 4 // world(),
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "weight_decay": 0.1,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    arguments = TrainingArguments(str(folder), **defaults | options)
    parts = {"train_dataset": examples(), "eval_dataset": examples(4, seed=1), **(init or {})}
    if "model_init" not in parts:
        parts["model"] = model or tiny_model()
    cls, own = (Trainer, {}) if strategy is STOCK else (cls, with_buckets(strategy))
    result = cls(args=arguments, **parts, **own)
    result.remove_callback(PrinterCallback)
    return result


def train(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    barrier()
    history = trainer.state.log_history
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    logs = {key: [entry[key] for entry in history if key in entry] for key in keys}
    return Result(weights_of(trainer.model), logs)


@functools.cache
def stock_run(**options):
    """What the stock Trainer makes of these arguments. Each worker finds out once."""
    with tempfile.TemporaryDirectory() as folder:
        return train(trainer(folder, STOCK, **options))


def accelerator(strategy, **options):
    forget_accelerators()
    options = {"cpu": on_the_cpu()} | options
    return (
        Accelerator(**options)
        if strategy is STOCK
        else DistoptAccelerator(**options, **with_buckets(strategy))
    )


class Loop:
    """The usual loop of an Accelerate script, on the Trainer's data and windows."""

    def __init__(self, strategy, adam=False, max_norm=1.0, model=None, **options):
        self.accelerator = accelerator(strategy, **{"gradient_accumulation_steps": 2} | options)
        self.plain, self.max_norm = model or tiny_model(), max_norm
        params = self.plain.parameters()
        optimizer = torch.optim.AdamW(params, 0.01) if adam else torch.optim.SGD(params, 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        loader = torch.utils.data.DataLoader(examples(), batch_size=4 // world())
        self.optimizer, self.model, self.loader, self.scheduler = self.accelerator.prepare(
            optimizer, self.plain, loader, scheduler
        )

    def run(self, epochs=2):
        accelerator, logs = self.accelerator, {"loss": [], "grad_norm": [], "lr": [], "skipped": []}
        for _ in range(epochs):
            for batch in self.loader:
                with accelerator.accumulate(self.model):
                    loss = self.model(**batch).loss
                    accelerator.backward(loss)
                    if accelerator.sync_gradients and self.max_norm:
                        norm = accelerator.clip_grad_norm_(self.model.parameters(), self.max_norm)
                        logs["grad_norm"].append(norm.nan_to_num(-1, -1).item())
                    self.optimizer.step()
                    self.scheduler.step()
                    self.optimizer.zero_grad()
                logs["loss"].append(loss.item())
                logs["lr"].append(self.scheduler.get_last_lr()[0])
                logs["skipped"].append(float(accelerator.optimizer_step_was_skipped))
        return Result(weights_of(self.plain), logs)
