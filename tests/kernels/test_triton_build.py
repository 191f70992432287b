"""The Triton kernel without a GPU: it runs in the interpreter, and it compiles for GPUs."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from tests.launch.commands import ROOT

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
# Of the weights, the gradients, the state and the masters, which are the weights if there are none.
FORMATS = {
    "fp32": (torch.float32,) * 4,
    "fp64": (torch.float64,) * 4,
    "bf16": (torch.bfloat16,) * 4,
    "fp16": (torch.float16,) * 4,
    "bf16 with masters": (torch.bfloat16, torch.bfloat16, torch.float32, torch.float32),
    "fp16 with masters and fp32 gradients": (torch.float16, torch.float32, torch.float32, torch.float32),
    "compact: bf16 state": (torch.float32, torch.float32, torch.bfloat16, torch.float32),
    "compact: int8 and packed masters": (torch.bfloat16, torch.float32, torch.int8, torch.int16),
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "selection",
    [
        "one_launch or no_new_table or outside_fp32",
        pytest.param("not (one_launch or no_new_table or outside_fp32)", marks=pytest.mark.slow),
    ],
)
def test_its_tests_pass_in_the_interpreter(selection):
    """Triton reads the variable when it is imported, so that takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels/test_triton.py", "-k", selection]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and " skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.mostly_slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("which", ["UPDATE", "MEASURE", "ADAPT"])
@pytest.mark.parametrize("dtypes", FORMATS)
def test_it_compiles_for_a_gpu_and_moves_16_bytes_at_once(dtypes, which, capability, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from distopt.kernels import triton_device as code
    from distopt.kernels.triton import COMPILER_OPTIONS, DTYPES

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    fixed = dict(zip(("WEIGHTS", "GRADS", "STATE", "MASTERS"), map(DTYPES.get, FORMATS[dtypes]), strict=True))
    fixed |= {"PASS": getattr(code, which).value, "COMPACT": dtypes.startswith("compact")}
    fixed |= dict.fromkeys({"UPDATE": ["squares", "partial_sums"], "ADAPT": ["partial_sums"]}.get(which, []))
    signature = {param.name: param.annotation_type for param in code.run.params}
    signature |= {"table": "*i64", "squares": "*fp64", "partial_sums": "*fp64"} | dict.fromkeys(
        fixed, "constexpr"
    )
    source = triton.compiler.ASTSource(code.run, signature, fixed)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), COMPILER_OPTIONS)
    assert compiled.asm["cubin"] and f".target sm_{capability}" in compiled.asm["ptx"]
    (tmp_path / "cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "cubin"])
    registers, stack = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
    if dtypes != "fp64":  # Most cards have one unit for that where they have 64 for fp32.
        code_text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", tmp_path / "cubin"])
        wide = re.findall(rb"\b(?:D(?:ADD|MUL|FMA|SETP)|(?:F2F|I2F|F2I)\S*\.F64|MUFU\.\w+64H)", code_text)
        assert 0 < len(wide) <= {"UPDATE": 24, "ADAPT": 32, "MEASURE": 140}[which]
    if fixed["COMPACT"]:
        assert stack <= (32 if triton.__version__.startswith("3.5.") else 16)  # That one spills more.
        assert registers <= 128  # Two blocks fit on a multiprocessor.
        return
    # Registers are given out in eights. With 80, three blocks fit on a multiprocessor; with 88, two.
    most = 86 if (dtypes, which, capability) == ("fp16 with masters and fp32 gradients", "UPDATE", 90) else 85
    assert stack <= 16 and registers <= (160 if dtypes == "fp64" else 100 if which == "MEASURE" else most)
    # It writes at least the three kinds of state or, in ADAPT, the weights and SGD's momentum.
    for access, least in (("ld", 4), ("st", 2 if which == "ADAPT" else 3)):
        assert len(re.findall(rf"{access}\.global\.(?:v4\.b32|v2\.b64)", compiled.asm["ptx"])) >= least


@pytest.mark.mostly_slow
@pytest.mark.parametrize("values", ["*fp32", "*i16", "*fp16"])
@pytest.mark.parametrize("name", ["encode", "add_up", "take_edits", "encode_change", "add_change"])
def test_the_codec_compiles_for_a_gpu_without_fused_multiply_adds(name, values, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from distopt.kernels import blocks_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(blocks_triton, name)
    types = {
        "count": "i64",
        "senders": "i32",
        "filled": "*i16",
        "blocks": "*i8",
        "terms": "*i8",
        "factors": "*fp32",
    }
    source = triton.compiler.ASTSource(
        kernel, {one.name: types.get(one.name, values) for one in kernel.params}
    )
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), blocks_triton.COMPILER_OPTIONS)
    assert compiled.asm["cubin"] and "fma." not in compiled.asm["ptx"]
