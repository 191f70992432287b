"""What the number of ranks costs one of them: python launch/benchmarks/scaling.py

One process plays the first rank of a large job on the `collective` transport. Its peers agree with it at
once and nothing travels, so the times are those of its own work. The other figures are counts.
"""

import argparse
import contextlib
import pickle
import time
import warnings
from collections import Counter
from unittest import mock

import torch
from torch import nn

import distopt
from distopt.meta import Chain
from distopt.plan import ParamSpec, Plan, Setting
from distopt.runtime import cluster
from distopt.runtime.core.shelf import Shelf
from distopt.runtime.setup import same_work
from distopt.strategy import Place, resolve
from distopt.transport import group, tree

STAGE_2 = {"sharded": {"stage": 2}}
STRATEGIES = {
    "plain": {},
    "stage 2": STAGE_2,
    "groups of 8": {"sharded": {"stage": 2, "group_size": 8}},
    "shares": STAGE_2 | {"ranks": {"local:1": {"sharded": {"share": 0.5}}}},
    "whole tensors": STAGE_2 | {"lars": True, "ranks": {"local:1": {"lars": False}}},
    "LAMB, first rank unsharded": STAGE_2 | {"lars": True, "ranks": {0: {"sharded": False}}},
}


def places(size):
    return [Place(rank, rank % 8, rank // 8) for rank in range(size)]


@contextlib.contextmanager
def first_of(size):
    """Lets `wrap` see that many ranks, 8 to a host. Yields the count of what this one starts and is sent."""
    counts = Counter()

    def start(self, what, *args, **options):
        counts["collectives"] += 1
        return group.Message(self, None, what)

    def combine(self, value, merge, what):
        result = value
        for _ in range(size.bit_length() - 1):
            result = merge([result, result])
        counts["control bytes"] += len(pickle.dumps(result))
        return result

    with (
        mock.patch.object(cluster, "find_team", lambda *_: cluster.Team(list(range(size)), 0, size, "gloo")),
        mock.patch.object(same_work, "places", lambda *_: places(size)),
        mock.patch.object(group.Group, "_create", lambda *_: None),
        mock.patch.object(group, "MESH_RANKS", 1),
        mock.patch.object(group.Group, "greet", lambda *_: None),
        mock.patch.object(Shelf, "serve", lambda _: None),
        mock.patch.object(group.Group, "start", start),
        mock.patch.object(tree.Tree, "_combine", combine),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield counts


def wrapped(strategy, tensors, numel, per_bucket):
    model = nn.ParameterList(torch.ones(numel) for _ in range(tensors))
    options = {"transport": "collective", "bucket_mb": per_bucket * numel * 4 / 2**20}
    return model, distopt.wrap(model, torch.optim.AdamW(model.parameters()), strategy | options)


def step(model, optimizer):
    torch.stack([param.sum() for param in model.parameters()]).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def large_plan(strategy, size, tensors):
    """For matrices of 1,100 x 1,100 and their biases, in buckets of 25 MiB."""
    chain = Chain(resolve(distopt.Strategy(strategy), places(size), size))
    shapes = [(1100, 1100), (1100,)] * (tensors // 2)
    specs = [
        ParamSpec(f"p{index}", shape, "float32", 1100 ** len(shape), 0, 0, 2, bool(chain.recipes))
        for index, shape in enumerate(shapes)
    ]
    plan = Plan(specs, chain.policy, Setting(25 * 2**20, "collective", "nccl"), range(size), chain.lines())
    str(plan)
    return plan


def timed(work, *args):
    start = time.perf_counter()
    return work(*args), time.perf_counter() - start


def row(name, size, tensors):
    plan, planning = timed(large_plan, STRATEGIES[name], size, tensors)
    padding = sum(bucket.size for bucket in plan._buckets) / sum(spec.numel for spec in plan._specs) - 1
    with first_of(size) as counts:
        (model, optimizer), wrapping = timed(wrapped, STRATEGIES[name], tensors, 2048, 128)
        step(model, optimizer)
        counts.clear()
        _, stepping = timed(step, model, optimizer)
        optimizer.close()
    times = f"{planning:.2f} | {padding:.1%} | {wrapping:.1f} | {stepping:.2f}"
    return f"| {name} | {size:,} | {times} | {counts['collectives']:,} | {counts['control bytes']:,} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tensors", type=int, default=10_000)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 4096], help="powers of 2, from 16")
    args = parser.parse_args()
    if any(size < 16 or size & (size - 1) for size in args.ranks):
        parser.error("--ranks takes powers of 2, from 16")
    torch.set_num_threads(1)
    print("| Strategy | Ranks | Plan, s | Padding | `wrap`, s | Step, s | Collectives | Control bytes |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in STRATEGIES:
        for size in args.ranks:
            print(row(name, size, args.tensors), flush=True)


if __name__ == "__main__":
    main()
