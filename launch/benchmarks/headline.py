"""The figures of the README and the manual. They are copied from results.md, so they cannot disagree."""

from collections.abc import Iterator

import pages

RATIO = "Ratio to the best peer"
STEP, MEMORY = ("Step (ms)", "ms"), ("Above the floor (MiB)", "MiB")
FAST, ZERO3 = "distopt, `fast`", "distopt, `zero3`"

# The label and the tokens, then step.py's scenario, distopt's row there, and the column with its unit.
HEADLINES = [
    ("`fast`, step on one host, in CPU shared memory", 64, "one-host", FAST, STEP),
    ("The same over sockets, as the peers run", 64, "one-host", f"{FAST}, p2p", STEP),
    ("`fast`, step with a realistic batch", 1024, "1024-tokens", FAST, STEP),
    ("`fast`, step on two hosts at 2 Gbit/s", 192, "two-hosts", FAST, STEP),
    ("`fast`, peak memory above forward and backward", 64, "memory", FAST, MEMORY),
    ("`zero3`, step on one host, in CPU shared memory", 64, "zero3", ZERO3, STEP),
    ("`zero3`, step on two hosts at 2 Gbit/s", 192, "zero3-two-hosts", ZERO3, STEP),
    ("Muon under `fast`, step on one host", 64, "muon", FAST, STEP),
    ("Muon under `fast`, step with a realistic batch", 1024, "muon-1024-tokens", FAST, STEP),
    ("Muon under FSDP2, step on one host", 64, "muon-fsdp", "FSDP2 + distopt", STEP),
]
OTHERS = [
    ("`fast` with clipping", 64, "clip", f"{FAST}, torch's `clip_grad_norm_`", STEP),
    ("`fast`, in a loop that edits every gradient by rows", 64, "edits", FAST, STEP),
    ("`fast`, a GPT of 332M parameters", 64, "large-gpt", FAST, STEP),
    ("`fast`, a tiny GPT, where Python's time is all", 4, "host-cost", FAST, STEP),
    ("`zero3`, a Llama", 64, "zero3-llama", ZERO3, STEP),
    ("Muon under `fast`, a Llama", 64, "muon-llama", FAST, STEP),
    ("LAMB with clipping", 64, "lamb", "distopt, stage 2", STEP),
    ("`slow_link` at 2 Gbit/s", 192, "compress", "distopt, `slow_link`", STEP),
    ("`slow_link` at 500 Mbit/s", 192, "slow-link", "distopt, `slow_link`", STEP),
    ("Peak memory with the update during backward", 64, "memory", "distopt, sharded, overlap", MEMORY),
    ("The same with 8-bit state", 64, "memory", "distopt, sharded, overlap, int8", MEMORY),
]
Cases = list[tuple[str, int, str, str, tuple[str, str]]]


def _rows(cases: Cases) -> Iterator[list[str]]:
    for label, tokens, scenario, title, (column, unit) in cases:
        rows = pages.read(pages.RESULTS, f"step.py {scenario}")
        for ours in (row for row in rows if row["Contender"] == title):
            peers = [row for row in rows if not row["Transport"] and row[RATIO] == "1.00"]
            peer = min(peers, key=lambda row: float(row[column]))
            figures = (f"{row[column]} {unit}" for row in (ours, peer))
            yield [label, f"{tokens:,}", *figures, ours[RATIO], peer["Contender"]]


def table(cases: Cases) -> str:
    lines = ["| | Tokens per rank | distopt | Best peer | Ratio | That peer |", "|---|--:|--:|--:|--:|---|"]
    lines += [f"| {' | '.join(row)} |" for row in _rows(cases)]
    machines = dict.fromkeys(pages.machine_of(f"step.py {case[2]}") for case in cases)
    return "\n".join([*lines, "", *(f"Measured on {machine}" for machine in machines)])


def write() -> None:
    pages.write(pages.ROOT / "README.md", "headline.py", table(HEADLINES))
    pages.write(pages.ROOT / "docs/performance.md", "headline.py", table(HEADLINES + OTHERS))
