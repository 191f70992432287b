"""Functional optimizers under `wrap`, against one process that steps the same class or torch.optim's."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.distributed.optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import distopt
from distopt import DistoptError, StrategyError
from distopt.functional import _FunctionalAdam
from tests import torchscript
from tests.places import own_device
from tests.ranks import on_devices, on_sparse_devices, rank, world
from tests.runtime.oracle import (
    MODES,
    OPTIMIZERS,
    SMALL_BUCKETS,
    Both,
    Pair,
    assert_replicas_identical,
    assert_same_weights,
    bits,
    build,
    loss_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(TorchScript|torch.jit)")
each_home = pytest.mark.parametrize("home", ["distopt", "torch"])
OPTIONS = {
    "Adam": {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1},
    "AdamW": {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1},
    "Adagrad": {
        "lr": 0.05,
        "lr_decay": 0.2,
        "weight_decay": 0.1,
        "initial_accumulator_value": 0.3,
        "eps": 0.1,
    },
    "SGD": {"lr": 0.05, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1},
}


def class_of(home, name):
    return getattr(distopt.functional if home == "distopt" else torch.distributed.optim, f"_Functional{name}")


def make(home, name, params, **options):
    return class_of(home, name)(list(params), **(options or OPTIONS[name]))


class ByHand:
    """Steps a functional optimizer as if it were an ordinary one."""

    def __init__(self, functional):
        self.functional, self.params = functional, functional.param_group["params"]

    def step(self):
        self.functional.step([param.grad for param in self.params])

    def zero_grad(self):
        for param in self.params:
            param.grad = None


def alone(model, optimizer, steps):
    for step in steps:
        sum(loss_of(model, step, other) / world() for other in range(world())).backward()
        optimizer.step()
        optimizer.zero_grad()


def together(model, optimizer, steps):
    for step in steps:
        loss_of(model, step, rank()).backward()
        optimizer.step()
        optimizer.zero_grad()


def wrap(model, functional, mode="stage1", **strategy):
    return distopt.wrap(model, functional, SMALL_BUCKETS | MODES[mode] | strategy)


def pair_of(home, name, strategy, model=None, **options):
    """A wrapped functional optimizer, beside torch.optim's class."""
    options = options or OPTIONS[name]
    plain = partial(getattr(torch.optim, name), **options)
    return Pair(strategy, plain, model, wrapped=partial(make, home, name, **options))


VARIANTS = [
    *((name, {}) for name in OPTIONS),
    *((name, OPTIONS[name] | {"maximize": True, "foreach": True}) for name in OPTIONS),
    ("Adam", {"lr": 0.05, "betas": (0.5, 0.5), "amsgrad": True}),
    ("AdamW", {"lr": 0.05, "betas": (0.5, 0.5), "amsgrad": True, "fused": True}),
    ("Adagrad", {"warmup_lr_multiplier": 0.1, "warmup_num_iters": 3.0, "coalesce_grad": False}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"weight_decay": 0.0}),
]


@on_devices(3)
@pytest.mark.parametrize("earlier", [0, 2])
@pytest.mark.parametrize(
    ("home", "name", "options"),
    [
        *((home, *variant) for home in ("distopt", "torch") for variant in VARIANTS),
        ("distopt", "Adam", {"weight_decay": 0.5, "decoupled_weight_decay": True, "capturable": True}),
        ("torch", "Adadelta", {"rho": 0.5, "weight_decay": 0.1, "maximize": True}),
        ("torch", "Adamax", {"betas": (0.5, 0.6), "eps": 0.01}),
        ("torch", "RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "eps": 0.01}),
        ("torch", "Rprop", {"etas": (0.4, 1.5), "step_sizes": (0.005, 0.02)}),
    ],
)
def test_it_goes_on_as_the_functional_optimizer_would(home, name, options, earlier):
    model, reference = build(), build()
    functional = make(home, name, model.parameters(), **options)
    alone(model, ByHand(functional), range(earlier))
    optimizer = wrap(model, functional, "overlap")
    together(model, optimizer, range(earlier, 5))
    alone(reference, ByHand(make(home, name, reference.parameters(), **options)), range(5))
    assert_same_weights(model, reference)
    assert_replicas_identical(model)
    assert not functional.state
    plan = str(optimizer.plan)
    assert f"_Functional{name}" in plan and "Kernel:" in plan if name in OPTIONS else name in plan


@on_devices(2)
@pytest.mark.parametrize("kernel", ["native", "fused", "foreach", "reference"])
@pytest.mark.parametrize("options", [{"momentum": 0.9, "dampening": 0.5}, {}])
def test_the_nesterov_options_that_only_torchs_functional_class_allows(options, kernel):
    kernel = "auto" if kernel == "native" and own_device().type != "cpu" else kernel
    model, reference = build(), build()
    ours, theirs = (
        make("torch", "SGD", m.parameters(), nesterov=True, **options) for m in (model, reference)
    )
    together(model, wrap(model, ours, kernel=kernel), range(3))
    alone(reference, ByHand(theirs), range(3))
    assert_same_weights(model, reference)


@on_devices(3)
@each_home
@pytest.mark.parametrize("name", OPTIONS)
def test_stages_and_per_rank_settings_with_an_unused_layer(home, name):
    ranks = {0: {"sharded": {"share": 2.5}}, 1: {"kernel": "foreach"}}
    pair = pair_of(home, name, MODES["stage2"] | {"clip": {"max_norm": 0.5}, "ranks": ranks})
    for step in range(4):
        pair.step(lambda model, other, step=step: loss_of(model, step, other, extra=step % 2 == 1))


@on_sparse_devices(2)
@each_home
@pytest.mark.parametrize("name", ["Adagrad", "SGD"])
def test_a_sparse_table(home, name):
    model = build(partial(torch.nn.Embedding, 20, 3, sparse=True))
    pair = pair_of(home, name, MODES["stage1"], model, lr=0.1)
    for step in range(3):
        pair.step(
            lambda model, other, step=step: (
                model(torch.tensor([step, other, 19], device=own_device())).sin().sum()
            )
        )


@on_devices(2)
@each_home
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_one_cycle_moves_the_momentum_too(home, name):
    pair = pair_of(home, name, MODES["overlap"])
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(one, 0.05, total_steps=8) for one in (pair.optimizer, pair.plain)
    ]
    for step in range(5):
        pair.train(1, start=step)
        for scheduler in schedulers:
            scheduler.step()
    group, defaults = pair.plain.param_groups[0], pair.original.defaults
    assert defaults["lr"] == group["lr"]
    assert (
        defaults["momentum"] == group["momentum"] if name == "SGD" else defaults["beta1"] == group["betas"][0]
    )


@on_devices(2)
@each_home
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("through", ["original", "optimizer"])
def test_writes_to_defaults_take_effect(home, mode, through):
    pair = pair_of(home, "Adam", MODES[mode])
    defaults, group = getattr(pair, through).defaults, pair.plain.param_groups[0]
    for step in range(3):
        defaults["lr"] *= 0.5
        defaults.update(beta2=0.5 + step / 10, note=step)
        group.update(lr=group["lr"] * 0.5, betas=(0.8, 0.5 + step / 10))
        pair.train(1, start=step)
    assert dict(pair.original.defaults).items() >= {"lr": group["lr"], "beta1": 0.8, "beta2": 0.7}.items()
    assert defaults["note"] == 2 and "note" not in pair.optimizer.param_groups[0]
    with pytest.raises(DistoptError, match="needs its lr"):
        del defaults["lr"]


@on_devices(2)
@each_home
def test_master_weights_and_accumulation_give_the_bits_of_torchs_class(home):
    results = []
    for maker in (partial(make, home, "AdamW"), partial(torch.optim.AdamW, **OPTIONS["AdamW"])):
        model = build(dtype=torch.bfloat16)
        stages = {"precision": {"master_weights": True}, "accumulate": {"steps": 2}}
        together(model, wrap(model, maker(model.parameters()), **stages), range(4))
        results.append(bits(model))
    assert results[0] == results[1] != bits(build(dtype=torch.bfloat16))


@on_devices(2)
def test_a_tensor_lr_is_followed_in_place():
    lr = torch.tensor(0.1, dtype=torch.float64)
    pair = pair_of("distopt", "SGD", MODES["stage1"], lr=lr)
    pair.train(1)
    lr.mul_(0.5)
    pair.train(1, start=1)


@on_devices(2)
@each_home
@pytest.mark.parametrize("change", ["old dict", "new dict", "flag", "params"])
def test_a_change_that_cannot_take_effect_raises(home, change):
    model = build()
    functional = make(home, "Adam", model.parameters())
    old, optimizer = functional.defaults, wrap(model, functional)
    together(model, optimizer, [0])
    if change == "old dict":
        old["lr"] = 1.0
    elif change == "new dict":
        functional.defaults = {**functional.defaults, "lr": 1.0}
    elif change == "flag":
        getattr(functional, "flags", vars(functional))["maximize"] = True
    else:
        functional.param_group["params"].append(torch.zeros(1))
    with pytest.raises(DistoptError, match="does not reach"):
        optimizer.step()


@on_devices(2)
@each_home
def test_the_original_is_retired(home):
    model = build()
    functional = make(home, "SGD", model.parameters())
    optimizer, before = wrap(model, functional), bits(model)
    grads = [torch.ones_like(param) for param in model.parameters()]
    with pytest.raises(DistoptError, match="took over its state"):
        functional.step(grads)
    with pytest.raises(DistoptError, match="took over its state"):
        functional.step_param(model.first.weight, grads[0])
    with pytest.raises(DistoptError, match="took over its state"):
        functional.state[model.first.weight]
    optimizer.close()
    with pytest.raises(StrategyError, match="wrapped already"):
        wrap(model, functional)
    assert bits(model) == before


@on_devices(2)
@each_home
@pytest.mark.parametrize("name", OPTIONS)
def test_a_refused_wrap_leaves_it_as_it_was(home, name):
    model, reference = build(), build()
    functional = make(home, name, model.parameters())
    alone(model, ByHand(functional), [0])
    attributes, defaults = dict(vars(functional)), dict(functional.defaults)
    with pytest.raises(StrategyError, match="nothing"):
        wrap(model, functional, lars={"exclude": ["nothing.*"]})
    with pytest.raises(StrategyError, match="once"):
        wrap(model, [functional, functional])
    functional.defaults["lr"] += rank()
    with pytest.raises(StrategyError, match="lr"):
        wrap(model, functional)
    functional.defaults["lr"] = defaults["lr"]
    assert vars(functional).keys() == attributes.keys() and functional.defaults == defaults
    assert all(value is attributes[key] for key, value in vars(functional).items())
    alone(model, ByHand(functional), [1])
    together(model, wrap(model, functional), [2])
    alone(reference, ByHand(make(home, name, reference.parameters())), range(3))
    assert_same_weights(model, reference)


@on_devices(3)
def test_a_list_of_functional_and_ordinary_optimizers():
    def three(model):
        rest = [*model.head.parameters(), *model.extra.parameters()]
        first, second = model.first.parameters(), model.second.parameters()
        return [
            make("torch", "Adam", first),
            make("distopt", "SGD", second),
            torch.optim.RMSprop(rest, eps=0.1),
        ]

    model, reference = build(), build()
    ours, theirs = three(model), three(reference)
    optimizer = wrap(model, ours, "stage2")
    ours[1].defaults["lr"] = theirs[1].defaults["lr"] = 0.2
    together(model, optimizer, range(3))
    alone(reference, Both([*map(ByHand, theirs[:2]), theirs[2]]), range(3))
    assert_same_weights(model, reference)
    assert "_FunctionalAdam + _FunctionalSGD + RMSprop" in str(optimizer.plan)


@on_devices(2)
@each_home
@pytest.mark.parametrize("listed", [False, True])
def test_a_group_is_added(home, listed):
    def first(model):
        return [*model.first.parameters(), *model.second.parameters()]

    model, reference = build(), build()
    functional = make(home, "AdamW", first(model))
    given = [functional, OPTIMIZERS["sgd"](model.extra.parameters())] if listed else functional
    plain = torch.optim.AdamW(first(reference), **OPTIONS["AdamW"])
    optimizer, taker = wrap(model, given), {"optimizer": functional} if listed else {}
    optimizer.add_param_group({"params": model.head.parameters(), "lr": 0.1}, **taker)
    plain.add_param_group({"params": reference.head.parameters(), "lr": 0.1})
    together(model, optimizer, range(3))
    alone(reference, Both([plain, OPTIMIZERS["sgd"](reference.extra.parameters())][: 1 + listed]), range(3))
    assert_same_weights(model, reference)


@on_devices(3)
@pytest.mark.parametrize(
    ("home", "name"),
    [*((home, name) for home in ("distopt", "torch") for name in OPTIONS), ("torch", "RMSprop")],
)
def test_state_passes_to_torchs_class_and_back(home, name, tmp_path):
    """Each optimizer starts with another lr, and must take the saved one."""
    options = OPTIONS.get(name, {"lr": 0.01, "eps": 0.01})
    ordinary, other = getattr(torch.optim, name), options | {"lr": 0.5}

    def fresh(functional):
        model = build(seed=1)
        given = (
            make(home, name, model.parameters(), **other)
            if functional
            else ordinary(model.parameters(), **other)
        )
        return model, given, wrap(model, given, "stage2" if functional else "plain")

    model = build()
    optimizer = wrap(model, make(home, name, model.parameters(), **options))
    together(model, optimizer, [0])
    for step, functional in [(1, False), (2, True)]:
        path = distopt.save(tmp_path, model, optimizer)
        model, given, optimizer = fresh(functional)
        distopt.load(path, model, optimizer)
        together(model, optimizer, [step])
    assert given.defaults["lr"] == options["lr"]

    for to in range(world()):
        optimizer.consolidate_state_dict(to)
        if to == rank():
            saved = copy.deepcopy(optimizer.state_dict())
    unwrapped = build()
    unwrapped.load_state_dict(model.state_dict())
    plain = ordinary(unwrapped.parameters(), **other)
    plain.load_state_dict(saved)
    alone(unwrapped, plain, [3])
    model, _, optimizer = fresh(True)
    model.load_state_dict(unwrapped.state_dict())
    optimizer.load_state_dict(plain.state_dict())
    together(model, optimizer, [4])

    reference = build()
    alone(reference, ordinary(reference.parameters(), **options), range(5))
    assert_same_weights(model, reference)


@on_devices(2)
@each_home
def test_torchs_distributed_checkpoint(home, tmp_path):
    def both(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model, reference = build(), build()
    optimizer = wrap(model, make(home, "Adam", model.parameters()))
    together(model, optimizer, [0])
    dcp.save(both(model, optimizer), checkpoint_id=tmp_path)
    model = build(seed=1)
    optimizer = wrap(model, make(home, "Adam", model.parameters(), lr=0.5))
    state = both(model, optimizer)
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    together(model, optimizer, [1])
    alone(reference, torch.optim.Adam(reference.parameters(), **OPTIONS["Adam"]), range(2))
    assert_same_weights(model, reference)


@each_home
def test_subclasses(home):
    class Preset(class_of(home, "SGD")):
        def __init__(self, params):
            super().__init__(list(params), **OPTIONS["SGD"])

    class Halving(Preset):
        def step(self, gradients):
            super().step([grad / 2 for grad in gradients])

    Pair({}, partial(torch.optim.SGD, **OPTIONS["SGD"]), wrapped=Preset).train()
    model = build()
    with pytest.raises(StrategyError, match=r"Halving has a step\(\) of its own.*plain _FunctionalSGD"):
        distopt.wrap(model, Halving(model.parameters()))


@torchscript.needed
@each_home
def test_an_instance_inside_torchscript_is_refused(home):
    model = build()
    with pytest.raises(StrategyError, match="_FunctionalSGD lives inside TorchScript"):
        distopt.wrap(model, torch.jit.script(make(home, "SGD", model.parameters())))


@torchscript.needed
def test_an_instance_from_a_scripted_function_is_taken():
    @torch.jit.script
    def start(params: list[torch.Tensor], grads: list[torch.Tensor | None]):
        functional = _FunctionalAdam(params, lr=0.01)
        functional.step(grads)
        return functional

    @torch.jit.script
    def go_on(functional: _FunctionalAdam, grads: list[torch.Tensor | None]):
        functional.step(grads)

    model, reference = build(), build()
    params = list(model.parameters())
    grads = list(torch.autograd.grad(loss_of(model, 0, 0), params))
    functional = start(params, grads)
    together(model, wrap(model, functional), [1, 2])
    with pytest.raises(RuntimeError, match="state"):
        go_on(functional, grads)
    alone(reference, torch.optim.Adam(reference.parameters(), lr=0.01), range(3))
    assert_same_weights(model, reference)


@each_home
def test_other_refusals(home):
    model = build()
    with pytest.raises(StrategyError, match="has no parameters"):
        distopt.wrap(model, make(home, "SGD", [], _allow_empty_param_list=True))
    functional = make(home, "Adam", model.first.parameters())
    functional.step_param(model.head.bias, torch.ones_like(model.head.bias))
    with pytest.raises(StrategyError, match="not in its list"):
        distopt.wrap(model, functional)
    functional = make(home, "Adam", model.parameters())
    functional.defaults["beta1"] = 1.5
    with pytest.raises(StrategyError, match="Invalid betas"):
        distopt.wrap(model, functional)
    with pytest.raises(StrategyError, match="non-leaf"):
        distopt.wrap(model, make(home, "SGD", [model.head.bias * 2]))
    with pytest.raises(StrategyError, match="differentiable"):
        distopt.wrap(model, make("distopt", "SGD", model.parameters(), differentiable=True))
