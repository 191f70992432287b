"""A load from a slow object store, an export under FSDP2, and the size of a LoRA run's checkpoint.

    python launch/benchmarks/weights.py store|export|lora [--scale X] [--rounds N] [--write]

store   One process loads what 24 ranks have saved, from a stand-in for S3 that delays each request by 30 ms.
export  2 ranks export the reference model at ten times its size. Every contender ends with fsync.
lora    Adapters of rank 8 on a model of the hub, which this downloads.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import pages
import safetensors.torch
import slow_store
import torch
import torch.distributed as dist
from checkpoint import build, measure, trained
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from upath import UPath

import distopt
from distopt.demo.launcher import run_on_ranks

Figures = dict[str, list[list[float]]]
DELAY_S, REQUEST_BYTES = 0.03, 8 << 20


def sharded(model: nn.Module) -> torch.optim.Optimizer:
    return distopt.wrap(model, torch.optim.AdamW(model.parameters()), {"sharded": {"stage": 2}})


def table(figures: Figures, note: str) -> str:
    """The last row is the peer."""
    medians = {name: list(map(statistics.median, zip(*rows, strict=True))) for name, rows in figures.items()}
    peer, memory = (last := list(medians.values())[-1])[0], len(last) > 1
    lines = ["| What | Seconds | Range | Ratio |" + " Extra memory (MiB) |" * memory]
    lines.append("|---|--:|--:|--:|" + "--:|" * memory)
    for name, (seconds, *others) in medians.items():
        times = [row[0] for row in figures[name]]
        lines.append(
            f"| {name} | {seconds:.2f} | {min(times):.2f} to {max(times):.2f} | {seconds / peer:.2f} |"
        )
        lines[-1] += f" {others[0]:.0f} |" if memory else ""
    return "\n".join([*lines, "", note])


def save(args: argparse.Namespace, root: Path) -> None:
    distopt.save(root, *trained(args, sharded))


def store(args: argparse.Namespace, folder: Path) -> str:
    run_on_ranks(args.nproc or 24, save, args, folder / "bucket")
    sizes = {file.name: file.stat().st_size for file in (folder / "bucket/checkpoint-000001").iterdir()}
    torch.set_num_threads(1)
    figures: Figures = defaultdict(list)
    with slow_store.serving(folder, DELAY_S) as options:
        path, run = UPath("s3://bucket/checkpoint-000001", **options), trained(args, sharded)

        def read() -> None:
            for name, size in sizes.items():
                for start in range(0, size, REQUEST_BYTES):
                    path.fs.cat_file(f"{path.path}/{name}", start=start, end=min(start + REQUEST_BYTES, size))

        actions = {
            "distopt: load": lambda: distopt.load(path, *run),
            "a serial read in requests of 8 MiB": read,
        }
        for _ in range(1 + args.rounds):
            for name, action in actions.items():
                start = time.perf_counter()
                action()
                figures[name].append([time.perf_counter() - start])
    note = f"{len(sizes)} files, of {sum(sizes.values()) / 2**20:.0f} MiB; {args.rounds} turns of each."
    return table({name: rows[1:] for name, rows in figures.items()}, note)


def take_turns(args: argparse.Namespace, folder: Path) -> Figures:
    model = build(args)
    for module in (*model.blocks, model):
        fully_shard(module)
    for param in model.to_empty(device="cpu").parameters():
        param.detach().fill_(0.5)
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters()))

    def gather_and_save() -> None:
        whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if dist.get_rank() == 0:
            safetensors.torch.save_file(whole, folder / "model.safetensors")
            with (folder / "model.safetensors").open("rb") as file:
                os.fsync(file.fileno())

    actions: dict[str, Callable[[], object]] = {
        "distopt: export": lambda: distopt.export(folder, model),
        "`get_model_state_dict` and `save_file`": gather_and_save,
    }
    figures, nbytes = defaultdict(list), sum(param.nbytes for param in model.parameters())
    for _ in range(args.rounds):
        for name, action in actions.items():
            folder.mkdir(exist_ok=True)
            figures[name].append(measure(action, 2 * nbytes))
            if dist.get_rank() == 0:
                figures[name][-1].append(max(file.stat().st_size for file in folder.iterdir()) / 2**20)
                shutil.rmtree(folder)
            dist.barrier()
    optimizer.close()
    return dict(figures)


def export(args: argparse.Namespace, folder: Path) -> str:
    figures = run_on_ranks(args.nproc or 2, take_turns, args, folder / "out")[0]
    ours, theirs = (rows[0][-1] for rows in figures.values())
    sizes = f"{theirs:.0f} MiB of weights, and {ours:.0f} MiB in distopt's largest file"
    return table(figures, f"{sizes}; {args.rounds} turns of each.")


def save_adapters(args: argparse.Namespace, root: Path) -> list[int]:
    sys.path[:] = [
        one for one in sys.path if Path(one) != Path(__file__).resolve().parent
    ]  # It has a kernels.py.
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    adapters = [param for param in model.parameters() if param.requires_grad]
    optimizer = distopt.wrap(model, torch.optim.AdamW(adapters), "fast")
    model(tokens := torch.arange(8)[None], labels=tokens).loss.backward()
    optimizer.step()
    paths = [distopt.save(root, model, optimizer, frozen=frozen) for frozen in (True, False)]
    distopt.load(paths[1], model, optimizer)
    sizes = [sum(file.stat().st_size for file in path.iterdir()) for path in paths]
    return [*sizes, 3 * sum(param.nbytes for param in adapters)]


def lora(args: argparse.Namespace, folder: Path) -> str:
    sizes = run_on_ranks(args.nproc or 2, save_adapters, args, folder)[0]
    names = ("`save`", "`save(frozen=False)`", "the adapters and their state alone")
    rows = [
        f"| {name} | {n / 2**20:.1f} | {n / sizes[-1]:.2f} |" for name, n in zip(names, sizes, strict=True)
    ]
    return "\n".join(["| What | MiB | Ratio |", "|---|--:|--:|", *rows, "", f"The base is {args.model}."])


def main() -> None:
    scenarios = {one.__name__: one for one in (store, export, lora)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenario", choices=scenarios)
    parser.add_argument("--scale", type=float, help="parameters, relative to the reference model")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each contender; the median counts")
    parser.add_argument("--nproc", type=int, help="the ranks that save")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="for lora: a name or a folder")
    parser.add_argument("--write", action="store_true", help="rewrite the table in results.md")
    args = parser.parse_args(namespace=argparse.Namespace(tensors=None))
    if args.scale is None:
        args.scale = 10 if args.scenario == "export" else 1
    if min(args.rounds, args.nproc or 1) < 1 or not args.scale > 0:
        parser.error("a number is too small. Give a positive scale, and at least 1 for the others.")
    with tempfile.TemporaryDirectory() as folder:
        print(text := scenarios[args.scenario](args, Path(folder)))
    if args.write:
        pages.record(f"weights.py {args.scenario}", text)


if __name__ == "__main__":
    main()
