"""Optimizers that distopt does not know, lists of optimizers, two models, and groups added in mid-run."""

import pytest
import torch
from torch import nn

import distopt
from tests.ranks import on_devices, on_ranks, rank
from tests.runtime.oracle import (
    MODES,
    OPTIMIZERS,
    Both,
    Pair,
    add_group,
    assert_same_weights,
    batch,
    bits,
    build,
    held,
    loss_of,
)
from tests.timm_oracle import timm_optimizer

modes = pytest.mark.parametrize("mode", MODES)


class Quirky(torch.optim.SGD):
    """A subclass with counters in itself and in its groups, a table by parameter, and a norm per tensor."""

    def __init__(self, params):
        super().__init__(params, lr=0.1)
        self.calls = 0
        self.boost = {param: 1 + index for index, param in enumerate(self.param_groups[0]["params"])}

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + self.calls
        for group in self.param_groups:
            group["seen"] = group.get("seen", 0) + 1
            for param in group["params"]:
                if param.grad is not None:
                    rate = (
                        group["lr"]
                        * self.boost.get(param, 1)
                        * self.calls
                        / self.state["total"]
                        / group["seen"]
                    )
                    param.data = param.data - rate * param.grad / param.grad.norm()


UNKNOWN = {
    "rmsprop": lambda params: torch.optim.RMSprop(params, lr=0.01, momentum=0.5, centered=True),
    "adafactor": lambda params: torch.optim.Adafactor(params, lr=0.05),
    "nadam": lambda params: torch.optim.NAdam(params, foreach=True),
    "timm_lamb": lambda params: timm_optimizer("lamb").Lamb(params, lr=0.01, max_grad_norm=None),
    "timm_adan": lambda params: timm_optimizer("adan").Adan(params, lr=0.01),
    "subclass": Quirky,
}


@on_devices(1, 3)
@modes
@pytest.mark.parametrize("optimizer", UNKNOWN)
def test_an_unknown_optimizer_gives_its_single_process_result(optimizer, mode):
    pair = Pair(MODES[mode] | ({} if mode == "overlap" else {"clip": {"max_norm": 0.5}}), UNKNOWN[optimizer])
    for step in range(4):
        pair.step(lambda model, other, step=step: loss_of(model, step, other, extra=step % 2 == other))
    pair.optimizer.synchronize()
    for key in ("step", "seen"):
        assert pair.optimizer.param_groups[0].get(key) == pair.plain.param_groups[0].get(key)
    assert "assumes that it" in str(pair.optimizer.plan)


@on_devices(3)
def test_an_unknown_optimizers_state_is_dealt_whole():
    pair = Pair(
        MODES["stage2"] | {"bucket_mb": 10},
        UNKNOWN["rmsprop"],
        build(lambda: nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(6)))),
    )
    pair.step(lambda model, other: model(next(batch(other))).sum())
    count = [entry["square_avg"].shape for entry in held(pair.optimizer).values() if "square_avg" in entry]
    assert count == [(7, 7)] * 2


@on_devices(2)
def test_one_that_looks_across_parameters_runs_whole_or_is_refused():
    def make(params):
        return timm_optimizer("lamb").Lamb(params, lr=0.01, max_grad_norm=0.1)

    Pair({}, make).train()
    with pytest.raises(distopt.StrategyError, match=r"max_grad_norm.*`clip`"):
        Pair(MODES["stage1"], make)
    with pytest.raises(distopt.StrategyError, match=r"LBFGS.*all parameters at once"):
        Pair({}, torch.optim.LBFGS)


@on_devices(2)
@modes
@pytest.mark.parametrize("name", ["LARS", "LAMB", "FusedAdam", "AdamW", "Adagrad"])
def test_distopts_own_classes(name, mode):
    strategy = MODES[mode] | ({"ranks": {1: {"overlap": False}}} if mode == "overlap" else {})
    pair = Pair(strategy, lambda params: getattr(distopt.optim, name)(params, lr=0.01, weight_decay=0.01))
    pair.train()
    assert "does not know" not in str(pair.optimizer.plan)


@on_devices(2)
def test_their_kernel_argument_is_applied_or_refused():
    def make(params):
        return distopt.optim.AdamW(params, kernel="foreach")

    assert "Kernel: foreach" in str(Pair(MODES["stage2"], make).optimizer.plan)
    with pytest.raises(distopt.StrategyError, match="in one place"):
        Pair({"kernel": "fused"}, make)


def muon_with_adamw(params):
    params = list(params)
    matrices, rest = [p for p in params if p.ndim == 2], [p for p in params if p.ndim != 2]
    return Both([torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01)])


@on_devices(2, 3)
@modes
def test_a_list_is_one_optimizer_with_one_norm(mode):
    pair = Pair(MODES[mode] | ({} if mode == "overlap" else {"clip": {"max_norm": 0.2}}), muon_with_adamw)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(one, 0.5) for one in (pair.optimizer, *pair.plain)]
    for step in range(3):
        pair.train(1, step)
        for scheduler in schedulers:
            scheduler.step()
    assert [group["lr"] for group in pair.optimizer.param_groups] == [0.02 / 8, 0.01 / 8]


@on_devices(2)
@modes
def test_a_gan(mode):
    def models():
        return build(), build(lambda: nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 1)))

    def train(generator, critic, optimizers, ranks):
        for step in range(3):
            data = [tuple(batch(step, other)) for other in ranks]
            optimizers[1].zero_grad()
            (sum((critic(generator(x).detach()) - critic(y)).mean() for x, y in data) / len(data)).backward()
            optimizers[1].step()
            # Updating during backward, the critic has to be told that this pass is not for it.
            critic.requires_grad_(mode != "overlap")
            optimizers[0].zero_grad()
            (sum(-critic(generator(x)).mean() for x, _ in data) / len(data)).backward()
            optimizers[0].step()
            critic.requires_grad_(True)

    ours, theirs = models(), models()
    wrapped = [distopt.wrap(model, OPTIMIZERS["adam"](model.parameters()), MODES[mode]) for model in ours]
    train(*ours, wrapped, [rank()])
    train(*theirs, [OPTIMIZERS["adam"](model.parameters()) for model in theirs], range(2))
    for model, reference in zip(ours, theirs, strict=True):
        assert_same_weights(model, reference)


@on_devices(1, 3)
@modes
@pytest.mark.parametrize(
    "optimizer", [OPTIMIZERS["adamw"], OPTIMIZERS["adagrad"], UNKNOWN["rmsprop"], Quirky]
)
def test_add_param_group_thaws_layers(optimizer, mode):
    model = build()
    model.first.requires_grad_(False)
    # `second` is trainable all along, but joins the optimizer late too.
    pair = Pair(MODES[mode], lambda params: optimizer(list(params)[4:]), model)
    pair.train(2)
    for step, name in enumerate(["second", "first"]):
        for net, taker in ((pair.module, pair.optimizer), (pair.reference, pair.plain)):
            layer = getattr(net, name).requires_grad_()
            pair.reference.zero_grad()
            add_group(taker, {"params": layer.parameters(), "lr": 0.03})
        pair.train(2, 2 + 2 * step)
    assert len(pair.optimizer.param_groups) == 3


@on_devices(2)
def test_add_param_group_to_a_list_and_refusals_that_change_nothing():
    model = build()
    model.first.requires_grad_(False)
    pair = Pair(MODES["stage2"], lambda params: muon_with_adamw(list(params)[2:]), model)
    pair.train(1)
    for net in (pair.module, pair.reference):
        net.first.requires_grad_()
    adamw, first = pair.original[1], pair.module.first
    attempts = {
        "Say which": ({"params": [first.bias]}, None),
        "does not belong to the model": ({"params": [nn.Parameter(torch.ones(1))]}, adamw),
        "also in group": ({"params": [pair.module.head.weight]}, adamw),
        "lr of parameter group 2": ({"params": first.parameters(), "lr": 1 + rank()}, adamw),
    }
    before = bits(pair.module)
    for message, arguments in attempts.items():
        with pytest.raises(distopt.StrategyError, match=message):
            pair.optimizer.add_param_group(*arguments)
        assert len(pair.optimizer.param_groups) == 2 and bits(pair.module) == before
    pair.optimizer.add_param_group({"params": first.parameters()}, optimizer=adamw)
    pair.plain[1].add_param_group({"params": pair.reference.first.parameters()})
    pair.train(2, 1)


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage2"])
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
@pytest.mark.parametrize("scales", [(None, None), (1024, None), (None, 8), (1024, 8)], ids=str)
def test_one_weighted_backward_through_two_models(scales, ddp, mode):
    pairs = [Pair(MODES[mode] | {"precision": {"loss_scale": scale}}, ddp=ddp) for scale in scales]
    weights = [(0, 3), (2, 5)]

    def loss(models, *key):
        return loss_of(models[0], *key) * loss_of(models[1], *key, 1)

    for key, weight in enumerate(weights[rank()]):
        pairs[0].optimizer.backward(loss([pair.model for pair in pairs], key, rank()), weight)
    references = [pair.reference for pair in pairs]
    terms = [loss(references, key, other) * weights[other][key] for other in range(2) for key in range(2)]
    (sum(terms) / 10).backward()
    for pair in pairs:
        pair.optimizer.step()
        pair.plain.step()
        pair.check()


@on_ranks(2)
@modes
def test_ranks_may_reach_two_models_in_opposite_orders(mode):
    pairs = [Pair(MODES[mode]) for _ in range(2)]
    sum(loss_of(pair.model, rank()) for pair in pairs[:: (-1) ** rank()]).backward()
    for pair in pairs:
        pair.optimizer.step()
        pair.follow(loss_of(pair.reference, other) for other in range(2))
        pair.check()


@on_devices(1)
def test_an_optimizer_around_another_is_refused():
    with pytest.raises(distopt.StrategyError, match=r"Lookahead.*another optimizer"):
        Pair({}, lambda params: timm_optimizer("lookahead").Lookahead(OPTIMIZERS["sgd"](params)))


@on_devices(2)
def test_after_add_param_group_zeroed_gradients_are_no_backward():
    pair = Pair({}, lambda params: OPTIMIZERS["sgd"](list(params)[2:]))
    loss_of(pair.model, rank()).backward()
    pair.optimizer.step()
    pair.optimizer.zero_grad(set_to_none=False)
    pair.optimizer.add_param_group({"params": pair.module.first.parameters()})
    pair.optimizer.step()
    assert pair.optimizer.last_step.weight == 0


@on_devices(2)
def test_matrices_can_be_dealt_by_the_work_of_their_update():
    def trained(balance):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(shape) for shape in [(64, 64), (1024, 4)] * 2)
        strategy = {"sharded": {"balance": balance}}
        optimizer = distopt.wrap(model, type("Mine", (torch.optim.Muon,), {})(model.parameters()), strategy)
        sum(param.sin().sum() for param in model).backward()
        optimizer.step()
        owned = [param for param in model if "momentum_buffer" in held(optimizer)[param]]
        return sorted(tuple(param.shape) for param in owned), [param.tolist() for param in model]

    (by_size, first), (by_compute, second) = trained("size"), trained("compute")
    assert by_size[0] == by_size[1] and by_compute == [(64, 64), (1024, 4)] and first == second
