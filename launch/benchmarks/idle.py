"""What it costs that any rank can fetch, for a job in which none does.

    python launch/benchmarks/idle.py [--pairs 100] [--nproc 24]

As in monitor.py, one optimizer takes both sides of the step, and this reaches into distopt to switch sides.
It needs Linux.
"""

import argparse
import threading
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import monitor
import psutil
import torch
import torch.distributed as dist

import distopt
from distopt.demo import race
from distopt.demo.launcher import run_on_ranks
from distopt.optimizer import engine_of
from distopt.runtime.core.shelf import Shelf

IDLE_S = 10


def measuring(_: torch.nn.Module, optimizer: distopt.DistributedOptimizer) -> Callable[[Any, bool], None]:
    """The norms at the end of backward are all that a step does for a fetch, beside a longer header."""
    coordinator = engine_of(optimizer)._coordinator
    measure = coordinator._measure

    def backward(loss: torch.Tensor, on: bool) -> None:
        vars(coordinator)["_measure"] = measure if on else lambda *_: None
        loss.backward()

    return backward


def step(pairs: int) -> race.Ratio:
    return monitor.ratio(distopt.Strategy("fast").to_dict(), pairs, measuring)


def threads() -> dict[int, float]:
    """The CPU seconds of each."""
    return {one.id: one.user_time + one.system_time for one in psutil.Process().threads()}


def idle() -> tuple[int, int, float]:
    """The responder's threads in Python and in all, and their CPU seconds while the ranks sleep."""
    model, serve, own = torch.nn.Linear(64, 64), Shelf.serve, set[int]()

    def serving(shelf: Shelf) -> None:
        before = threads()
        serve(shelf)
        own.update(threads().keys() - before)

    with mock.patch.object(Shelf, "serve", serving):
        optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters()), "fast")
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict()
    dist.barrier()
    before = threads()
    time.sleep(IDLE_S)
    after = threads()
    own &= after.keys()
    in_python = own & {one.native_id for one in threading.enumerate()}
    optimizer.close()
    return len(in_python), len(own), sum(after[one] - before[one] for one in own)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--nproc", type=int, default=24, help="ranks that stand idle")
    args = parser.parse_args()
    found = run_on_ranks(2, step, max(1, args.pairs))[0]
    print(f"A step under `fast`: {found.median:.3f} of one without ({found.low:.2f} to {found.high:.2f})")
    in_python, in_all, seconds = map(max, zip(*run_on_ranks(max(2, args.nproc), idle), strict=True))
    print(f"An idle rank: {in_all} threads, {in_python} in Python; {seconds:.2f} s of CPU in {IDLE_S} s")
