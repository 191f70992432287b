"""The functional optimizers, eager and inside TorchScript, against torch.optim."""

import subprocess
import sys
from inspect import signature

import pytest
import torch
from torch import Tensor

from distopt import functional
from distopt.functional import _FunctionalAdagrad, _FunctionalAdam, _FunctionalAdamW, _FunctionalSGD
from tests import torchscript

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

Grads = list[list[Tensor | None]]


def adam(params: list[Tensor], steps: Grads, scale: Tensor | None, skip: Tensor | None):
    optimizer = _FunctionalAdam(params, 0.1, (0.8, 0.9), 1e-3, 0.1, True, True)
    for grads in steps:
        optimizer.step(grads, scale, skip)


def adamw(params: list[Tensor], steps: Grads, scale: Tensor | None, skip: Tensor | None):
    optimizer = _FunctionalAdamW(params, lr=torch.full([1], 0.125), betas=(torch.full([], 0.5), 0.9))
    for grads in steps:
        for i, grad in enumerate(grads):
            optimizer.step_param(params[i], grad, scale, skip)


def adagrad(params: list[Tensor], steps: Grads, scale: Tensor | None, skip: Tensor | None):
    optimizer = _FunctionalAdagrad(params, 0.1, 0.2, 0.1, 0.5, maximize=True)
    for grads in steps:
        optimizer.step(grads, scale, skip)


def sgd(params: list[Tensor], steps: Grads, scale: Tensor | None, skip: Tensor | None):
    optimizer = _FunctionalSGD(params, 0.1, 0.9, 0.3, 0.1)
    for grads in steps:
        optimizer.step(grads, scale, skip)


def nesterov(params: list[Tensor], steps: Grads, scale: Tensor | None, skip: Tensor | None):
    optimizer = _FunctionalSGD(params, lr=0.1, momentum=0.9, nesterov=True, fused=True)
    for grads in steps:
        optimizer.step(grads, scale, skip)


PEERS = {
    adam: lambda p: torch.optim.Adam(p, 0.1, (0.8, 0.9), 1e-3, 0.1, True, maximize=True),
    adamw: lambda p: torch.optim.AdamW(p, 0.125, (0.5, 0.9)),
    adagrad: lambda p: torch.optim.Adagrad(p, 0.1, 0.2, 0.1, 0.5, maximize=True),
    sgd: lambda p: torch.optim.SGD(p, 0.1, 0.9, 0.3, 0.1),
    nesterov: lambda p: torch.optim.SGD(p, 0.1, 0.9, nesterov=True),
}

each_mode = pytest.mark.parametrize(
    "mode", [lambda f: f, torchscript.case(getattr(torch.jit, "script", None))], ids=["eager", "scripted"]
)
each_rule = pytest.mark.parametrize("train", PEERS)


def problem():
    """Three dtypes. The first parameter misses the even steps, and the last never has a gradient."""
    torch.manual_seed(0)
    values = [torch.randn(5), torch.randn(3, 4).double(), torch.randn(3).cfloat() * (1 + 2j), torch.randn(())]
    params = [torch.nn.Parameter(value) for value in (*values, torch.randn(2))]
    steps = [[torch.randn_like(value) for value in values] + [None] for _ in range(5)]
    for grads in steps[::2]:
        grads[0] = None
    return params, steps


def train_peer(optimizer, params, steps, scale=1):
    for grads in steps:
        for param, grad in zip(params, grads, strict=True):
            param.grad = None if grad is None else grad / scale
        optimizer.step()


@each_mode
@each_rule
@pytest.mark.parametrize("scale", [None, 3.0])
def test_equals_torch(mode, train, scale):
    (params, steps), (wanted, same_steps) = problem(), problem()
    mode(train)(params, steps, scale and torch.tensor([scale]), scale and torch.zeros(1))
    train_peer(PEERS[train](wanted), wanted, same_steps, scale or 1)
    torch.testing.assert_close(params, wanted, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(steps, same_steps, rtol=0, atol=0)
    assert torch.equal(params[-1], problem()[0][-1])


@each_mode
@each_rule
def test_found_inf_moves_nothing(mode, train):
    params, steps = problem()
    mode(train)(params, steps, None, torch.ones(1))
    torch.testing.assert_close(params, problem()[0], rtol=0, atol=0)


def skip_the_first(param: Tensor, grad: Tensor):
    optimizer = _FunctionalSGD([param], 1.0, 0.5, 0.5)
    optimizer.step_param(param, grad / 0, found_inf=torch.ones(1))
    optimizer.step_param(param, grad, found_inf=torch.zeros(1))
    return optimizer.state[param]["step"]


@each_mode
def test_a_skipped_step_is_not_counted(mode):
    param = torch.zeros(2)
    assert mode(skip_the_first)(param, torch.ones(2)) == 1
    assert param.tolist() == [-1, -1]  # Undamped, as a first step is.


def warm_up(param: Tensor, grad: Tensor):
    optimizer = _FunctionalAdagrad([param], 1.0, warmup_lr_multiplier=0.25, warmup_num_iters=2.0, eps=0.0)
    positions = []
    for _ in range(3):
        optimizer.step_param(param, grad)
        positions.append(param.clone())
    return torch.cat(positions)


@each_mode
def test_adagrad_warms_up(mode):
    moves = torch.tensor([0.25, 0.25 / 2**0.5, 1 / 3**0.5])
    torch.testing.assert_close(mode(warm_up)(torch.zeros(1), torch.ones(1)), -moves.cumsum(0))


def on_sparse(table: Tensor, grads: list[Tensor], momentum: float | None, coalesce: bool):
    if momentum is None:
        adagrad = _FunctionalAdagrad([table], 0.1, 0.2, coalesce_grad=coalesce)
        for grad in grads:
            adagrad.step_param(table, grad)
    else:
        sgd = _FunctionalSGD([table], 0.1, momentum)
        for grad in grads:
            sgd.step_param(table, grad)


@each_mode
@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(("momentum", "coalesce"), [(None, True), (None, False), (0.0, True), (0.9, True)])
def test_sparse_gradients_equal_torch(mode, momentum, coalesce):
    torch.manual_seed(0)
    rows = [[1, 4, 1, 1], [0], [], [4, 4]]
    grads = [torch.sparse_coo_tensor(torch.tensor([r]).long(), torch.randn(len(r), 3), (6, 3)) for r in rows]
    grads.append(torch.randn(6, 3).relu().to_sparse())
    table = torch.randn(6, 3)
    wanted = [table.clone()]
    peer = (
        torch.optim.Adagrad(wanted, 0.1, 0.2) if momentum is None else torch.optim.SGD(wanted, 0.1, momentum)
    )
    mode(on_sparse)(table, grads, momentum, coalesce)
    train_peer(peer, wanted, [[grad.to_dense()] for grad in grads])
    torch.testing.assert_close(table, wanted[0])


@each_mode
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda grads: grads[:-1], "Got 4 gradients for 5 parameters"),
        (lambda grads: [*grads[:-1], torch.ones(3)], "shape"),
        (lambda grads: [*grads[:-1], torch.ones(2).double()], "dtype"),
        (lambda grads: [*grads[:-1], torch.ones(2, device="meta")], "device"),
        (lambda grads: [*grads[:-1], torch.ones(2).to_sparse()], "Adagrad (and|or) SGD"),
    ],
)
def test_a_bad_gradient_raises_before_any_weight_moves(mode, spoil, message):
    params, steps = problem()
    with pytest.raises((ValueError, torch.jit.Error), match=message):
        mode(adam)(params, [spoil(steps[1])], None, None)
    torch.testing.assert_close(params, problem()[0], rtol=0, atol=0)


def construct(params: list[Tensor], lr: float, beta: float):
    _FunctionalAdam(params, lr, (beta, 0.9))


@each_mode
@pytest.mark.parametrize(
    ("count", "lr", "beta", "message"),
    [
        (0, 0.1, 0.9, "empty parameter list"),
        (1, float("nan"), 0.9, "Invalid lr"),
        (1, 0.1, 1.0, "Invalid beta"),
    ],
)
def test_bad_arguments_are_refused(mode, count, lr, beta, message):
    with pytest.raises((ValueError, torch.jit.Error), match=message):
        mode(construct)([torch.ones(1)] * count, lr, beta)


@torchscript.needed
def test_an_optimizer_made_in_a_script_goes_on_in_python():
    @torch.jit.script
    def begin(param: Tensor):
        optimizer = _FunctionalSGD([param], 1.0, 0.5)
        optimizer.step_param(param, torch.ones(1))
        return optimizer

    param = torch.zeros(1)
    optimizer = begin(param)
    optimizer.defaults["lr"] = 2.0
    optimizer.step([torch.ones(1)])
    assert param.item() == -1 - 2 * 1.5


@torchscript.needed
def test_each_class_compiles_from_any_module_and_not_at_import():
    program = """
import warnings
warnings.filterwarnings("error", message=".*jit")
import distopt.functional as f
warnings.simplefilter("ignore")
from torch.jit import script
print([script(getattr(f, name))([], _allow_empty_param_list=True).state for name in f.__all__])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "[{}, {}, {}, {}]", result.stderr


@pytest.mark.parametrize("name", functional.__all__)
def test_arguments_begin_with_those_of_torch(name):
    from torch.distributed import optim

    def arguments(module):
        return [(p.name, p.default) for p in signature(getattr(module, name).__init__).parameters.values()]

    assert arguments(functional)[: len(arguments(optim))] == arguments(optim)


def test_what_is_no_list_of_distinct_tensors_is_named():
    layer = torch.nn.Linear(2, 2)
    for params, message in [
        (layer.parameters(), "params is a generator"),
        (layer.weight, "params is a Parameter"),
        ([{"params": [layer.weight]}], r"params\[0\] is a dict"),
        ([layer.bias, layer.bias], "List each tensor once"),
    ]:
        with pytest.raises(ValueError, match=message):
            _FunctionalAdam(params)
    with pytest.raises(ValueError, match="Invalid found_inf"):
        _FunctionalAdam([layer.bias]).step([torch.ones(2)], found_inf=torch.zeros(2))
