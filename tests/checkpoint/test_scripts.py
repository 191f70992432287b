"""The resumable script, its soak test and the benchmark, in small."""

import re
import sys

import pytest
import torch

from distopt.checkpoint.offline import Opened
from tests.launch.commands import python, torchrun


@pytest.mark.slow
def test_the_soak_test_passes_with_one_kill():
    output = python("launch/soak.py", "--kills=1", "--steps=100", "--seed=2")
    assert "1 kills and 2 starts" in output and "bit-identical" in output


@pytest.mark.slow
def test_the_script_resumes_on_another_number_of_ranks(tmp_path):
    options = (
        f"launch/resumable.py --root {tmp_path} --steps 20 --save-every 10 --width 16 --dropout 0".split()
    )
    two = torchrun(*options)
    expected = (tmp_path / "checkpoint-000002").rename(tmp_path / "expected")
    one = python(*options)
    assert "started on 2 ranks" in two and "started on 1 ranks\nresumed after step 10" in one
    torch.testing.assert_close(weights(tmp_path / "checkpoint-000002"), weights(expected), rtol=0, atol=1e-4)


def weights(path):
    with Opened(path) as opened:
        return opened.view.model("head.weight").read()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_benchmark_runs():
    output = python("launch/benchmarks/checkpoint.py", "--scale=0.1", "--rounds=1", "--only=distopt")
    assert len(re.findall(r"^\| distopt: .* \| \d+ \|$", output, re.MULTILINE)) == 4
    output = python("launch/benchmarks/checkpoint.py", "--tensors=20", "--rounds=1")
    assert "CPU time per parameter" in output and re.search(
        r"^\| ZeRO: load .* 1\.00 \|", output, re.MULTILINE
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("scenario", ["store", "export"])
def test_the_benchmark_of_weights_runs(scenario):
    output = python("launch/benchmarks/weights.py", scenario, "--scale=0.1", "--rounds=1", "--nproc=2")
    assert re.search(r"^\| distopt: .*\n.* 1\.00 \|", output, re.MULTILINE)
