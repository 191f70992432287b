"""Keep DistributedDataParallel, and fuse a sharded Adagrad update into its communication hook.

torchrun --standalone --nproc-per-node 2 launch/train_ddp_adagrad.py [--steps N] [--compress]
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt.demo.model import GPT, next_token_loss
from distopt.demo.text import Corpus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--compress", action="store_true", help="reduce the gradients with torch's fp16 hook")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
corpus = Corpus()
model = DistributedDataParallel(GPT(len(corpus.alphabet), context=32))

# Each bucket is updated as soon as it is reduced. DDP takes one hook only, so yours goes in `comm_hook`.
optimizer = distopt.wrap(
    model,
    torch.optim.Adagrad(model.parameters(), lr=0.02),
    {"sharded": True, "overlap": True},
    comm_hook=(None, fp16_compress_hook) if args.compress else None,
)

generator = torch.Generator().manual_seed(dist.get_rank())
for step in range(1, args.steps + 1):
    loss = next_token_loss(model, corpus.batch(32, 32, generator))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and (step % 50 == 0 or step in (1, args.steps)):
        print(f"step {step}: loss {loss.item():.3f}")

optimizer.check_replicas()
optimizer.close()
dist.destroy_process_group()
