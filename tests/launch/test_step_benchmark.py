"""The benchmark runs, and notices a contender that trains something else. Its figures are not tested."""

from importlib import import_module

import pytest
import torch

from tests.launch.commands import ROOT, python

# The peer, ZeroRedundancyOptimizer, scripts its optimizers on import.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")

SMALL = ["launch/benchmarks/step.py", "--layers=1", "--rounds=2", "--steps=1"]


@pytest.fixture
def step(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "launch/benchmarks")
    return import_module("step")


def test_all_contenders_take_turns_and_agree(step):
    output = python(*SMALL, "--measure=time")
    assert all(f"\n| {name} | " in output for name in step.CONTENDERS)
    assert "The losses agree" in output


def test_memory_is_reported():
    assert "\n| ddp+zero | " in python(*SMALL, "--measure=memory", "floor")


@pytest.mark.parametrize("loss", [2.01, float("nan")])
def test_a_different_loss_voids_the_timings(step, loss):
    losses = {step.BASELINE: torch.tensor([[3.0, 2.0]]), "other": torch.tensor([[3.0, loss]])}
    with pytest.raises(SystemExit, match="other by"):
        step.check_losses(losses)
