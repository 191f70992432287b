"""Time and peak memory of a training step on the reference model, for distopt and its peers.

    python launch/benchmarks/step.py [--measure time|memory] [CONTENDER ...]

For time, all contenders live in the same processes and take turns, so that a machine's changing load
falls on all alike. For memory, each gets fresh processes. Runs on the CPU, on Linux and macOS.
"""

import argparse
import platform
import resource
import statistics
import sys
import time
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from contenders import BASELINE, CONTENDERS, FLOOR, Trainer
from reference import GPT, VOCABULARY

from distopt.demo.launcher import run_on_ranks

TOKENS = 64
WARM_UP_STEPS = 3  # DDP rebuilds its buckets in the second step.
MEMORY_STEPS = 8
LOSS_TOLERANCE = 1e-4


@dataclass
class Run:
    """One contender on one rank. All contenders see the same weights at the start, and the same batches."""

    trainer: Trainer
    batches: torch.Tensor
    losses: list[float] = field(default_factory=list)

    @classmethod
    def start(cls, name: str, args: argparse.Namespace) -> "Run":
        torch.manual_seed(0)
        model = GPT()
        del model.blocks[args.layers :]
        # A few batches in a cycle: the model learns them, so a wrong update shows in the losses.
        generator = torch.Generator().manual_seed(dist.get_rank())
        batches = torch.randint(VOCABULARY, (8, args.sequences, TOKENS + 1), generator=generator)
        return cls(CONTENDERS[name](model), batches)

    def train(self, steps: int) -> float:
        """Seconds per step, until the slowest rank has finished."""
        dist.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            self.losses.append(self.trainer.step(self.batches[len(self.losses) % len(self.batches)]).item())
        self.trainer.finish()
        dist.barrier()
        return (time.perf_counter() - start) / steps


def take_turns(args: argparse.Namespace) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Each contender's step time in each round, and its losses."""
    names = args.contenders
    runs = {name: Run.start(name, args) for name in names}
    for run in runs.values():
        run.train(WARM_UP_STEPS)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    order = torch.Generator().manual_seed(0)
    for _ in range(args.rounds):
        for index in torch.randperm(len(names), generator=order):
            seconds[names[index]].append(runs[names[index]].train(args.steps))
    return seconds, {name: run.losses for name, run in runs.items()}


def peak_mib(name: str, args: argparse.Namespace) -> float:
    Run.start(name, args).train(MEMORY_STEPS)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def report_time(args: argparse.Namespace) -> None:
    results = run_on_ranks(args.nproc, take_turns, args)
    seconds = results[0][0]
    print(f"\n| Contender | Step (ms) | Ratio to {BASELINE} | Quartiles of the ratio |\n|---|--:|--:|--:|")
    for name, times in seconds.items():
        ratios = [mine / theirs for mine, theirs in zip(times, seconds[BASELINE], strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(f"| {name} | {statistics.median(times) * 1e3:.0f} | {median:.2f} | {low:.2f} to {high:.2f} |")
    check_losses({name: torch.tensor([losses[name] for _, losses in results]) for name in seconds})


def check_losses(losses: dict[str, torch.Tensor]) -> None:
    """A fast step counts only if it trains the same model. Each tensor holds losses by rank and step."""
    expected = losses[BASELINE]
    gaps = {name: (own - expected).abs().max().item() for name, own in losses.items() if name != FLOOR}
    wrong = [f"{name} by {gap:.1e}" for name, gap in gaps.items() if not gap <= LOSS_TOLERANCE]
    if wrong:
        sys.exit(f"The losses differ from those of {BASELINE}: {', '.join(wrong)}. Disregard these timings.")
    print(
        f"\nThe losses agree within {max(gaps.values()):.1e} over {expected.shape[1]} steps, "
        f"in which they go from {expected[:, 0].mean():.2f} to {expected[:, -1].mean():.2f}."
    )


def report_memory(args: argparse.Namespace) -> None:
    peaks = {name: max(run_on_ranks(args.nproc, peak_mib, name, args)) for name in args.contenders}
    print(f"\n| Contender | Peak (MiB) | Ratio to {BASELINE} | Above the floor (MiB) |\n|---|--:|--:|--:|")
    for name, peak in peaks.items():
        print(f"| {name} | {peak:.0f} | {peak / peaks[BASELINE]:.2f} | {peak - peaks[FLOOR]:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contenders", nargs="*", help=f"any of: {', '.join(CONTENDERS)} (default: all)")
    parser.add_argument("--measure", choices=["time", "memory"], help="only this (default: both)")
    parser.add_argument("--nproc", type=int, default=2, help="ranks, of one thread each")
    parser.add_argument("--rounds", type=int, default=12, help="turns of each contender")
    parser.add_argument("--steps", type=int, default=2, help="steps in a turn")
    parser.add_argument("--sequences", type=int, default=1, help="sequences of 64 tokens per rank and step")
    parser.add_argument("--layers", type=int, default=8, choices=range(1, 9), help="fewer, for a quick try")
    args = parser.parse_args()
    if unknown := set(args.contenders) - set(CONTENDERS):
        parser.error(f"unknown contender {', '.join(unknown)}. Choose from: {', '.join(CONTENDERS)}.")
    if args.rounds < 2 or min(args.nproc, args.steps, args.sequences) < 1:
        parser.error("a count is too small. Give at least 2 rounds, and at least 1 for the others.")
    args.contenders = list(dict.fromkeys([FLOOR, BASELINE, *(args.contenders or CONTENDERS)]))

    print(f"torch {torch.__version__} on {platform.machine()}, {args.nproc} ranks, {args.layers} layers")
    if args.measure != "memory":
        report_time(args)
    if args.measure != "time":
        report_memory(args)


if __name__ == "__main__":
    main()
