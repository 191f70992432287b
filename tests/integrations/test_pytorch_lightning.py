"""The strategy for the `pytorch_lightning` package, against one process of torch.optim on all the data."""

import logging

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment

import distopt
from distopt.integrations.pytorch_lightning import DistoptStrategy
from tests.docs.examples import runs
from tests.launch.commands import python
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import FAST, OPTIMIZERS, OVERLAP, SMALL_BUCKETS, assert_same_weights, build, loss_of

BATCHES = 4


class Started(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return rank()


class Regression(pl.LightningModule):
    def __init__(self, optimizer="sgd"):
        super().__init__()
        self.net, self.choice = build(seed=rank()), optimizer

    def train_dataloader(self):
        return range(BATCHES)

    def training_step(self, batch):
        return loss_of(self.net, batch, rank())

    def configure_optimizers(self):
        return self.choice and OPTIMIZERS[self.choice](self.parameters())


def quietly():
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return off | {"accelerator": "cpu", "plugins": [Started()]}


def trainer_for(strategy, **options):
    return pl.Trainer(strategy=DistoptStrategy(SMALL_BUCKETS | strategy), devices=2, **quietly(), **options)


def two_epochs_alone(name="sgd", window=1, max_norm=torch.inf):
    model = build()
    optimizer = OPTIMIZERS[name](model.parameters())
    for start in 2 * list(range(0, BATCHES, window)):
        losses = [loss_of(model, start + micro, each) for micro in range(window) for each in range(world())]
        torch.stack(losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model


@on_ranks(2)
@runs("docs/frameworks.md", code="import pytorch_lightning")
def test_the_example(code, tmp_path):
    model = Regression()
    code.replaced({"devices=2": "devices=2, **options"}).python(tmp_path, model=model, options=quietly())
    assert isinstance(model.trainer.optimizers[0], distopt.DistributedOptimizer)
    assert_same_weights(model.net, two_epochs_alone())


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_it_accumulates_clips_and_resumes(name, tmp_path):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    first, model = trainer_for(FAST, max_epochs=1, **options), Regression(name)
    first.fit(Regression(name))
    first.save_checkpoint(tmp_path / "first.ckpt")
    trainer_for({"sharded": True}, max_epochs=2, **options).fit(model, ckpt_path=tmp_path / "first.ckpt")
    assert_same_weights(model.net, two_epochs_alone(name, 2, 0.1))


class OwnBackward(Regression):
    def backward(self, loss):
        loss.backward()


@pytest.mark.slow
@on_ranks(2)
def test_it_recognises_this_packages_classes():
    model = Regression(optimizer=None)
    block = {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}}
    trainer_for(OVERLAP | block, max_epochs=2).fit(model)
    assert_same_weights(model.net, two_epochs_alone())
    with pytest.raises(distopt.StrategyError, match="Lightning's own backward"):
        trainer_for({"precision": {"loss_scale": 8}}, max_epochs=1).fit(OwnBackward())


@pytest.mark.slow
def test_it_does_not_need_the_lightning_package():
    script = "import sys, distopt.integrations.pytorch_lightning; print('lightning' in sys.modules)"
    assert python("-c", script).split()[-1] == "False"
