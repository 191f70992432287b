"""What `monitor` adds to a step of the reference model, and torch's clipping to that of distopt's method.

    python launch/benchmarks/monitor.py [--pairs 60]

Two copies of one contender can differ by more than this costs. So one optimizer takes both sides here, in
pairs of steps in random order. For that it reaches into distopt, to switch the stage on and off.
"""

import argparse
import random
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from workloads import gpt, loss_of

import distopt
from distopt.demo import race
from distopt.demo.launcher import run_on_ranks
from distopt.optimizer import engine_of

STAGE_2 = {"sharded": {"stage": 2}}
MONITORED = {"no strategy": {}, "stage 2": STAGE_2, "sharded, overlap": {"sharded": True, "overlap": True}}


def ratio(
    strategy: dict[str, Any], pairs: int, sides: Callable[..., Callable[[Any, bool], None]]
) -> race.Ratio:
    """Of a step with the thing that is measured to one without."""
    torch.manual_seed(0)
    workload, order = gpt(64), random.Random(0)
    model, batches = workload.model(), [workload.batch() for _ in range(4)]
    optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters(), lr=1e-4), strategy)
    backward = sides(model, optimizer)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for pair in range(race.WARM_UP_STEPS + pairs):
        for on in order.sample([False, True], 2):
            dist.barrier()
            start = time.perf_counter()
            backward(loss_of(model, batches[pair % len(batches)]), on)
            optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
            seconds[on].append(time.perf_counter() - start)
    optimizer.close()
    return race.ratio(seconds[True][-pairs:], seconds[False][-pairs:])


def monitoring(
    model: torch.nn.Module, optimizer: distopt.DistributedOptimizer
) -> Callable[[Any, bool], None]:
    chain = engine_of(optimizer).chain
    stages, observers = chain.stages, chain.observers

    def backward(loss: torch.Tensor, on: bool) -> None:
        chain.observers = observers if on else []
        chain.stages = [stage for stage in stages if on or stage not in observers]
        loss.backward()

    return backward


def clipping(model: torch.nn.Module, optimizer: distopt.DistributedOptimizer) -> Callable[[Any, bool], None]:
    def backward(loss: torch.Tensor, by_torch: bool) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1) if by_torch else optimizer.clip_grad_norm_(1)

    return backward


def measure(pairs: int) -> dict[str, race.Ratio]:
    rows = {
        f"`monitor`, {title}": ratio(strategy | {"monitor": True}, pairs, monitoring)
        for title, strategy in MONITORED.items()
    }
    return rows | {"torch's `clip_grad_norm_` for the method, stage 2": ratio(STAGE_2, pairs, clipping)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=60)
    print("| With | Step, as a ratio | Its quartiles |\n|---|--:|--:|")
    for title, found in run_on_ranks(2, measure, max(1, parser.parse_args().pairs))[0].items():
        print(f"| {title} | {found.median:.3f} | {found.low:.2f} to {found.high:.2f} |")
