import os
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import distopt
from distopt import DistoptError, kernels
from distopt.cli.doctor import doctor
from distopt.kernels import available, select
from distopt.kernels.builders import BUILDERS
from distopt.kernels.interface import Scaling
from tests.kernels.gaudi import emulated_gaudi
from tests.kernels.oracle import CPU, KERNELS, RULES, make_batch, same_bits, written

HPU = torch.device("hpu")


def test_the_best_kernel_comes_first():
    assert available(CPU, torch.float32) == available(CPU, torch.complex64) == KERNELS
    assert available(torch.device("meta"), torch.float32) == KERNELS[2:]
    assert available(CPU, torch.int64) == []


@pytest.mark.parametrize(
    ("name", "device", "dtype", "message"),
    [
        ("native", "cuda", torch.float32, "takes cpu tensors, not cuda ones. Use one of: auto, .*foreach"),
        ("hpu", "cpu", torch.float32, "takes hpu tensors"),
        ("hpu", "hpu", torch.float32, "No module named 'habana_frameworks'"),
        ("fused", "meta", torch.float32, "no fused optimizers for meta"),
        ("auto", "cpu", torch.int32, "not torch.int32"),
        ("nativ", "cpu", torch.float32, "Did you mean 'native'"),
    ],
)
def test_a_kernel_that_cannot_run_says_why(name, device, dtype, message):
    with pytest.raises(DistoptError, match=message):
        select(name, torch.device(device), dtype)


def test_the_build_variable_switches_a_kernel_off(monkeypatch, capsys):
    builder = kernels.NativeBuilder()
    monkeypatch.setenv(builder.BUILD_VAR, "0")
    assert select("auto", CPU, torch.float32).name == "fused"
    assert not builder.is_compatible(verbose=True)
    assert "DISTOPT_BUILD_NATIVE=0" in capsys.readouterr().out
    with pytest.raises(DistoptError, match="DISTOPT_BUILD_NATIVE=0"):
        builder.load()


def test_kernels_load_lazily_and_auto_does_without_the_extension():
    program = """
import sys
sys.modules["distopt.kernels._native"] = None
import torch
from distopt import kernels
print([name for name in kernels.builders.BUILDERS if f"distopt.kernels.{name}" in sys.modules])
print(kernels.select("auto", torch.device("cpu"), torch.float32).name)
print(kernels.NativeBuilder().why_not())
"""
    output = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    loaded, chosen, reason = output.splitlines()
    assert (loaded, chosen) == ("[]", "fused")
    assert "was not built" in reason


def test_the_native_builder_names_its_sources():
    builder = kernels.NativeBuilder()
    assert "module.c" in map(os.path.basename, builder.sources())
    assert (Path(builder.include_paths()[0]) / "span.h").exists()


def lists(seed=0):
    torch.manual_seed(seed)
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in [(33,), (4, 5)]]
    return [
        [torch.randn_like(p) for p in params],
        params,
        *([torch.zeros_like(p) for p in params] for _ in "mv"),
    ]


@pytest.mark.parametrize("name", ["auto", *KERNELS])
@pytest.mark.parametrize(("mode", "peer"), [(1, torch.optim.AdamW), (0, torch.optim.Adam)])
def test_multi_tensor_adam_equals_torch(name, mode, peer):
    builder = distopt.FusedAdamBuilder() if name == "auto" else BUILDERS[name]
    tensors, (grads, params, *_) = lists(), lists()
    optimizer = peer(params, lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    for step in (1, 2, 3):
        flag = torch.zeros(1, dtype=torch.int32)
        with torch.enable_grad():
            builder.load().multi_tensor_adam(65536, flag, tensors, 0.1, 0.8, 0.9, 1e-3, step, mode, 1, 0.2)
        optimizer.step()
    torch.testing.assert_close(tensors[1], params)
    torch.testing.assert_close(tensors[3], [optimizer.state[param]["exp_avg_sq"] for param in params])
    assert same_bits(tensors[0], grads)


def test_multi_tensor_adam_without_bias_correction_and_with_tensor_scalars():
    tensors = [[torch.tensor([2.0])], [torch.tensor([1.0])], [torch.zeros(1)], [torch.zeros(1)]]
    lr, beta1, beta2, eps, step = map(torch.tensor, ([0.5], 0.75, 0.75, 1.0, 1))
    distopt.multi_tensor_adam(1, None, tensors, lr, beta1, beta2, eps, step, 1, 0, 0)
    assert tensors[1][0].item() == 1 - 0.5 * 0.5 / (1 + 1)


def test_multi_tensor_adam_writes_nothing_when_skipped_or_refused():
    tensors = lists()
    before = deepcopy(tensors[1])
    for flag in (torch.ones(1).int(), 1):
        distopt.multi_tensor_adam(1, flag, tensors, 0.1, 0.9, 0.99, 1e-8, 1, 1, 1, 0.0)
    for given, lr, step, message in [
        (tensors[:3], 0.1, 1, "four lists"),
        ([column[0] for column in tensors], 0.1, 1, "bare tensor"),
        ([[None]] * 4, 0.1, 1, r"params\[0\] is a NoneType"),
        (tensors, 0.1, 0, "Invalid step"),
        (tensors, float("nan"), 1, "Invalid lr"),
        ([*tensors[:3], tensors[3][::-1]], 0.1, 1, r"exp_avg_sq\[0\] has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            distopt.multi_tensor_adam(1, None, given, lr, 0.9, 0.99, 1e-8, step, 1, 1, 0.0)
    assert same_bits(tensors[1], before)


@pytest.mark.parametrize(("lazy", "wanted"), [(True, ["mark", "adamw", "mark"]), (False, ["adamw"])])
def test_hpu_calls_the_operator_once_per_step_count(lazy, wanted):
    options = replace(RULES["adam"], decoupled=True, eps=0.1)
    batch, reference = (make_batch(options, [(9,)] * 3, steps=[1, 5, 1]) for _ in range(2))
    with emulated_gaudi(lazy) as events:
        kernel = select("auto", HPU, torch.float32)
        kernel.update(options, batch, Scaling(found_inf=torch.tensor(1.0)))
        kernel.update(options, batch, Scaling())
        assert "no float64" in kernels.HpuBuilder().why_not(dtype=torch.float64)
    assert events == wanted * 2
    select("reference", CPU, torch.float32).update(options, reference, Scaling())
    torch.testing.assert_close(written(batch), written(reference))


def test_doctor_lists_what_runs_and_why_the_rest_does_not(monkeypatch):
    monkeypatch.setenv("DISTOPT_BUILD_SCRIPT", "0")
    result = CliRunner().invoke(doctor)
    assert result.exit_code == 0, result.output
    rows = dict(
        line.split(maxsplit=1) for line in reversed(result.output.splitlines()) if line.startswith("  ")
    )
    assert f"torch {torch.__version__}" in result.output
    assert rows["gloo"] == rows["fused"] == rows["p2p"] == rows["shared_memory"] == "available"
    assert rows["native"].startswith("available") and rows["native"].endswith("chosen by auto")
    assert rows["script"] == "no: DISTOPT_BUILD_SCRIPT=0 switches it off"
    assert rows["hpu"].startswith("no: ")
