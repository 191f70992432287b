"""From the meta device to the first save, with sharded weights: peak memory, and the time to save and load.

python launch/benchmarks/zero3.py [--scale 3] [--nproc 4] [--rounds 3] [--write]
"""

import argparse
import importlib.util
import os
import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import contenders
import pages
import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoint import build
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from workloads import gpt, loss_of

import distopt
from distopt.demo.launcher import run_on_ranks

Call = Callable[[Path], object]


class Run(NamedTuple):
    trainer: contenders.Trainer
    save: Call
    load: Call


def filled(model: Any) -> None:
    for param in model.parameters():
        getattr(param, "ds_tensor", param.detach()).fill_(0.01)


def with_distopt(args: argparse.Namespace) -> Run:
    model = build(args)
    optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters(), **contenders.ADAMW), "zero3")
    filled(model)
    return Run(
        contenders.Trainer(model, optimizer),
        lambda folder: distopt.save(folder, model, optimizer),
        lambda folder: distopt.load(distopt.latest(folder) or folder, model, optimizer),
    )


def with_fsdp2(args: argparse.Namespace) -> Run:
    model = contenders.in_fsdp2(build(args), reshards=True).to_empty(device="cpu")
    filled(model)
    optimizer = contenders.fused_adamw(model.parameters())

    def state() -> dict[str, Any]:
        return dict(
            zip(("model_state_dict", "optim_state_dict"), get_state_dict(model, optimizer), strict=True)
        )

    def load(folder: Path) -> None:
        dcp.load(loaded := state(), checkpoint_id=folder)
        set_state_dict(model, optimizer, **loaded)

    return Run(
        contenders.Trainer(model, optimizer), lambda folder: dcp.save(state(), checkpoint_id=folder), load
    )


def with_deepspeed(args: argparse.Namespace) -> Run:
    model = build(args)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": contenders.ZERO_3}
    for part in (part for part in model.modules() if next(part.parameters(recurse=False), None) is not None):
        # As under zero.Init, one layer at a time gets memory and is sharded.
        contenders.import_deepspeed().zero.Init(
            part.to_empty(device="cpu", recurse=False), config_dict_or_path=config, dtype=torch.float32
        )
    filled(model)
    trainer = contenders.deepspeed(model, zero=contenders.ZERO_3)
    return Run(trainer, trainer.model.save_checkpoint, trainer.model.load_checkpoint)


CONTENDERS = {
    "distopt, `zero3`": with_distopt,
    "FSDP2, and torch.distributed.checkpoint": with_fsdp2,
    "DeepSpeed ZeRO-3": with_deepspeed,
}


def timed(call: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    call()
    os.sync()
    dist.barrier()
    return time.perf_counter() - start


def measure(title: str, args: argparse.Namespace, folder: Path) -> tuple[float, float, float]:
    """The peak in MiB, and the seconds to save and to load."""
    if CONTENDERS[title] is with_deepspeed:
        contenders.import_deepspeed()
    before = psutil.Process().memory_info().rss
    run = CONTENDERS[title](args)
    for _ in range(2):
        run.trainer.learn(loss_of(run.trainer.model, gpt(64).batch()))
    saving = timed(partial(run.save, folder))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return peak / 2**20, saving, timed(partial(run.load, folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=3, help="parameters, relative to the reference model")
    parser.add_argument("--nproc", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3, help="turns of each contender; the median counts")
    parser.add_argument("--write", action="store_true", help="rewrite the table in results.md")
    args = parser.parse_args(namespace=argparse.Namespace(tensors=None))
    if min(args.rounds, args.nproc - 1) < 1 or not args.scale > 0:
        parser.error("a number is too small. Give a positive scale, 1 round and 2 ranks at least.")
    titles = [
        title for title in CONTENDERS if "DeepSpeed" not in title or importlib.util.find_spec("deepspeed")
    ]
    turns: dict[str, list[list[float]]] = {title: [] for title in titles}
    notes: list[str] = []
    with tempfile.TemporaryDirectory() as root:
        for title in (title for title in titles * args.rounds if title in turns):
            try:
                everyones = run_on_ranks(args.nproc, measure, title, args, Path(root, "checkpoint"))
                turns[title].append(list(map(max, zip(*everyones, strict=True))))
            except distopt.DistoptError as error:
                if CONTENDERS[title] is not with_deepspeed:
                    raise
                notes.append(f"{title} did not finish. {str(error).partition('. ')[0]}.")
                del turns[title]
            shutil.rmtree(Path(root, "checkpoint"), ignore_errors=True)
    rows = {title: list(map(statistics.median, zip(*own, strict=True))) for title, own in turns.items()}
    best = list(map(min, zip(*list(rows.values())[1:], strict=True)))
    lines = ["| Contender | Peak (MiB) | Ratio | Save (s) | Ratio | Load (s) | Ratio |", "|---|" + "--:|" * 6]
    for title, figures in rows.items():
        cells = (f"{one:.{2 if at else 0}f} | {one / best[at]:.2f}" for at, one in enumerate(figures))
        lines.append(f"| {title} | {' | '.join(cells)} |")
    note = f"{args.nproc} ranks; {args.rounds} turns of each. A ratio is to the better peer in its column."
    print(text := "\n".join([*lines, "", note, *notes]))
    if args.write:
        pages.record(f"zero3.py --scale {args.scale:g}", text)


if __name__ == "__main__":
    main()
