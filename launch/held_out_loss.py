"""Held-out loss after training with a key that rounds differently, against the same run without it.

    python launch/held_out_loss.py state|compress|muon [demo] [distilgpt2] [--seeds 3] [--updates N]

`state` trains in one process, and the others on two ranks. `muon` compares distopt's Muon under `fast` with
torch's, which every rank runs whole.
distilgpt2 needs `pip install transformers`, and is downloaded from huggingface.co.
"""

import argparse
import re
import statistics
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distopt import optim, wrap
from distopt.demo.launcher import run_on_ranks
from distopt.demo.model import GPT, next_token_loss
from distopt.demo.text import Corpus

PRETRAINED = "distilbert/distilgpt2"


class Task(NamedTuple):
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module, Tensor], Tensor]
    train: Tensor
    """Both this and `held_out` have a passage in each row."""
    held_out: Tensor
    batch: int
    updates: int
    rates: dict[str, float]
    ns_dtype: torch.dtype | None = None


def demo() -> Task:
    corpus = Corpus()
    return Task(
        lambda: GPT(len(corpus.alphabet), 32),
        next_token_loss,  # type: ignore[arg-type]
        corpus.train.unfold(0, 33, 1),
        corpus.held_out_batch(32),
        batch=32,
        updates=400,
        rates={"AdamW": 6e-3, "LAMB": 2e-2},
    )


def distilgpt2() -> Task:
    transformers, corpus = import_module("transformers"), Corpus()
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    train, held_out = (
        torch.tensor(tokenizer(corpus.decode(part), verbose=False).input_ids)
        for part in (corpus.train, corpus.held_out)
    )
    return Task(
        lambda: transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32),
        lambda model, tokens: model(tokens, labels=tokens).loss,
        train.unfold(0, 64, 1),
        held_out.unfold(0, 64, 64)[:16],
        batch=1,
        updates=40,
        rates={"AdamW": 1e-4, "LAMB": 2e-4},
    )


@torch.no_grad()
def held_out_loss(task: Task, model: nn.Module) -> float:
    return task.loss(model.eval(), task.held_out).item()


class TorchsMuon(torch.optim.Muon):
    """distopt does not know a subclass, and so runs torch's own code."""


def with_muon(task: Task, model: nn.Module, ours: bool) -> torch.optim.Optimizer:
    lr = task.rates["AdamW"]
    named = dict(model.named_parameters())
    hidden = [
        named.pop(name) for name in list(named) if named[name].ndim == 2 and re.search(r"\.\d+\.", name)
    ]
    kind = partial(optim.Muon, ns_dtype=task.ns_dtype) if ours else TorchsMuon
    muon = kind(hidden, lr=lr, adjust_lr_fn="match_rms_adamw")
    return wrap(model, [muon, torch.optim.AdamW(named.values(), lr=lr)], "fast" if ours else None)


def trained(task: Task, name: str, key: str, rounds: bool, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model, updates = task.build().train(), task.updates
    state = "int8" if rounds and key == "state" else None
    optimizer, batch = getattr(optim, name)(model.parameters(), lr=task.rates[name], state=state), task.batch
    if key == "muon":
        optimizer = with_muon(task, model, rounds)
    elif key == "compress":
        optimizer = wrap(model, optimizer, "slow_link" if rounds else "fast")
    if key != "state":
        batch = max(1, batch // 2)
        torch.manual_seed(2 * seed + dist.get_rank())
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / updates, 1, 2 * (1 - step / updates))
    )
    for _ in range(updates):
        task.loss(model, task.train[torch.randint(len(task.train), (batch,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if key != "state":
        optimizer.close()
    return model


TASKS = {"demo": demo, "distilgpt2": distilgpt2}


def compare(args: argparse.Namespace) -> None:
    for title in args.tasks:
        task = TASKS[title]()
        task = task._replace(
            updates=args.updates or task.updates, ns_dtype=getattr(torch, args.ns_dtype, None)
        )
        torch.manual_seed(0)
        before = held_out_loss(task, task.build())
        for name in ["AdamW"] if args.key == "muon" else args.optimizer or task.rates:
            exact, rounded = (
                [
                    held_out_loss(task, trained(task, name, args.key, rounds, seed))
                    for seed in range(args.seeds)
                ]
                for rounds in (False, True)
            )
            means = " | ".join(f"{statistics.mean(losses):.3f}" for losses in ([before], exact, rounded))
            apart = ", ".join(
                f"{ours / theirs - 1:+.2%}" for ours, theirs in zip(rounded, exact, strict=True)
            )
            if not dist.is_initialized() or dist.get_rank() == 0:
                label = f"Muon and {name}" if args.key == "muon" else name
                print(f"| {title} | {label} | {means} | {apart} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("key", choices=["state", "compress", "muon"])
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--optimizer", choices=["AdamW", "LAMB"], action="append", help="default: both")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--updates", type=int)
    parser.add_argument("--ns-dtype", choices=["auto", "float16", "float32"], default="auto", help="for muon")
    args = parser.parse_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"{unknown.pop()} is not a task. Choose from {', '.join(TASKS)}.")
    sides = "torch | distopt" if args.key == "muon" else "Exact | int8"
    print(f"| Model | Optimizer | Before | {sides} | Difference, by seed |")
    print("|---|---|--:|--:|--:|---|", flush=True)
    if args.key != "state":
        run_on_ranks(2, compare, args)
    else:
        compare(args)


if __name__ == "__main__":
    main()
