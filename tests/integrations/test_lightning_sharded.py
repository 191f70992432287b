"""A tied Llama under `zero3` equals the stock run of Lightning and Fabric, and resumes on other ranks."""

import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import distopt
from tests.integrations.huggingface import ZERO3, examples, tiny_model, weights_of
from tests.integrations.lightning_runs import trainer_for
from tests.integrations.test_fabric import launched
from tests.ranks import each_real_device, on_ranks, on_real_devices, rank, run, world
from tests.runtime.oracle import FAST, everyones
from tests.split.layouts import mesh

TOKENS = torch.stack([example["input_ids"] for example in examples(24)])
same = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)
adamw = partial(torch.optim.AdamW, lr=0.01, eps=1e-4)


class Llama(LightningModule):
    def __init__(self, by_hand=False):
        super().__init__()
        self.model, self.by_hand = tiny_model(layers=2), by_hand

    def configure_model(self):
        if self.by_hand and not isinstance(self.model, FSDPModule):
            for part in (*self.model.model.layers, self.model):
                fully_shard(part, mesh=mesh(world()))

    def training_step(self, tokens, index):
        return self.model(tokens, labels=tokens).loss

    def validation_step(self, tokens, index):
        self.log("held_out", self.training_step(tokens, index), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(TOKENS, 6 // world(), sampler=DistributedSampler(TOKENS, world(), rank()))

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        optimizer = adamw(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fitted(strategy, folder, ckpt_path=None, by_hand=False):
    warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`|The dirpath has changed")
    module, saving = Llama(by_hand), ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "limit_val_batches": 2}
    trainer = trainer_for(strategy, callbacks=[saving], enable_checkpointing=True, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    assert isinstance(module.model.model.layers[0], FSDPModule) == (strategy == ZERO3 or by_hand)

    trainer.save_checkpoint(folder / "last.ckpt")
    other = trainer_for(strategy, limit_val_batches=4).validate(
        Llama(by_hand), ckpt_path=folder / "last.ckpt", verbose=False
    )
    return weights_of(module), other[0]["held_out"]


@pytest.mark.slow
@each_real_device
def test_the_trainer_trains_validates_and_resumes(on, tmp_path):
    expected, _ = run(2, partial(fitted, None, tmp_path / "stock"), on=on)
    same(run(2, partial(fitted, ZERO3, tmp_path / "ours"), on=on)[1], expected)
    same(run(2, partial(fitted, FAST, tmp_path / "by hand", by_hand=True), on=on)[1], expected)
    assert (tmp_path / "ours/epoch=0.ckpt/0/distopt").is_dir()
    for number, (ranks, strategy, source) in enumerate(
        [(3, ZERO3, "ours"), (2, FAST, "ours"), (2, ZERO3, "stock")]
    ):
        checkpoint = tmp_path / source / "epoch=0.ckpt"
        same(run(ranks, partial(fitted, strategy, tmp_path / str(number), checkpoint), on=on)[1], expected)


def with_fabric(strategy, path, resume=False):
    fabric, module = launched(strategy), tiny_model(layers=2)
    model, optimizer = fabric.setup(module, adamw(module.parameters()))
    state = {"model": model, "optimizer": optimizer, "step": 0}
    if resume:
        assert fabric.load(path, state) == {} and state["step"] == 1
    for step in range(state["step"], 2):
        for number, tokens in enumerate(TOKENS.to(fabric.device).view(2, 2, world(), -1, 8)[step, :, rank()]):
            with fabric.no_backward_sync(model, enabled=not number):
                fabric.backward(model(tokens, labels=tokens).loss / 2)
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
        if not step:
            fabric.save(path, state | {"step": 1})
    return weights_of(module)


@pytest.mark.slow
@each_real_device
def test_fabric_trains_and_resumes(on, tmp_path):
    expected, _ = run(2, partial(with_fabric, None, tmp_path / "stock"), on=on)
    same(run(2, partial(with_fabric, ZERO3, tmp_path / "ours"), on=on)[1], expected)
    for ranks, strategy, source in [(3, ZERO3, "ours"), (2, FAST, "ours"), (2, ZERO3, "stock")]:
        same(run(ranks, partial(with_fabric, strategy, tmp_path / source, resume=True), on=on)[1], expected)


@on_ranks(2)
def test_fabric_shards_a_module_before_it_has_an_optimizer(tmp_path):
    fabric = launched(ZERO3)
    model = fabric.setup_module(tiny_model(layers=2))
    optimizer = fabric.setup_optimizers(adamw(model.parameters()))
    fabric.backward(model(TOKENS, labels=TOKENS).loss)
    optimizer.step()
    assert isinstance(model.module, FSDPModule) and optimizer.last_step.applied
    with pytest.raises(distopt.CheckpointError, match="`filter` cannot apply to 'model'"):
        fabric.save(tmp_path, {"model": model}, filter={"model": lambda name, value: True})


@on_real_devices(2)
def test_a_save_replaces_an_earlier_one_of_any_form(tmp_path):
    path = everyones(tmp_path)[0] / "last.ckpt"
    for strategy, epochs, only_weights in (
        (FAST, 1, False),
        (ZERO3, 2, False),
        (ZERO3, 1, True),
        (FAST, 2, False),
    ):
        (trainer := trainer_for(strategy, max_epochs=epochs)).fit(module := Llama())
        trainer.save_checkpoint(path, weights_only=only_weights)
        assert (path / "0/distopt").is_dir() == (strategy == ZERO3 and not only_weights)
        trainer_for(FAST, limit_val_batches=1).validate(other := Llama(), ckpt_path=path, verbose=False)
        torch.testing.assert_close(weights_of(other), weights_of(module), rtol=0, atol=0)


@on_ranks(2)
def test_fabric_loads_no_optimizer_that_the_newest_save_lacks(tmp_path):
    fabric, module, path = launched(ZERO3), tiny_model(layers=2), everyones(tmp_path)[0] / "last"
    state = dict(zip(("model", "optimizer"), fabric.setup(module, adamw(module.parameters())), strict=True))
    fabric.save(path, state)
    fabric.save(path, {"model": state["model"]})
    with pytest.raises(distopt.CheckpointError, match="without 'optimizer'"):
        fabric.load(path, state)
