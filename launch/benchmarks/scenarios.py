"""The scenarios of step.py: what is measured, on which work, among whom. To add a row, add a line here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import contenders
import memory
import muon_contenders as muon
import network
import psutil
import workloads
from contenders import (
    ADAMW_RULE,
    CLIP_RULE,
    DDP,
    FLOOR,
    LAMB_RULE,
    LARS_RULE,
    LIMIT,
    PEERS,
    TINY_BUCKETS_RULE,
    Contender,
    Rule,
)
from workloads import Workload, gpt

from distopt import Strategy

ORACLE = "ddp"
"""A contender of every scenario. The others must have its losses, unless there is an untimed oracle."""


@dataclass(frozen=True)
class Scenario:
    workload: Workload
    contenders: Mapping[str, Contender]
    rule: Rule = ADAMW_RULE
    measure: Literal["time", "memory", "traffic"] = "time"
    two_hosts: bool = False
    link: network.Link = network.Link()  # noqa: RUF009
    lossy: bool = False
    """Some contenders change the result, so the table has each one's loss."""
    ranks: int = 2
    rounds: int = 15
    steps: int = 2
    needs_gib: int = 0
    untimed_oracle: Contender | None = None
    """Trains after a race for time, and gives the losses that the contenders must have."""

    def obstacle(self) -> str | None:
        """Why it cannot run here, and the remedy."""
        if (free := psutil.virtual_memory().available / 2**30) < self.needs_gib:
            return f"it needs {self.needs_gib} GiB of memory, and {free:.0f} are free. Use a larger machine."
        if reason := self.contenders[ORACLE].obstacle():
            return reason
        if self.two_hosts or self.measure == "traffic":
            return network.obstacle()
        return memory.obstacle() if self.measure == "memory" else None


_STRATEGIES: dict[str, tuple[str, dict[str, object]]] = {
    "plain": ("no strategy", {}),
    "stage1": ("stage 1", {"sharded": True}),
    "stage2": ("stage 2", {"sharded": {"stage": 2}}),
    "overlap": ("sharded, overlap", {"sharded": True, "overlap": True}),
    "forward": ("sharded, into forward", {"sharded": True, "overlap": {"into": "forward"}}),
    "stage2-forward": ("stage 2, into forward", {"sharded": {"stage": 2}, "overlap": {"into": "forward"}}),
    "int8": ("sharded, overlap, int8", {"sharded": True, "overlap": True, "precision": {"state": "int8"}}),
    "zero3": ("`zero3`", Strategy("zero3").to_dict()),
    "fast": ("`fast`", Strategy("fast").to_dict()),
    "compress": ("`slow_link`", Strategy("slow_link").to_dict()),
    "lamb-forward": ("LAMB, into forward", {"sharded": True, "lars": True, "overlap": {"into": "forward"}}),
    # The norm is taken, but never reaches this limit, so the losses are those of a run without clipping.
    "clip-forward": (
        "stage 2, clip, into forward",
        {"sharded": {"stage": 2}, "clip": {"max_norm": 1e9}, "overlap": {"into": "forward"}},
    ),
}


def _ours(*names: str, rule: Rule = ADAMW_RULE) -> dict[str, Contender]:
    """distopt under those strategies. A name that ends in `-p2p` also fixes the transport."""
    found = {}
    for name in names:
        title, strategy = _STRATEGIES[name.removesuffix("-p2p")]
        if name.endswith("-p2p"):
            title, strategy = f"{title}, p2p", strategy | {"transport": "p2p"}
        exact = strategy.keys().isdisjoint({"precision", "compress", "lars"})
        found[name] = replace(rule.under(title, strategy), same_losses=exact)
    return found


def _compressed(link: network.Link, rounds: int) -> Scenario:
    peers = {"floor": FLOOR, ORACLE: contenders.PEERS_ON_A_LINK["ddp"]} | contenders.LOSSY_PEERS
    ours = _ours("forward", "compress")
    return Scenario(gpt(192), peers | ours, two_hosts=True, link=link, lossy=True, rounds=rounds)


_ALL = {"floor": FLOOR, **PEERS}
_DUEL = {"floor": FLOOR, ORACLE: DDP, **_ours("fast")}
_SHARDED_WEIGHTS = {
    "floor": FLOOR,
    ORACLE: Contender("FSDP2, resharding", partial(contenders.fsdp2, reshards=True)),
    "deepspeed": Contender(
        "DeepSpeed ZeRO-3", partial(contenders.deepspeed, zero=contenders.ZERO_3), needs="deepspeed"
    ),
    **_ours("zero3"),
}
_BUCKET_SIZES = {
    f"{size}mb": ADAMW_RULE.under(f"{size} MiB", _STRATEGIES["overlap"][1] | {"bucket_mb": size})
    for size in (2, 4, 8, 16, 32)
}

SCENARIOS = {
    "one-host": Scenario(
        gpt(64),
        {"floor": FLOOR, "limit": LIMIT} | PEERS | _ours("fast", "plain", "stage1", "overlap", "fast-p2p"),
    ),
    "two-hosts": Scenario(
        gpt(192),
        {"floor": FLOOR} | contenders.PEERS_ON_A_LINK | _ours("fast", "overlap", "forward"),
        two_hosts=True,
        rounds=10,
    ),
    "compress": _compressed(network.Link(), rounds=12),
    "slow-link": _compressed(network.Link(mbit=500), rounds=6),
    "far-link": _compressed(network.Link(round_trip_ms=20), rounds=8),
    "round-trips": Scenario(
        workloads.NARROW_GPT,
        {"floor": FLOOR, ORACLE: contenders.DDP_TINY_BUCKETS}
        | _ours(
            "plain", "overlap", "forward", "clip-forward", "lamb-forward", "compress", rule=TINY_BUCKETS_RULE
        ),
        TINY_BUCKETS_RULE,
        two_hosts=True,
        link=network.Link(round_trip_ms=20),
        rounds=5,
    ),
    "memory": Scenario(
        gpt(64),
        _ALL | _ours("fast", "plain", "stage1", "overlap", "overlap-p2p", "forward-p2p", "int8"),
        measure="memory",
        rounds=3,
        steps=5,
    ),
    "clip": Scenario(
        gpt(64),
        {"floor": FLOOR, "limit": LIMIT, ORACLE: contenders.DDP_CLIP, "fast": contenders.FAST_CLIP}
        | _ours("stage2", "stage2-forward", rule=CLIP_RULE),
        CLIP_RULE,
        untimed_oracle=contenders.DDP_EXACT_CLIP,
    ),
    "edits": Scenario(
        gpt(64), {"floor": FLOOR, ORACLE: contenders.DDP_BY_ROWS, "fast": contenders.FAST_BY_ROWS}
    ),
    "lamb": Scenario(
        gpt(64),
        {"floor": FLOOR, ORACLE: contenders.DDP_LAMB} | _ours("stage2", "stage2-forward", rule=LAMB_RULE),
        LAMB_RULE,
    ),
    "muon": Scenario(gpt(64), {"floor": FLOOR} | muon.WHOLE, muon.RULE, rounds=8, steps=1),
    "muon-1024-tokens": Scenario(gpt(1024), {"floor": FLOOR} | muon.WHOLE, muon.RULE, rounds=4, steps=1),
    "muon-llama": Scenario(workloads.LLAMA, {"floor": FLOOR} | muon.WHOLE, muon.RULE, rounds=8, steps=1),
    "muon-fsdp": Scenario(gpt(64), {"floor": FLOOR} | muon.SHARDED, muon.RULE, rounds=8, steps=1),
    "zero3": Scenario(gpt(64), _SHARDED_WEIGHTS, rounds=10),
    "zero3-llama": Scenario(workloads.LLAMA, _SHARDED_WEIGHTS, rounds=8),
    "zero3-two-hosts": Scenario(gpt(192), _SHARDED_WEIGHTS, two_hosts=True, rounds=6),
    "cnn": Scenario(
        workloads.CNN,
        {"floor": FLOOR, ORACLE: contenders.DDP_LARS, "ddp-sgd": contenders.DDP_SGD}
        | _ours("stage2", "overlap", rule=LARS_RULE),
        LARS_RULE,
        rounds=40,
    ),
    "tiny-tensors": Scenario(
        workloads.TINY_TENSORS,
        {"floor": FLOOR, ORACLE: DDP, "ddp-copying": contenders.DDP_COPYING}
        | _ours("fast", "plain", "overlap"),
        rounds=40,
    ),
    "host-cost": Scenario(
        workloads.NARROW_GPT,
        {"floor": FLOOR, ORACLE: contenders.DDP_TINY_BUCKETS}
        | _ours("fast", "plain", "overlap", "clip-forward", rule=TINY_BUCKETS_RULE)
        | _ours("plain-p2p", "overlap-p2p", "clip-forward-p2p", rule=TINY_BUCKETS_RULE),
        TINY_BUCKETS_RULE,
        rounds=30,
        steps=10,
    ),
    "large-gpt": Scenario(workloads.LARGE_GPT, _DUEL, rounds=4, steps=1, needs_gib=19),
    "256-tokens": Scenario(gpt(256), _DUEL, steps=1),
    "1024-tokens": Scenario(gpt(1024), _ALL | _ours("fast"), rounds=4, steps=1),
    "buckets": Scenario(gpt(64), {"floor": FLOOR, ORACLE: DDP} | _BUCKET_SIZES),
    "traffic": Scenario(
        gpt(64),
        PEERS | _ours("plain-p2p", "stage1-p2p", "stage2-p2p", "overlap-p2p", "compress-p2p"),
        measure="traffic",
        steps=2,
    ),
}
