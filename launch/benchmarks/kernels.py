"""Step time of distopt.optim against each peer's fastest mode, and against a plain memory stream.

    python launch/benchmarks/kernels.py [--threads 1 --threads 2] [--case lamb] [--kernel auto]

The contenders take turns, one step each, on the same weights and gradients. Times are medians; a speed-up
is the median of the ratios within a round. Exits with 1 if a target is missed. LARS and LAMB need timm.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import torch
from reference import GPT
from torch import Tensor

from distopt import optim

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.timm_oracle import timm_optimizer

Step = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    optimizer: str
    options: dict[str, Any]
    small: bool
    target: float
    """The least speed-up over the peer."""
    states: int

    @property
    def title(self) -> str:
        return f"{self.optimizer}, {'2,000 x 512' if self.small else 'reference model'}"


DECAYED = {"lr": 1e-3, "weight_decay": 0.01}
CASES = {
    "adamw": Case("AdamW", DECAYED, small=False, target=1 / 1.05, states=2),
    "adagrad": Case("Adagrad", {"lr": 1e-3}, small=False, target=1 / 1.05, states=1),
    "sgd": Case("SGD", {"lr": 1e-3, "momentum": 0.9}, small=False, target=1 / 1.05, states=1),
    "lamb": Case("LAMB", DECAYED, small=False, target=3.5, states=2),
    "lars": Case("LARS", {**DECAYED, "momentum": 0.9}, small=False, target=2, states=1),
    "adamw-small": Case("AdamW", DECAYED, small=True, target=3, states=2),
    "lamb-small": Case("LAMB", DECAYED, small=True, target=10, states=2),
}


def peers(case: Case, params: list[Tensor]) -> dict[str, Step]:
    if hasattr(torch.optim, case.optimizer):
        return {"torch fused": getattr(torch.optim, case.optimizer)(params, **case.options, fused=True).step}
    peer = getattr(timm_optimizer(case.optimizer.lower()), case.optimizer.capitalize())
    # timm's LAMB also clips by default, which is more work than distopt is asked to do.
    options = {**case.options, "max_grad_norm": None} if case.optimizer == "LAMB" else case.options
    return {
        "timm foreach": peer(params, **options, foreach=True).step,
        "timm loop": peer(params, **options, foreach=False).step,
    }


def stream(size: int, states: int) -> Step:
    """The traffic of a one-pass update, on flat buffers: read gradients, read and write weights and state."""
    weights, grads, *others = (torch.ones(size) for _ in range(2 + states))

    def step() -> None:
        weights.add_(grads)
        for other in others:
            other.neg_()

    return step


def measure(case: Case, kernel: str, rounds: int) -> dict[str, list[float]]:
    torch.manual_seed(0)
    params: list[Tensor] = list(GPT().parameters())
    if case.small:
        params = [torch.nn.Parameter(torch.randn(512)) for _ in range(2000)]
    grads = [torch.randn_like(param) / 100 for param in params]
    contenders = {
        "distopt": getattr(optim, case.optimizer)(params, **case.options, kernel=kernel).step,
        "stream": stream(sum(param.numel() for param in params), case.states),
        **peers(case, params),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(-2, rounds):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.detach()  # A new tensor at every step, as after `zero_grad`.
            start = time.perf_counter()
            contenders[name]()
            if turn >= 0:
                times[name].append(1000 * (time.perf_counter() - start))
    return times


@click.command(help=__doc__)
@click.option("--threads", type=click.IntRange(1), multiple=True, default=(1, 2))
@click.option("--case", "names", type=click.Choice(list(CASES)), multiple=True, default=tuple(CASES))
@click.option("--kernel", default="auto")
@click.option("--rounds", type=click.IntRange(1), default=15)
def main(threads: tuple[int, ...], names: tuple[str, ...], kernel: str, rounds: int) -> None:
    click.echo("| Case | Threads | distopt, ms | Stream, ms | Peer | Peer, ms | Speed-up | Target |")
    click.echo("|---" * 8 + "|")
    missed = False
    for case in (CASES[name] for name in names):
        for count in threads:
            torch.set_num_threads(count)
            times = measure(case, kernel, rounds)
            medians = {name: statistics.median(values) for name, values in times.items()}
            ours, plain = medians.pop("distopt"), medians.pop("stream")
            peer = min(medians, key=medians.__getitem__)
            speedup = statistics.median(a / b for a, b in zip(times[peer], times["distopt"], strict=True))
            missed |= speedup < case.target
            click.echo(
                f"| {case.title} | {count} | {ours:.1f} | {plain:.1f} | {peer} | {medians[peer]:.1f} "
                f"| {speedup:.2f}x | {case.target:.2f}x{', missed' if speedup < case.target else ''} |"
            )
    sys.exit(missed)


if __name__ == "__main__":
    main()
