"""distopt.optim against torch.optim and timm, option for option."""

from functools import partial
from inspect import signature

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

from distopt import DistoptError, optim
from tests.kernels.oracle import KERNELS
from tests.optim.training import make_params, train
from tests.timm_oracle import timm_optimizer

OPTIONS = [
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.6)}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True, "eps": 0.1}),
    ("Adam", {"lr": torch.tensor([0.125]), "betas": (torch.tensor(0.5), torch.tensor([0.75]))}),
    ("AdamW", {"foreach": True}),
    ("AdamW", {"weight_decay": 0.5, "amsgrad": True, "foreach": False}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": torch.tensor(0.25)}),
]
STEPS = range(6)


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_equals_torch_on_every_kernel(name, options, dtype):
    options = {"lr": 0.1, **options}
    # The oracle of torch 2.9 takes no betas with a dimension.
    plain = options | ({"betas": tuple(map(float, options["betas"]))} if "betas" in options else {})
    wanted = train(getattr(torch.optim, name)(make_params(dtype), **plain), STEPS)
    for kernel in KERNELS:
        torch.testing.assert_close(
            train(getattr(optim, name)(make_params(dtype), **options, kernel=kernel), STEPS), wanted
        )


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_halves_equal_torchs_fused_optimizers(name, dtype):
    ours, theirs = (
        train(getattr(module, name)(make_params(dtype), lr=0.1, eps=1e-3, fused=True), STEPS)
        for module in (optim, torch.optim)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "SGD"])
def test_takes_torchs_arguments(name):
    def arguments(module):
        return [(p.name, p.default, p.kind) for p in signature(getattr(module, name)).parameters.values()]

    assert arguments(optim)[: len(arguments(torch.optim))] == arguments(torch.optim)


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_groups_and_a_schedule_of_lr_and_momentum(name, options):
    def run(module):
        params = make_params()
        optimizer = getattr(module, name)([{"params": params[:2]}, {"params": []}], **options)
        optimizer.add_param_group({"params": params[2:], "weight_decay": 0.3})
        return train(optimizer, STEPS, scheduler=OneCycleLR(optimizer, [0.1, 0.2, 0.3], total_steps=7))

    torch.testing.assert_close(run(optim), run(torch.optim))


def test_momentum_that_starts_late_starts_undamped():
    def run(module):
        optimizer = module.SGD(make_params(), 0.1, dampening=0.5)
        train(optimizer, range(2))
        optimizer.param_groups[0]["momentum"] = 0.9
        return train(optimizer, range(2, 5))

    torch.testing.assert_close(run(optim), run(torch.optim))


@pytest.mark.parametrize("odd_one", [torch.float64, torch.complex64, "sparse"], ids=str)
def test_one_odd_tensor_among_many(odd_one):
    def run(module):
        torch.manual_seed(0)
        params = [torch.randn(2, 2) for _ in range(300)]
        params[7] = params[7].to(torch.float32 if odd_one == "sparse" else odd_one)
        optimizer = module.SGD(params, 0.1, 0.9)
        for _ in range(2):
            for param in params:
                param.grad = torch.randn_like(param)
            params[7].grad = params[7].grad.to_sparse() if odd_one == "sparse" else params[7].grad
            optimizer.step()
        return params

    torch.testing.assert_close(run(optim), run(torch.optim))


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("make", ["Adagrad", "SGD"])
def test_a_sparse_embedding_beside_a_dense_layer(make):
    def run(module):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), torch.nn.Linear(4, 1))
        optimizer = getattr(module, make)(model.parameters(), lr=0.1, maximize=True)

        def closure():
            optimizer.zero_grad()
            loss = model(torch.randint(9, (6,))).tanh().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in STEPS], model.state_dict()

    torch.testing.assert_close(run(optim), run(torch.optim))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.Adam, "Only Adagrad and SGD"),
        (optim.LARS, "exclude=True"),
        (partial(optim.SGD, weight_decay=0.1), "weight_decay"),
    ],
)
def test_what_sparse_gradients_rule_out(make, message):
    param = torch.ones(2, 2)
    param.grad = param.to_sparse()
    with pytest.raises(DistoptError, match=message):
        make([param]).step()


@pytest.mark.parametrize("adam_w_mode", [True, False])
def test_fused_adam_has_deepspeeds_signature(adam_w_mode):
    ours = optim.FusedAdam(make_params(), 0.1, True, (0.8, 0.9), 1e-3, adam_w_mode, 0.2, False, False)
    theirs = torch.optim.Adam(make_params(), 0.1, (0.8, 0.9), 1e-3, 0.2, decoupled_weight_decay=adam_w_mode)
    params = train(ours, STEPS)
    torch.testing.assert_close(params, train(theirs, STEPS))
    ours.zero_grad()
    assert not params[0].grad.any()
    optim.FusedAdam(params).zero_grad()
    assert params[0].grad is None


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 0.9, "weight_decay": 0.1, "always_adapt": False},
        {"momentum": 0.9, "dampening": 0.2, "always_adapt": True},
        {"momentum": 0.9, "nesterov": True, "always_adapt": False},
        {"weight_decay": 0.1, "trust_clip": True, "always_adapt": True},
    ],
    ids=str,
)
def test_lars_equals_timm(kernel, options):
    options = {"lr": 0.3, "trust_coeff": 0.2, "eps": 1e-8, **options}
    ours = optim.LARS(make_params(), **options, lr_in_momentum=False, kernel=kernel)
    theirs = timm_optimizer("lars").Lars(make_params(), **options)
    schedule = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.7)
    torch.testing.assert_close(*(train(each, STEPS, scheduler=schedule(each)) for each in (ours, theirs)))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "options",
    [
        {"always_adapt": False},
        {"weight_decay": 0, "always_adapt": True, "bias_correction": False},
        {"weight_decay": 0, "always_adapt": False},
        {"trust_clip": True, "always_adapt": True, "eps": 0.1},
    ],
    ids=str,
)
def test_lamb_equals_timm(kernel, options):
    ours = optim.LAMB(make_params(), lr=0.1, **options, kernel=kernel)
    theirs = timm_optimizer("lamb").Lamb(make_params(), lr=0.1, **options, max_grad_norm=None)
    # timm counts steps per group, so no parameter may miss one.
    torch.testing.assert_close(*(train(each, STEPS, gaps=False) for each in (ours, theirs)))


def test_lars_keeps_past_learning_rates_in_its_momentum():
    param = torch.tensor([3.0, 4.0], dtype=torch.float64)
    param.grad = param * 2
    optimizer = optim.LARS([param], lr=1.0, momentum=0.5, trust_coeff=0.2)
    optimizer.step()  # r = 0.2 * 5 / 10, so v = (0.6, 0.8).
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert param.tolist() == pytest.approx([3 - 0.6 - 0.3, 4 - 0.8 - 0.4])


@pytest.mark.parametrize(
    ("layerwise", "plain"),
    [
        (partial(optim.LARS, momentum=0.9), partial(torch.optim.SGD, momentum=0.9)),
        (optim.LAMB, partial(torch.optim.Adam, eps=1e-6)),
    ],
)
def test_an_excluded_group_gets_the_plain_rule_without_decay(layerwise, plain):
    ours = layerwise([{"params": make_params(), "exclude": True}], lr=0.1, weight_decay=0.5)
    torch.testing.assert_close(train(ours, STEPS), train(plain(make_params(), lr=0.1), STEPS))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {"amsgrad": True}),
        ("AdamW", {}),
        ("Adagrad", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_differentiable_steps_have_the_right_gradients(name, options):
    def two_steps(start, grad, lr, weight_decay):
        param = start.clone()
        optimizer = getattr(optim, name)(
            [param], lr, weight_decay=weight_decay, differentiable=True, **options
        )
        for factor in (1, -0.5):
            param.grad = grad * factor
            optimizer.step()
        return param

    torch.manual_seed(0)
    inputs = [torch.randn(3), torch.randn(3), torch.tensor(0.3), torch.tensor(0.2)]
    inputs = [tensor.double().requires_grad_() for tensor in inputs]
    assert torch.autograd.gradcheck(two_steps, inputs)
    plain = inputs[0].detach().clone()
    peer = getattr(torch.optim, name)([plain], inputs[2].item(), weight_decay=inputs[3].item(), **options)
    for factor in (1, -0.5):
        plain.grad = inputs[1].detach() * factor
        peer.step()
    torch.testing.assert_close(two_steps(*inputs), plain)


def test_grad_scaler_unscales_and_skips():
    param = torch.nn.Parameter(torch.ones(2))
    optimizer, scaler = optim.SGD([param], lr=0.25), torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert param.tolist() == [0.75, 0.75]


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_lazily_negated_gradient_keeps_its_sign(kernel):
    param = torch.tensor(1.0, requires_grad=True)
    (torch.complex(torch.tensor(1.0), param).conj() * (2 + 3j)).real.backward()  # 2 + 3 param
    assert param.grad.is_neg()
    optim.SGD([param], lr=0.25, kernel=kernel).step()
    assert param.item() == 0.25


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", sorted(set(optim.__all__) - {"Muon"}))
def test_an_infinite_weight_survives_without_decay(name, kernel):
    mask = torch.tensor([1.0, -torch.inf])
    mask.grad = torch.tensor([1.0, 0.0])
    options = {} if name == "RowWiseAdagrad" else {"kernel": kernel}
    getattr(optim, name)([{"params": [mask], "exclude": True}], weight_decay=0, **options).step()
    assert mask[0] < 1
    assert mask[1] == -torch.inf


def test_lars_takes_a_sparse_table_in_an_excluded_group():
    ours, theirs = torch.ones(3, 2), torch.ones(3, 2)
    ours.grad = theirs.grad = torch.sparse_coo_tensor([[2, 2]], torch.ones(2, 2), check_invariants=True)
    optim.LARS([{"params": [ours], "exclude": True}], lr=0.1, weight_decay=0.5).step()
    torch.optim.SGD([theirs], lr=0.1).step()
    torch.testing.assert_close(ours, theirs)


def test_adagrad_follows_a_model_that_is_cast_before_the_first_step():
    def run(module):
        layer = torch.nn.ParameterList(make_params())
        optimizer = module.Adagrad(layer.parameters(), initial_accumulator_value=0.5)
        layer.double()
        return train(optimizer, STEPS)

    torch.testing.assert_close(run(optim), run(torch.optim))


def test_a_momentum_tensor_that_rises_from_zero_starts_undamped():
    def run(module):
        momentum = torch.tensor(0.0)
        optimizer = module.SGD(make_params(), lr=0.1, momentum=momentum, dampening=0.5)
        train(optimizer, range(2))
        momentum.fill_(0.5)
        return train(optimizer, range(2, 5))

    torch.testing.assert_close(run(optim), run(torch.optim))
