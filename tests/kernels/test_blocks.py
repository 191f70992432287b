"""The codecs of `compress`: the reference follows the formula, and the others have its bits."""

import math

import pytest
import torch

from distopt.kernels.blocks import Codec, new_blocks, scales_of
from tests.kernels.extension import INSTRUCTION_SETS
from tests.runtime.rounding import rounded

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FILLED = [256, 256, 1, 0, 255, 256, 256, 256, 256, 256, 256, 33]


def awkward(dtype, seed, filled=FILLED):
    """Blocks of all magnitudes, with ties, zeros, subnormals, an inf and a NaN. The padding is NaN."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(len(filled), 256, generator=generator)
    rows *= 10 ** torch.randint(-4, 3, (len(filled), 1), generator=generator).float()
    rows[1] = torch.arange(-127, 129).clamp(max=127) - 0.5 * (torch.arange(256) > 0)
    rows[5], rows[6] = 0, rows[6] * 1e-40
    rows[7, 3], rows[8, 200] = -math.inf, math.nan
    rows[torch.arange(256) >= torch.tensor(filled)[:, None]] = math.nan
    return rows.view(-1).to(dtype)


def results(codec, dtype, device="cpu", filled=FILLED):
    gradient, weights, exact, other = (awkward(dtype, seed, filled).to(device) for seed in range(4))
    count, end = len(filled), 256 * (len(filled) - 1) + filled[-1]
    filled, terms = torch.tensor(filled, dtype=torch.int16, device=device), new_blocks(3 * count, device)
    terms = terms.fill_(-1).view(3, count, -1)  # The last stays NaN, and has a factor of 0.
    codec.encode(gradient[:end].clone() if codec.takes_ends else gradient, filled, terms[0])
    shown = weights.clone()
    weights[5::997] = -weights[5::997]
    codec.take_edits(weights, shown, exact)
    codec.encode_change(exact, weights, shown, filled, terms[1])
    codec.add_change(other, filled, terms[0])
    codec.add_up(terms, [0.3, -2.0, 0.0], gradient)
    codes = terms[:2].flatten(0, 1)
    return [gradient, weights, exact, shown, other, codes[:, :256], scales_of(codes)]


def check_codec(codec, dtype, device="cpu", filled=FILLED):
    for ours, wanted in zip(
        results(codec, dtype, device, filled), results(Codec(), dtype, "cpu", filled), strict=True
    ):
        torch.testing.assert_close(ours.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_native_code_has_the_bits_of_the_reference(instruction_set, dtype):
    from distopt.kernels.blocks_native import NativeCodec

    check_codec(NativeCodec(instruction_set), dtype)


def test_threads_divide_many_blocks():
    from distopt.kernels.blocks_native import NativeCodec

    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check_codec(NativeCodec(), torch.float32, filled=FILLED * 40)
    finally:
        torch.set_num_threads(threads)


def test_the_reference_follows_the_formula_and_keeps_what_is_not_finite():
    values, blocks, out = (
        awkward(torch.float32, 0),
        new_blocks(len(FILLED), "cpu"),
        torch.empty(256 * len(FILLED)),
    )
    Codec().encode(values, torch.tensor(FILLED, dtype=torch.int16), blocks)
    Codec().add_up(blocks[None], [1.0], out)
    for row, (given, got, count) in enumerate(
        zip(values.view(-1, 256), out.view(-1, 256), FILLED, strict=True)
    ):
        if row in (7, 8):
            assert got.isnan().all()
        elif count:
            assert torch.equal(got[:count], rounded(given[:count])) and not got[count:].any()
            assert (got - given)[:count].abs().max() <= max(given[:count].abs().max() / 253.9, 1e-38)
    assert blocks[1, :4].tolist() == [-127, -126, -126, -124]  # Ties go to the even code.
