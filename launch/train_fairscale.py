"""Keep fairscale's ShardedDataParallel, and build its OSS from a strategy: here, LAMB.

torchrun --standalone --nproc-per-node 2 launch/train_fairscale.py [--steps N]

Needs the `fairscale` extra.
"""

import argparse

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import ShardedDataParallel

from distopt.demo.model import GPT, next_token_loss
from distopt.demo.text import Corpus
from distopt.integrations.fairscale import build_oss

STRATEGY = {
    "optimizer": {"name": "adamw", "lr": 0.02, "weight_decay": 0.01},
    "lars": {"exclude": [{"ndim": 1}]},
    "sharded": True,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
corpus = Corpus()
model = GPT(len(corpus.alphabet), context=32)

optimizer = build_oss(model, STRATEGY)
model = ShardedDataParallel(model, optimizer)

generator = torch.Generator().manual_seed(dist.get_rank())
for step in range(1, args.steps + 1):
    loss = next_token_loss(model, corpus.batch(32, 32, generator))
    loss.backward()
    optimizer.clip_grad_norm(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and (step % 50 == 0 or step in (1, args.steps)):
        print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
