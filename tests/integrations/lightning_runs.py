"""A LightningModule and a Trainer for the ranks of a warm pool, where Lightning starts no processes."""

import contextlib
import functools
import logging
import warnings

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from distopt.integrations.lightning import DistoptStrategy
from tests.places import own_device
from tests.ranks import rank, ranks_per_host, world
from tests.runtime.oracle import OPTIMIZERS, SMALL_BUCKETS, batch, build

BATCHES = 5
SCHEDULERS = {
    "step": lambda optimizer: {"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.05, 20), "interval": "step"},
    "epoch": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    # No loss improves by this much, so the rate falls after every epoch but the first.
    "plateau": lambda optimizer: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9),
        "monitor": "held_out",
    },
}


class Started(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return rank() % ranks_per_host()

    def node_rank(self):
        return rank() // ranks_per_host()


def hardware(stock):
    # Lightning builds DDP on a side stream, of which torch warns.
    warnings.filterwarnings("ignore" if stock else "error", "The AccumulateGrad node's stream")
    hosts = world() // ranks_per_host()
    return {"accelerator": own_device().type, "devices": ranks_per_host(), "num_nodes": hosts}


class Regression(LightningModule):
    """Each batch is the same 8 items, on any number of ranks."""

    def __init__(self, optimizer="sgd", scheduler=None, dtype=torch.float64):
        super().__init__()
        self.net = build(dtype=dtype, seed=rank(), device="cpu")
        self.choices = optimizer, scheduler
        self.data = TensorDataset(*batch(0, items=8 * BATCHES, dtype=dtype, device="cpu"))

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("held_out", self.loss(batch), sync_dist=True)

    test_step = validation_step

    def train_dataloader(self):
        sampler = DistributedSampler(self.data, world(), rank())
        return DataLoader(self.data, batch_size=8 // world(), sampler=sampler)

    val_dataloader = test_dataloader = train_dataloader

    def configure_optimizers(self):
        name, scheduler = self.choices
        optimizer = OPTIMIZERS[name](param for param in self.parameters() if param.requires_grad)
        if scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": SCHEDULERS[scheduler](optimizer)}


def hooks(**functions):
    """A callback. Each function gets the trainer, the module and the hook's other arguments."""
    return type("Hooks", (Callback,), {name: staticmethod(call) for name, call in functions.items()})()


def fp16(scale):
    """What `precision="16-mixed"` gives on a GPU. On a CPU, Lightning would fall back to bf16."""
    kind = own_device().type
    return MixedPrecision("16-mixed", kind, torch.amp.GradScaler(kind, init_scale=scale))


def trainer_for(strategy, plugins=(), environment=None, **options):
    """`strategy` is distopt's, as a dict, or else Lightning's. None is Lightning's DDP."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for noise in ("does not have many workers", "exists and is not empty", "LeafSpec", "in eval mode"):
        warnings.filterwarnings("ignore", f".*{noise}")
    if isinstance(strategy, dict):
        strategy = DistoptStrategy(SMALL_BUCKETS | strategy)
    defaults = {"max_epochs": 2, "limit_val_batches": 0, "num_sanity_val_steps": 0, "logger": False}
    defaults |= {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(
        **hardware(stock=not isinstance(strategy, DistoptStrategy)),
        strategy=strategy or DDPStrategy(),
        plugins=[environment or Started(), *plugins],
        **defaults | options,
    )


def fitted(strategy, module, ckpt_path=None, **options):
    trainer_for(strategy, **options).fit(module, ckpt_path=ckpt_path)
    return module


@functools.cache
def under_ddp(**options):
    """A `Regression` after Lightning's own DDP. Each worker trains it once."""
    return fitted(None, Regression(), **options)


@contextlib.contextmanager
def one_device():
    """In the test's own process, which is left without a process group again."""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
