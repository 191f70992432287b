"""Train a character-level GPT as a pipeline of two stages, with `fast` and clipping inside each.

    torchrun --standalone --nproc-per-node 2 launch/train_pipeline.py [--steps N] [--root FOLDER]

With 4, 6 or more ranks, each pair is a replica of the model.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional as F

import distopt
from distopt.demo.model import GPT
from distopt.demo.text import Corpus


class Half(nn.Module):
    """Its parameters keep their names in the whole model, so a checkpoint also loads into that."""

    def __init__(self, whole: GPT, stage: int) -> None:
        super().__init__()
        self.stage, self.blocks = stage, nn.ModuleDict({str(stage): whole.blocks[stage]})
        if stage == 0:
            self.tokens, self.positions = whole.tokens, whole.positions
        else:
            self.norm, self.head = whole.norm, whole.head

    def forward(self, x: Tensor) -> Tensor:
        if self.stage == 0:
            return self.blocks["0"](self.tokens(x) + self.positions.weight)
        return self.head(self.norm(self.blocks["1"](x)))


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--root", help="a folder to resume from, and to save into")
args = parser.parse_args()
replicas, odd = divmod(int(os.environ["WORLD_SIZE"]), 2)
if odd:
    parser.error("two stages need an even number of ranks.")

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
mesh = init_device_mesh(device.type, (2, replicas), mesh_dim_names=("stage", "replica"))
stage, replica = mesh.get_local_rank("stage"), mesh.get_local_rank("replica")

torch.manual_seed(0)
corpus = Corpus()
model = Half(GPT(len(corpus.alphabet), context=32, layers=2), stage).to(device)
schedule = Schedule1F1B(PipelineStage(model, stage, 2, device, group=mesh.get_group("stage")), 4, loss_of)
strategy = {"sharded": {"stage": 2}, "overlap": {"into": "auto"}, "clip": {"max_norm": 1.0}}
optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters(), lr=6e-3), strategy, pipeline=schedule)
if args.root and (path := distopt.latest(args.root)):
    distopt.load(path, model, optimizer)

for step in range(optimizer.last_step.update_count + 1, args.steps + 1):
    batch = corpus.batch(32, 32, torch.Generator().manual_seed(step * replicas + replica)).to(device)
    losses: list[Tensor] = []
    if stage == 0:
        schedule.step(batch[:, :-1])
    else:
        schedule.step(target=batch[:, 1:], losses=losses)
    optimizer.step()
    optimizer.zero_grad()
    if losses and replica == 0 and (step % 50 == 0 or step in (1, args.steps)):
        print(f"step {step}: loss {torch.stack(losses).mean().item():.3f}")

if args.root:
    distopt.save(args.root, model, optimizer, keep=1)
optimizer.close()
dist.destroy_process_group()
