"""`distopt.optim.Muon` in one process, against torch's Muon and against the formulas in float64."""

import copy

import pytest
import torch
from torch import nn

import distopt
from distopt.kernels import orthogonal
from distopt.optim import Muon
from tests.optim.muon_formula import EXTENSIONS, Formula


def params_of(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]


def train(optimizer, steps=range(3)):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    return [param.detach() for param in params]


TORCHS = [
    {},
    {"nesterov": False, "momentum": 0.5, "weight_decay": 0},
    {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 2, "lr": torch.tensor(0.25)},
    {"ns_coefficients": (2.0, -1.5, 0.5), "eps": 100.0},
]
SHAPES = [(9, 37), (37, 9), (16, 16), (1, 5)]


@pytest.mark.parametrize("options", TORCHS, ids=str)
def test_in_bf16_it_is_torchs(options):
    ours, theirs = (params_of(*SHAPES) for _ in range(2))
    expected = train(torch.optim.Muon(theirs, **options))
    torch.testing.assert_close(
        train(Muon(ours, ns_dtype=torch.bfloat16, **options)), expected, rtol=0, atol=1e-6
    )


@pytest.mark.parametrize("name", EXTENSIONS)
def test_each_extension_follows_the_formula(name):
    options, shapes = EXTENSIONS[name]
    ours, theirs = (params_of(*shapes) for _ in range(2))
    expected = train(Formula(theirs, **options))
    torch.testing.assert_close(
        train(Muon(ours, lr=0.02, ns_dtype=torch.float64, **options)), expected, rtol=0, atol=1e-11
    )


@pytest.mark.parametrize("shape", [(256, 256), (272, 1000)])
@pytest.mark.parametrize("decay", [0, 1, 2])
def test_no_dtype_or_form_is_less_accurate_than_torchs(shape, decay):
    """The singular values fall with that power, as those of real gradients do."""
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, dtype=torch.float64), full_matrices=False)
    grad = left * torch.arange(1.0, shape[0] + 1) ** -decay @ right

    def update(make):
        (param := nn.Parameter(torch.zeros_like(grad))).grad = grad
        make([param], lr=1.0).step()
        return param.detach()

    exact = update(Formula)
    limit = 1.05 * (update(torch.optim.Muon) - exact).norm()
    for dtype in (None, torch.bfloat16, torch.float16, torch.float32):
        assert (
            update(lambda params, lr, dtype=dtype: Muon(params, lr, ns_dtype=dtype)) - exact
        ).norm() <= limit, dtype


def test_a_gpu_takes_fp16_only_where_the_gram_form_saves_work():
    usual, other = (orthogonal.QUINTIC,) * 5, ((8.0, -22.0, 16.0),) * 5
    chosen = [
        orthogonal.fastest_dtype("cuda", 64, *rest) for rest in ((256, usual), (64, usual), (256, other))
    ]
    assert chosen == [torch.float16, torch.bfloat16, torch.bfloat16]


def test_state_dicts_pass_to_torch_and_back():
    ours, theirs = Muon(params_of(*SHAPES), ns_dtype=torch.bfloat16), torch.optim.Muon(params_of(*SHAPES))
    expected = train(torch.optim.Muon(params_of(*SHAPES)), range(6))
    for step, (source, target) in enumerate([(theirs, ours), (ours, theirs), (theirs, ours)]):
        weights = train(source, range(2 * step, 2 * step + 2))
        target.load_state_dict(copy.deepcopy(source.state_dict()))
        for param, weight in zip(target.param_groups[0]["params"], weights, strict=True):
            param.data.copy_(weight)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-7)


def test_the_variances_of_bf16_weights_stay_fp32_in_a_load():
    first, second = (Muon(params_of((8, 4), dtype=torch.bfloat16), row_beta=0.9) for _ in range(2))
    train(first)
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4,), {}, "Give it to AdamW"),
        ((4, 3, 2, 2), {}, "flatten=True"),
        ((4, 3), {"split": 3}, "does not divide the 4 rows"),
        ((4, 3), {"split": [1, 2]}, "does not divide"),
        ((4, 3), {"split": 0}, "Invalid split"),
        ((4, 3), {"ns_coefficients": (1, 2)}, "Invalid ns_coefficients"),
        ((4, 3), {"ns_steps": 100}, "Invalid ns_steps"),
        ((4, 3), {"ns_dtype": "bf16"}, "Invalid ns_dtype"),
        ((4, 3), {"row_beta": 1}, "Invalid row_beta"),
        ((4, 3), {"adjust_lr_fn": "rms"}, "Invalid adjust_lr_fn"),
        ((4, 3), {"lr": -1}, "Invalid lr"),
    ],
)
def test_bad_arguments_are_named(shape, options, message):
    with pytest.raises(distopt.DistoptError, match=message):
        Muon(params_of(shape), **options)
