"""Races on GPUs. `python3 launch/run.py gpu` runs them all; for one of them:

    python launch/benchmarks/gpu.py masters|lamb|muon|gpt2|gpt2-muon [--cards N] [--sequences N] [--rehearse]

The contenders take turns. A ratio is the median of those within a round. docs/accelerators.md has the method.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import report
import torch
from contenders import ADAMW, CLIP_RULE, DDP_CLIP, FAST_CLIP, FLOOR, LAMB, fused_adamw
from measure import check_losses, measure
from muon_contenders import MUON, WHOLE
from scenarios import ORACLE, Scenario
from torch import Tensor
from workloads import Batch, Workload

from distopt import DistoptError, kernels, optim
from distopt.demo import race
from distopt.demo.launcher import run_on_ranks
from distopt.demo.model import GPT
from distopt.kernels import interface

# Read: a bf16 weight and gradient, and three fp32 values. Written: all but the gradient.
MASTERS_BYTES = 30
STRATEGIES = {
    "no sharding": {},
    "stage 2": {"sharded": {"stage": 2}},
    "stage 2, into forward": {"sharded": {"stage": 2}, "overlap": {"into": "forward"}},
}


@dataclass(frozen=True)
class Setup:
    device_type: str
    vocabulary: int
    context: int
    width: int
    layers: int
    rounds: int
    repeats: int
    """Of an update, before the host waits for the device."""
    sequences: int = 8

    def device(self) -> torch.device:
        if self.device_type == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        return torch.empty(0, device=self.device_type).device

    def batch(self) -> Batch:
        text = torch.randint(self.vocabulary, (self.sequences, self.context + 1)).to(self.device())
        return text[:, :-1], text[:, 1:]


REAL = Setup("cuda", 50257, 1024, 768, 12, rounds=9, repeats=20)
REHEARSAL = Setup("cpu", 256, 8, 24, 2, rounds=2, repeats=2)


class GPT2(GPT):
    """With a tied head, and under autocast."""

    def __init__(self, setup: Setup) -> None:
        with setup.device():
            super().__init__(setup.vocabulary, setup.context, setup.width, setup.layers, heads=12)
        self.head.weight = torch.nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            return super().forward(tokens).float()


@dataclass
class Repeated:
    work: Callable[[], object]
    setup: Setup

    @torch.no_grad()
    def step(self) -> None:
        for _ in range(self.setup.repeats):
            self.work()
        torch.get_device_module(self.setup.device_type).synchronize()

    def finish(self) -> None:
        pass


def in_turns(setup: Setup, contenders: dict[str, Callable[[], object]]) -> tuple[str, float]:
    """A table, and the second contender's time as a multiple of the first one's."""
    runners = {name: Repeated(work, setup) for name, work in contenders.items()}
    seconds = race.take_turns(runners, setup.rounds, 1)
    baseline, ours, *_ = seconds.values()
    lines = ["| Contender | Time (ms) | Ratio to the first | Its quartiles |", "|---|--:|--:|--:|"]
    for name, own in seconds.items():
        ms, (low, median, high) = statistics.median(own) * 1e3 / setup.repeats, race.ratio(own, baseline)
        lines.append(f"| {name} | {ms:.3f} | {median:.2f} | {low:.2f} to {high:.2f} |")
    return "\n".join(lines), race.ratio(ours, baseline).median


def verdict(finding: str, target: str, met: bool) -> str:
    return f"{finding} The target is {target}: {'met' if met else 'MISSED'}."


def kernel_names(setup: Setup, dtype: torch.dtype) -> list[str]:
    """The one that `auto` takes, and ATen's."""
    return list(dict.fromkeys([kernels.select("auto", setup.device(), dtype).name, "fused"]))


def masters(setup: Setup) -> str:
    exact = [param.detach() for param in GPT2(setup).parameters()]
    source = exact[0].new_zeros(sum(map(Tensor.numel, exact)) * MASTERS_BYTES // 8)
    contenders = {"A copy that moves as many bytes": partial(torch.empty_like(source).copy_, source)}
    options = interface.AdamOptions(ADAMW["lr"], 0.9, 0.999, 1e-8, ADAMW["weight_decay"], decoupled=True)
    for name in kernel_names(setup, torch.bfloat16):
        kernel = kernels.select(name, setup.device(), torch.bfloat16)
        batch = interface.Batch(
            [weight.bfloat16() for weight in exact],
            [torch.randn_like(weight, dtype=torch.bfloat16 if kernel.widens else None) for weight in exact],
            {key: list(map(torch.zeros_like, exact)) for key in interface.state_names(options)},
            [weight.new_zeros(()) for weight in exact],
            list(map(Tensor.clone, exact)),
        )
        contenders[f"AdamW on `{name}`"] = partial(kernel.step, options, None, batch, interface.Scaling())
    table, ratio = in_turns(setup, contenders)
    finding = f"AdamW with bf16 weights and masters runs at {1 / ratio:.0%} of the copy's bandwidth."
    return f"{table}\n\n{verdict(finding, '85%', 1 / ratio >= 0.85)}"


def lamb(setup: Setup) -> str:
    params = list(GPT2(setup).parameters())
    for param in params:
        param.grad = torch.randn_like(param)
    contenders = {"torch's fused AdamW": fused_adamw(params).step}
    for name in kernel_names(setup, torch.float32):
        contenders[f"LAMB on `{name}`"] = optim.LAMB(params, **LAMB, kernel=name).step
    table, ratio = in_turns(setup, contenders)
    finding = f"LAMB takes {ratio:.2f} times as long as torch's fused AdamW."
    return f"{table}\n\n{verdict(finding, '1.6', ratio <= 1.6)}"


def muon(setup: Setup) -> str:
    hidden = [param for param in GPT2(setup).blocks.parameters() if param.ndim == 2]
    # As in a real gradient, a few directions are much larger than the others.
    grads = [torch.randn_like(p) / torch.arange(1, p.shape[1] + 1, device=p.device) for p in hidden]
    steps, updates = {}, {}
    for name, make, dtype in (
        ("torch's Muon", torch.optim.Muon, torch.float32),
        ("distopt's Muon", optim.Muon, torch.float32),
        ("exact", partial(optim.Muon, ns_dtype=torch.float64), torch.float64),
    ):
        params = [torch.zeros_like(param, dtype=dtype) for param in hidden]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.to(dtype)
        steps[name] = make(params, **MUON).step
        steps[name]()
        updates[name] = torch.nn.utils.parameters_to_vector(params)
    exact, _ = updates.pop("exact"), steps.pop("exact")
    errors = [f"{name} by {(own - exact).norm() / exact.norm():.2%}" for name, own in updates.items()]
    table, ratio = in_turns(replace(setup, repeats=2), steps)
    finding = f"Muon takes {ratio:.2f} times as long as torch's."
    accuracy = f"The update differs from the one in float64: {', '.join(errors)}."
    return f"{table}\n\n{accuracy}\n{verdict(finding, '1', ratio <= 1)}"


def gpt2(setup: Setup, cards: int, with_muon: bool) -> str:
    # In bf16, a weight that is rounded the other way shows in the loss. Later steps magnify that.
    rule = replace(CLIP_RULE, loss_tolerance=0.01, checked_steps=14)
    ours = {"fast": FAST_CLIP} | {name: rule.under(name, strategy) for name, strategy in STRATEGIES.items()}
    contenders = {"floor": FLOOR, ORACLE: DDP_CLIP} | ours
    if with_muon:
        rule, ours = replace(rule, loss_tolerance=0.05, checked_steps=8), {"fast": WHOLE["fast"]}
        contenders = {"floor": FLOOR, ORACLE: WHOLE["ddp"]} | ours
    workload = Workload(partial(GPT2, setup), setup.batch)
    scenario = Scenario(workload, contenders, rule, ranks=cards, rounds=setup.rounds, steps=3)
    outcome = measure(scenario)
    seconds = {name: result.figures for name, result in outcome.results.items()}
    ratio = race.ratio(seconds["fast"], seconds[ORACLE]).median
    finding = f"Under `fast`, a step takes {ratio:.2f} times as long as under DDP."
    notes = [report.conditions(scenario, outcome), check_losses(scenario, outcome)]
    return "\n".join([report.table(scenario, outcome), "", *notes, verdict(finding, "1", ratio <= 1)])


UPDATES = {"masters": masters, "lamb": lamb, "muon": muon}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("race", choices=[*UPDATES, "gpt2", "gpt2-muon"])
    parser.add_argument("--cards", type=int, default=1, help="for gpt2; the other races take one")
    parser.add_argument("--sequences", type=int, default=8, help="in each rank's batch, for gpt2")
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU")
    args = parser.parse_args()
    if args.cards < 1 or (not args.rehearse and args.cards > torch.cuda.device_count()):
        parser.error(f"torch sees {torch.cuda.device_count()} GPUs. Give 1 up to that many, or --rehearse.")
    setup = replace(REHEARSAL if args.rehearse else REAL, sequences=args.sequences)
    try:
        if args.race not in UPDATES:
            print(gpt2(setup, args.cards, with_muon=args.race == "gpt2-muon"))
        else:
            print(run_on_ranks(1, UPDATES[args.race], setup)[0])
    except DistoptError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
