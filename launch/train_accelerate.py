"""Train a character-level GPT with Hugging Face Accelerate. Run it again, and it resumes.

torchrun --standalone --nproc-per-node 2 launch/train_accelerate.py [--strategy FILE] [--steps N] [--root DIR]

Needs the `huggingface` extra.
"""

import argparse
from pathlib import Path

import torch

from distopt.demo.model import GPT, next_token_loss
from distopt.demo.text import Corpus
from distopt.integrations.accelerate import DistoptAccelerator

parser = argparse.ArgumentParser(description=__doc__)
# The loop clips, so the update overlaps the next forward pass and not backward.
parser.add_argument("--strategy", default={"sharded": {"stage": 2}, "overlap": {"into": "forward"}})
parser.add_argument("--steps", type=int, default=300, help="updates in all, those of earlier runs included")
parser.add_argument("--root", type=Path, default="checkpoints/accelerate")
args = parser.parse_args()

# The one change: this class in place of Accelerator, and its strategy.
accelerator = DistoptAccelerator(
    strategy=args.strategy,
    gradient_accumulation_steps=2,
    step_scheduler_with_optimizer=False,
    cpu=not torch.accelerator.is_available(),
)

torch.manual_seed(0)
corpus = Corpus()
model = GPT(len(corpus.alphabet), context=32)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=5)
model, optimizer, warm_up = accelerator.prepare(model, optimizer, warm_up)
accelerator.print(optimizer.optimizer.plan)

torch.manual_seed(accelerator.process_index)  # Each rank reads other passages.
if args.root.exists():
    accelerator.load_state(args.root)  # The random state too.

step = warm_up.scheduler.last_epoch
while step < args.steps:
    with accelerator.accumulate(model):
        batch = corpus.batch(8, 32, torch.default_generator).to(accelerator.device)
        loss = next_token_loss(model, batch)
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        warm_up.step()
        step += 1
        if step % 50 == 0 or step in (1, args.steps):
            accelerator.print(f"step {step}: loss {loss.item():.3f}")

accelerator.save_state(args.root)  # On every rank.
accelerator.end_training()
