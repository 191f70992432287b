"""Time and extra memory of saving and loading AdamW, for distopt and ZeroRedundancyOptimizer.

    python launch/benchmarks/checkpoint.py [--scale 10 | --tensors 10000] [--folder DIR] [--write]

The contenders take turns in the same processes. Every save ends with fsync; loads read from the page cache.
Extra memory is the largest rank's peak above what it held before. Runs on the CPU, on Linux with glibc.
"""

import argparse
import ctypes
import gc
import os
import platform
import re
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import headline
import pages
import torch
import torch.distributed as dist
from reference import GPT
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import distopt
from distopt.demo.launcher import run_on_ranks
from distopt.demo.model import Block

Actions = Iterator[tuple[str, Callable[[], object]]]
ZERO_SAVE, ZERO_LOAD = "ZeRO: consolidate and save", "ZeRO: load"


def build(args: argparse.Namespace) -> nn.Module:
    """Tiny tensors, or the reference model with as many layers as give it `scale` times the parameters."""
    with torch.device("meta"):
        if args.tensors:
            # In blocks, as a real model is: torch's load_state_dict is quadratic in a module's children.
            layers = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(args.tensors)))
            return nn.Sequential(*(layers[start : start + 100] for start in range(0, args.tensors, 100)))
        model = GPT()
        per_layer, total = (sum(p.numel() for p in part.parameters()) for part in (model.blocks[0], model))
        count = max(1, len(model.blocks) + round(total * (args.scale - 1) / per_layer))
        model.blocks = nn.Sequential(*(Block(512, 8) for _ in range(count)))
    return model


def trained(
    args: argparse.Namespace, make: Callable[[nn.Module], torch.optim.Optimizer]
) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = build(args).to_empty(device="cpu")
    for param in model.parameters():
        param.detach().fill_(0.5)
    optimizer = make(model)
    sum(param.sum() for param in model.parameters()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def save_on_the_first_rank(model: nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> None:
    if dist.get_rank() == 0:
        with path.open("wb") as stream:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, stream)
            stream.flush()
            os.fsync(stream.fileno())


def ours(args: argparse.Namespace, folder: Path) -> Actions:
    strategy = {"sharded": {"stage": 2}}
    model, optimizer = trained(
        args, lambda model: distopt.wrap(model, torch.optim.AdamW(model.parameters()), strategy)
    )

    def write_bytes() -> None:
        size = sum(file.stat().st_size for file in distopt.latest(folder).iterdir()) // dist.get_world_size()
        block = os.urandom(4 << 20)
        with (folder / f"bytes{dist.get_rank()}").open("wb", buffering=0) as stream:
            for _ in range(size // len(block)):
                stream.write(block)
            os.fsync(stream.fileno())

    yield "distopt: save", lambda: distopt.save(folder, model, optimizer)
    yield "distopt: load", lambda: distopt.load(distopt.latest(folder), model, optimizer)
    yield (
        "distopt: `torch.save` on the first rank",
        lambda: save_on_the_first_rank(model, optimizer, folder / "own.pt"),
    )
    yield "the disk alone: write as many bytes", write_bytes
    yield (
        "distopt: background save, until it returns",
        lambda: distopt.save(folder, model, optimizer, blocking=False),
    )
    optimizer.close()


def zero(args: argparse.Namespace, folder: Path) -> Actions:
    model, optimizer = trained(
        args, lambda model: ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, fused=True)
    )

    def save() -> None:
        optimizer.consolidate_state_dict()
        save_on_the_first_rank(model, optimizer, folder / "zero.pt")

    def load() -> None:
        # With mmap, a rank reads only its own state. It must then copy that, or the file stays in use.
        saved = torch.load(folder / "zero.pt", mmap=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        for entry in optimizer.optim.state.values():
            entry.update({key: value.clone() for key, value in entry.items()})

    yield ZERO_SAVE, save
    yield ZERO_LOAD, load


CONTENDERS = {"distopt": ours, "zero": zero}


def resident_mib(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(action: Callable[[], object], nbytes: int) -> list[float]:
    """Seconds, extra MiB and CPU seconds, each of the rank that needs the most."""
    # In a virtual machine, the first use of a page can take ten times as long as a later one.
    touched = torch.ones(nbytes // dist.get_world_size(), dtype=torch.uint8)
    dist.barrier()
    del touched
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_mib("VmRSS")
    dist.barrier()
    start, cpu = time.perf_counter(), time.process_time()
    action()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    figures = torch.tensor([seconds, resident_mib("VmHWM") - before, cpu])
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


def take_turns(args: argparse.Namespace, folder: Path) -> dict[str, list[list[float]]]:
    distopt.latest(folder)  # Imports are not what is measured.
    figures, nbytes = defaultdict(list), 3 * sum(param.nbytes for param in build(args).parameters())
    for _ in range(args.rounds):
        for contender in [CONTENDERS[args.only]] if args.only else CONTENDERS.values():
            folder.mkdir(exist_ok=True)
            for name, action in contender(args, folder):
                figures[name].append(measure(action, nbytes))
            del action  # It holds the contender's model.
            dist.barrier()
            if dist.get_rank() == 0:
                shutil.rmtree(folder)
            dist.barrier()
    return dict(figures)


def table(figures: dict[str, list[list[float]]], args: argparse.Namespace) -> str:
    medians = {name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in figures.items()}
    last = "CPU time per parameter (ms)" if args.tensors else "Extra memory (MiB)"
    lines = [f"| What | Seconds | Range | Ratio to ZeRO | {last} |", "|---|--:|--:|--:|--:|"]
    for name, (seconds, mib, cpu) in medians.items():
        times = [row[0] for row in figures[name]]
        peer = medians.get(ZERO_LOAD if "load" in name else ZERO_SAVE)
        ratio = f"{seconds / peer[0]:.2f}" if peer else ""
        cost = f"{cpu / args.tensors * 1e3:.2f}" if args.tensors else f"{max(mib, 0):.0f}"
        lines.append(f"| {name} | {seconds:.2f} | {min(times):.2f} to {max(times):.2f} | {ratio} | {cost} |")
    return "\n".join(
        [*lines, "", f"{args.nproc} ranks; {args.rounds} turn{'s' * (args.rounds > 1)} of each."]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", type=float, default=1, help="parameters, relative to the reference model")
    parser.add_argument("--tensors", type=int, help="this many parameters of 16 x 16, in place of that model")
    parser.add_argument("--write", action="store_true", help="rewrite the table in results.md")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each contender; the median counts")
    parser.add_argument("--nproc", type=int, default=2, help="ranks, of one thread each")
    parser.add_argument("--only", choices=CONTENDERS, help="one contender; at scale 10, ZeRO needs 20 GiB")
    parser.add_argument("--folder", help="on the disk to measure (default: that of temporary files)")
    args = parser.parse_args()
    if min(args.rounds, args.nproc, args.tensors or 1) < 1 or not args.scale > 0:
        parser.error("a number is too small. Give a positive scale, and at least 1 for the others.")

    count = sum(param.numel() for param in build(args).parameters())
    print(
        f"torch {torch.__version__} on {platform.machine()}, {args.nproc} ranks; "
        f"{count / 1e6:.1f} M parameters: {count * 4 / 2**20:.0f} MiB of weights and "
        f"{count * 8 / 2**20:.0f} MiB of state"
    )
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        figures = run_on_ranks(args.nproc, take_turns, args, Path(folder, "run"))[0]
    text = table(figures, args)
    print(f"\n{text}")
    if args.write:
        name = f"--tensors {args.tensors}" if args.tensors else f"--scale {args.scale:g}"
        pages.record(f"checkpoint.py {name}", text)
        headline.write(pages.ROOT)


if __name__ == "__main__":
    main()
