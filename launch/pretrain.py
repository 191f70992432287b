"""Pre-train a GPT in the usual style: DDP, autocast, GradScaler, accumulation by hand and torch's clipping.

torchrun --standalone --nproc-per-node 2 launch/pretrain.py [--without-distopt] [--out FILE]

One line is distopt's, and is marked. With it and without, the losses are the same, and either run can
resume from the other's file.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, get_total_norm

import distopt
from distopt.demo.model import GPT, next_token_loss
from distopt.demo.text import Corpus

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--without-distopt", action="store_true", help="leave out that line")
parser.add_argument("--strategy", default="fast", help="a preset or a file")
parser.add_argument("--steps", type=int, default=200, help="updates in all")
parser.add_argument("--stop-at", type=int, help="end early, after this many")
parser.add_argument("--micro-batches", type=int, default=2, help="backward passes in an update")
parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
parser.add_argument("--log-every", type=int, default=20)
parser.add_argument("--out", help="a file to resume from if it exists, and to save to at the end")
args = parser.parse_args()

rank, device = int(os.environ["RANK"]), torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
dtype = getattr(torch, args.dtype)
autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

torch.manual_seed(0)
corpus = Corpus()
gpt = GPT(len(corpus.alphabet), context=32, width=64).to(device)
matrices, vectors = ([p for p in gpt.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
done = 0
if args.out and os.path.exists(args.out):
    saved = torch.load(args.out, map_location="cpu")
    for name, part in (("model", gpt), ("optimizer", optimizer), ("scaler", scaler)):
        part.load_state_dict(saved[name])
    done = saved["done"]
model = DistributedDataParallel(gpt)
if not args.without_distopt:
    optimizer = distopt.wrap(model, optimizer, args.strategy)  # The one line.


def learning_rate(step: int) -> float:
    """A linear warm-up, times half a cosine."""
    return 5e-3 * min(1, step / 10) * (0.55 + 0.45 * math.cos(math.pi * step / args.steps))


last = args.stop_at or args.steps
for step in range(done + 1, last + 1):
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(step)
    generator, mean_loss = torch.Generator().manual_seed(step * dist.get_world_size() + rank), 0.0
    for micro_batch in range(args.micro_batches):
        model.require_backward_grad_sync = micro_batch == args.micro_batches - 1
        with autocast:
            batch = corpus.batch(8, gpt.context, generator).to(device)
            loss = next_token_loss(model, batch) / args.micro_batches
        scaler.scale(loss).backward()
        mean_loss += loss.detach()
    scaler.unscale_(optimizer)
    norm = clip_grad_norm_(model.parameters(), 1.0)
    if rank == 0 and (step % args.log_every == 0 or step in (1, last)):
        blocks = (get_total_norm([p.grad for p in block.parameters()]) for block in gpt.blocks)
        listed = " ".join(f"{one:.4f}" for one in blocks)
        print(f"step {step}: loss {mean_loss:.5f}, norm {norm:.4f}, clipped by block {listed}", flush=True)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)

if args.out and rank == 0:
    parts = {"model": gpt, "optimizer": optimizer, "scaler": scaler}
    torch.save({name: part.state_dict() for name, part in parts.items()} | {"done": last}, args.out)
# If one of Gloo's threads were the last to hold this while Python shuts down, torch would abort the process.
barrier = dist.barrier(async_op=True)
barrier.wait()
dist.destroy_process_group()
