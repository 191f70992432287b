"""Train a character-level GPT with Lightning, which starts the ranks itself. Run it again to resume.

python launch/train_lightning.py [--strategy FILE] [--devices N] [--epochs N] [--root DIR]

Needs the `lightning` extra.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from distopt.demo.model import GPT, next_token_loss
from distopt.demo.text import Corpus
from distopt.integrations.lightning import DistoptStrategy


class LanguageModel(lightning.LightningModule):
    """Nothing here knows of distopt."""

    def __init__(self, characters):
        super().__init__()
        self.gpt = GPT(characters, context=32)

    def training_step(self, batch):
        return next_token_loss(self.gpt, batch)

    def validation_step(self, batch):
        self.log("held_out", next_token_loss(self.gpt, batch), sync_dist=True)

    def on_validation_end(self):
        self.print(f"step {self.global_step}: loss {self.trainer.callback_metrics['held_out']:.3f}")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=5e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--strategy", default={"sharded": {"stage": 2}, "overlap": True})
parser.add_argument("--devices", type=int, default=2)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--batches", type=int, default=100, help="per epoch and rank")
parser.add_argument("--root", type=Path, default=Path("checkpoints/lightning"))
args = parser.parse_args()

lightning.seed_everything(0)
corpus = Corpus()
trainer = lightning.Trainer(
    strategy=DistoptStrategy(args.strategy),  # The one line.
    accelerator="cuda" if torch.cuda.is_available() else "cpu",
    devices=args.devices,
    max_epochs=args.epochs,
    accumulate_grad_batches=2,
    limit_train_batches=args.batches,
    limit_val_batches=2,
    callbacks=[ModelCheckpoint(args.root, save_last=True)],
    logger=False,
    enable_progress_bar=False,
)
last = args.root / "last.ckpt"
trainer.fit(
    LanguageModel(len(corpus.alphabet)),
    DataLoader(corpus.train.unfold(0, 33, 16), batch_size=16, shuffle=True),
    DataLoader(corpus.held_out_batch(32), batch_size=16),
    ckpt_path=last if last.exists() else None,
)
