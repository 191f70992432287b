"""The benchmark runs, measures what it says, and notices a contender that trains something else."""

import mmap
import os
import re
import shutil
import sys
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch.distributed as dist

from distopt import DistoptError
from distopt.demo import race
from tests import ranks
from tests.launch.commands import ROOT, python
from tests.ranks import on_ranks, rank

FOLDER = ROOT / "launch/benchmarks"
QUICK = ["--miniature", "--rounds=2", "--steps=1"]
MIB = 2**20


def load(name):
    """Also on the ranks, which lack the folder on their path."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    return import_module(name)


def quick(name, *arguments):
    step = load("step")
    return step.adjusted(step.SCENARIOS[name], step.parse([*QUICK, *arguments]))


def cells(output, title):
    return re.search(rf"^\| {re.escape(title)} \| (.*) \|$", output, re.MULTILINE)[1].split(" | ")


NO_NAMESPACES, NO_PSS = load("network").obstacle(), load("memory").obstacle()


@pytest.mark.slow
def test_all_peers_race_and_only_a_wrong_update_fails_the_run():
    name, wrong = "one-host" if NO_NAMESPACES else "two-hosts", "{clip: {max_norm: 1e-9}}"
    output = python(FOLDER / "step.py", name, *QUICK, f"--strategy={wrong}", expect=1)
    for contender in quick(name).contenders.values():
        assert contender.obstacle() or cells(output, contender.title)
    assert NO_NAMESPACES or cells(output, "distopt, sharded, into forward")[0] == "p2p"
    assert re.search(rf"differ from those of ddp: {re.escape(wrong)} by [\d.e-]+\. Disregard", output), output


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("name", ["lamb", "cnn", "tiny-tensors", "host-cost"])
def test_the_other_rules_and_models_agree_with_their_peers(name):
    measure, scenario = load("measure"), quick(name)
    assert "agree" in measure.check_losses(scenario, measure.time_in_turns(scenario))


@on_ranks(2)
def test_clipped_losses_are_checked_against_the_untimed_oracle():
    measure, scenario = load("measure"), quick("clip", "--steps=5", "--strategy={clip: false}")
    outcome = measure.time_in_turns(scenario)
    # On a model this small, torch's own norm is good enough: the timed peer clips as the oracle does.
    assert outcome.results["ddp"].losses[0] == pytest.approx(outcome.untimed_oracle.losses[0], abs=1e-5)
    outcome.results["ddp"].losses[0][-1] += 1
    with pytest.raises(DistoptError, match=r"with a float64 norm: \{clip: false\} by [\d.e-]+\. Disregard"):
        measure.check_losses(scenario, outcome)


@on_ranks(2)
def test_host_cost_takes_the_norm_without_clipping():
    scenario = quick("host-cost")
    run = load("measure").Run(scenario.contenders["clip-forward"], scenario.workload)
    run.train(1)
    last = run._trainer.optimizer.last_step
    assert last.grad_norm > 0 and last.clip_coefficient == 1


@on_ranks(2)
def test_the_practical_limit_updates_and_copies_half_of_the_elements():
    scenario = quick("one-host")
    run = load("measure").Run(scenario.contenders["limit"], scenario.workload)
    limit = run._trainer
    before = limit.share.clone()
    run.train(1)
    assert before.numel() == sum(parameter.numel() for parameter in run.model.parameters()) // 2
    assert limit.copy.equal(limit.share) and not limit.share.equal(before)


@on_ranks(2)
def test_the_floor_can_borrow_weights_without_disturbing_them():
    measure, scenario = load("measure"), replace(quick("large-gpt"), needs_gib=1)
    outcome = measure.time_in_turns(scenario)
    assert "agree" in measure.check_losses(scenario, outcome)
    floor = outcome.results["floor"].losses[0]
    assert floor[measure.BATCHES] != floor[0]


@pytest.mark.skipif(bool(NO_NAMESPACES), reason=str(NO_NAMESPACES))
def test_stage_1_sends_half_as_much_again_as_ddp():
    def table():
        scenario = replace(quick("traffic", "--only=stage1-p2p"), steps=4)
        with ranks.real_message_sizes():  # The headers of tiny messages would be a tenth of the traffic.
            return load("report").table(scenario, load("measure").traffic(scenario))

    pool = ranks.Pool(2)  # Its ranks leave the machine's network, so no other test may have them.
    try:
        status, output = pool.run(table)[0]
    finally:
        pool.close()
    assert status == "ok", output
    assert float(cells(output, "distopt, stage 1, p2p")[-1]) == pytest.approx(1.5, abs=0.05)


@pytest.mark.skipif(bool(NO_PSS), reason=str(NO_PSS))
@on_ranks(2)
def test_the_peak_sees_freed_memory_and_counts_shared_pages_once():
    def filled(descriptor, mib):
        pages = mmap.mmap(descriptor, mib * MIB, mmap.MAP_PRIVATE if descriptor < 0 else mmap.MAP_SHARED)
        for offset in range(0, len(pages), mmap.PAGESIZE):
            pages[offset] = 1
        return pages

    with open(os.memfd_create("shared"), "r+b") as own:
        own.truncate(64 * MIB)
        path = load("network").gather(f"/proc/{os.getpid()}/fd/{own.fileno()}")[0]
        peak = load("memory").Peak()
        with open(path, "r+b") as file, filled(file.fileno(), 64):
            filled(-1, 48).close()
            dist.barrier()
            peak.update()
            dist.barrier()
    assert peak.mib == pytest.approx(64 / 2 + 48, abs=8)


@pytest.mark.skipif(bool(NO_PSS), reason=str(NO_PSS))
@on_ranks(2)
def test_memory_is_measured_while_training():
    result = load("measure").peak_memory(quick("memory"), "overlap")
    assert result.figures[0] > 0 and len(result.losses) == 2 and result.transport


@on_ranks(2)
def test_a_turn_times_the_slowest_rank_and_not_its_pending_work():
    class Runner:
        now, steps = 0.0, 0

        def step(self):
            self.now += 1 + rank()
            self.steps += 1

        def finish(self):
            self.now += 100

    runner = Runner()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: runner.now)
        assert race.take_turns({"a": runner}, rounds=3, steps=4) == {"a": [2, 2, 2]}
    assert runner.steps == race.WARM_UP_STEPS + 3 * 5


@pytest.fixture
def step(monkeypatch, tmp_path):
    """The command on a copy of its page, with made-up figures."""
    step, measure = load("step"), load("measure")
    given = {"floor": [0.1, 0.2], "limit": [0.11, 0.22], "zero": [0.15, 0.4], "fast": [0.12, 0.24]}

    def outcome(scenario):
        return measure.Outcome(
            {name: measure.Result(given.get(name, [0.3, 0.6]), [[3.0, 2.0]]) for name in scenario.contenders}
        )

    monkeypatch.setattr(step, "measure", outcome)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(step.pages, "ROOT", tmp_path)
    monkeypatch.setattr(step.pages, "RESULTS", Path(shutil.copy(step.pages.RESULTS, tmp_path)))
    return step


@pytest.mark.slow
def test_write_replaces_one_table_and_draws_the_chart(step):
    def read(name):
        return step.pages.read(step.pages.RESULTS, f"step.py {name}")

    others = {name: read(name) for name in step.SCENARIOS if name != "one-host"}
    step.main(["one-host", "--write"])
    (ours,) = (row for row in read("one-host") if row["Contender"].endswith("`fast`"))
    assert list(ours.values())[2:] == ["180", "1.20", "0.70", "0.65 to 0.75"]
    assert others == {name: read(name) for name in others}
    assert ">1.20</text>" in (step.pages.ROOT / "docs/performance.svg").read_text()
    first = load("pages").read(step.pages.ROOT / "README.md", "headline.py")[0]
    assert [first[key] for key in ("distopt", "Ratio", "That peer")] == [
        "180 ms",
        "0.70",
        "ZeroRedundancyOptimizer",
    ]


def test_the_readme_has_the_figures_of_the_manual():
    headline = load("headline")
    for page, cases in (
        ("README.md", headline.HEADLINES),
        ("docs/performance.md", headline.HEADLINES + headline.OTHERS),
    ):
        assert headline.table(cases) in (ROOT / page).read_text(encoding="utf-8")
        assert len(load("pages").read(ROOT / page, "headline.py")) == len(cases)
    assert headline.table(headline.HEADLINES).count("Measured on") == 1


def test_the_practical_limit_is_no_peer(step, capsys):
    step.main(["one-host"])
    output = capsys.readouterr().out
    assert cells(output, "Practical limit")[2:4] == ["1.10", "0.64"]
    assert cells(output, "ZeroRedundancyOptimizer")[3] == "1.00"


@pytest.mark.parametrize("name", ["clip", "host-cost"])
def test_write_fills_the_block_of_a_scenario(step, name):
    step.main([name, "--write"])
    titles = [contender.title for contender in step.SCENARIOS[name].contenders.values()]
    assert [row["Contender"] for row in step.pages.read(step.pages.RESULTS, f"step.py {name}")] == titles


def test_a_missing_peer_is_skipped_with_the_remedy(step, monkeypatch, capsys):
    peers = step.SCENARIOS["one-host"].contenders
    monkeypatch.setitem(peers, "deepspeed", replace(peers["deepspeed"], needs="not_installed"))
    step.main(["one-host"])
    output = capsys.readouterr().out
    assert "Skipped DeepSpeed ZeRO-2: not_installed is not installed. Run `pip install" in output
    assert "| DeepSpeed" not in output


def test_two_hosts_without_iproute2(step, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match="No result for: two-hosts"):
        step.main(["two-hosts"])
    assert re.search("Install iproute2|only on Linux", capsys.readouterr().out)


def test_a_nan_loss_does_not_agree():
    measure = load("measure")
    losses = {"ddp": 2.0, "zero": float("nan")}
    outcome = measure.Outcome({name: measure.Result([1], [[3.0, loss]]) for name, loss in losses.items()})
    with pytest.raises(DistoptError, match="zero by nan"):
        measure.check_losses(quick("one-host"), outcome)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["one-hots"], "Choose from: one-host"),
        (["lamb", "--only=zero"], "unknown contender zero"),
        (["--strategy={shardde: true}"], "Did you mean 'sharded'"),
        (["--strategy=missing.yaml"], "missing.yaml is no file"),
        (["--write", "--only=ddp"], "whole scenarios"),
        (["--rounds=0"], "at least 1"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        load("step").parse(arguments)
    assert message in capsys.readouterr().err
