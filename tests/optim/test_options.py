"""Validation, tensor scalars, and the choice of kernel."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from distopt import DistoptError, optim
from distopt.functional import update
from distopt.kernels import select
from tests import torchscript
from tests.optim.training import make_params, train

SCALARS = {
    "Adam": {"lr": 0.125, "betas": (0.5, 0.75), "eps": 0.25, "weight_decay": 0.25},
    "AdamW": {"lr": 0.125, "weight_decay": 0.25},
    "FusedAdam": {"lr": 0.125, "weight_decay": 0.25},
    "Adagrad": {
        "lr": 0.125,
        "lr_decay": 0.5,
        "initial_accumulator_value": 1.0,
        "warmup_lr_multiplier": 0.5,
        "warmup_num_iters": 2.0,
    },
    "SGD": {"lr": 0.125, "momentum": 0.5, "dampening": 0.25, "weight_decay": 0.25},
    "LARS": {"lr": 0.125, "momentum": 0.5, "weight_decay": 0.25, "trust_coeff": 0.5, "eps": 0.25},
    "LAMB": {"lr": 0.125, "weight_decay": 0.25, "trust_coeff": 0.5, "trust_eps": 0.25},
}
each_class = pytest.mark.parametrize("name", SCALARS)


def as_tensors(options):
    return {k: tuple(map(torch.tensor, v)) if k == "betas" else torch.tensor([v]) for k, v in options.items()}


@each_class
def test_any_scalar_may_be_a_tensor(name):
    cls = getattr(optim, name)
    got, wanted = (
        train(cls(make_params(), **o), range(4)) for o in (as_tensors(SCALARS[name]), SCALARS[name])
    )
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@each_class
@pytest.mark.parametrize(
    "bad", [float("nan"), float("inf"), torch.tensor(torch.nan), torch.ones(2), "0.1", -1], ids=str
)
def test_a_bad_scalar_is_refused_by_name(name, bad):
    for key in SCALARS[name]:
        if key == "dampening" and isinstance(bad, int):
            continue  # torch takes any.
        value = (0.9, bad) if key == "betas" else bad
        with pytest.raises(ValueError, match=f"Invalid {key}"):
            getattr(optim, name)(make_params(), **{key: value})
        with pytest.raises(DistoptError, match=f"Invalid {key}"):
            getattr(optim, name)([{"params": make_params(), key: value}])


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (optim.Adam, {"betas": (0.9, 1.0)}, r"Invalid betas\[1\]: 1.0. Use a number in \[0, 1\)"),
        (optim.Adam, {"betas": 0.9}, "Use a pair"),
        (optim.Adam, {"fused": True, "foreach": True}, "cannot be `True` together"),
        (optim.Adam, {"fused": True, "differentiable": True}, "`fused` does not support"),
        (optim.Adam, {"kernel": "native", "differentiable": True}, "native kernel does not support"),
        (optim.Adam, {"kernel": "hpu"}, "hpu kernel cannot run"),
        (optim.Adam, {"kernel": "fast"}, "no kernel 'fast'"),
        (optim.SGD, {"nesterov": True}, "Nesterov momentum requires"),
        (optim.LARS, {"momentum": 0.9, "dampening": 0.1}, "lr_in_momentum"),
    ],
)
def test_contradictions_are_refused(cls, options, message):
    with pytest.raises(DistoptError, match=message):
        cls(make_params(), **options)


def test_a_nan_in_the_last_group_stops_the_step_before_the_first():
    params = make_params()
    optimizer = optim.SGD([{"params": params[:2]}, {"params": params[2:]}])
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(DistoptError, match="Invalid lr"):
        train(optimizer, range(1))
    torch.testing.assert_close(params, make_params(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "native", "wanted"),
    [
        ({}, "1", "native"),
        ({"capturable": True, "foreach": False}, "1", "native"),
        ({"foreach": True}, "1", "foreach"),
        ({"fused": True}, "1", "native"),
        ({"fused": True}, "0", "fused"),
        torchscript.case({"fused": True, "kernel": "script"}, "1", "script"),
    ],
)
def test_options_choose_the_kernel(options, native, wanted, monkeypatch):
    chosen = []
    monkeypatch.setenv("DISTOPT_BUILD_NATIVE", native)
    monkeypatch.setattr(update, "select", lambda *args: chosen.append(select(*args)) or chosen[-1])
    train(optim.Adam(make_params(), **options), range(1))
    assert [kernel.name for kernel in chosen] == [wanted]


@each_class
def test_a_tensor_lr_on_the_device_is_never_read(name):
    """Reading a meta tensor raises."""
    param = torch.ones(3, device="meta")
    param.grad = torch.ones_like(param)
    optimizer = getattr(optim, name)([param], **SCALARS[name])
    optimizer.param_groups[0]["lr"] = torch.ones(1, device="meta")
    optimizer.step()
    assert param._version > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "SGD", "LARS", "LAMB"])
def test_a_changing_tensor_lr_is_compiled_once(name):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    results, graphs = [], []
    for compiled in (True, False):
        params, lr = make_params()[:3], torch.tensor(0.5)
        groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]
        optimizer = getattr(optim, name)(groups, **{**SCALARS[name], "lr": lr})
        if compiled:
            optimizer.step = torch.compile(optimizer.step, backend=counter)
        for step in range(4):
            train(optimizer, [step], gaps=False)
            lr.mul_(0.5)
            graphs.append(counter.frame_count)
        results.append(params)
    torch.testing.assert_close(*results)
    assert set(graphs) == {1}


@pytest.mark.parametrize(("name", "sparse"), [("Adagrad", True), ("SGD", True), ("LARS", False)])
def test_a_compiled_step_takes_sparse_gradients_and_zeros_as_tensors(name, sparse):
    torch.compiler.reset()
    zeros = {"weight_decay": torch.tensor(0.0)} if sparse else {"dampening": torch.tensor(0.0)}
    results = []
    for compiled in (True, False):
        table = torch.ones(3, 2)
        grad = torch.tensor([[0.0, 0.0], [1.0, 2.0], [0.0, 0.0]])
        table.grad = grad.to_sparse(1) if sparse else grad
        optimizer = getattr(optim, name)([table], lr=0.5, **zeros)
        step = torch.compile(optimizer.step, backend="aot_eager") if compiled else optimizer.step
        step()
        step()
        results.append(table)
    torch.testing.assert_close(*results)
    assert (results[0][1] < 1).all()


@pytest.mark.parametrize("name", optim.__all__)
def test_an_optimizer_can_be_built_inside_a_compiled_function(name):
    def build(param):
        return getattr(optim, name)([param], lr=0.5)

    torch.compiler.reset()
    built = [one(torch.ones(2, 2)) for one in (torch.compile(build, backend="eager"), build)]
    assert vars(built[0]).keys() == vars(built[1]).keys()
    assert built[0].state_dict()["param_groups"] == built[1].state_dict()["param_groups"]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_that_is_listed_twice_is_refused():
    first, second, *_ = make_params()
    optimizer = optim.Adam([first])
    with pytest.raises(DistoptError, match=r"params\[1\] is params\[0\] again"):
        optimizer.add_param_group({"params": [second, second]})
    assert len(optimizer.param_groups) == 1
