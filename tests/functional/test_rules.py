import pytest
import torch

from distopt import DistoptError, optim
from distopt.functional.known import rule_for
from distopt.functional.rules import make_trust
from distopt.kernels.interface import SGDOptions, Trust
from tests.kernels.oracle import RULES


def build(cls, **options):
    optimizer = cls([torch.ones(2)], **options)
    return rule_for(optimizer), optimizer.param_groups[0]


def test_only_exact_types_are_known():
    class Custom(torch.optim.AdamW):
        pass

    class Ours(optim.AdamW):
        pass

    assert [build(cls)[0] for cls in (Custom, Ours, torch.optim.RMSprop)] == [None] * 3
    names = {name: build(getattr(optim, name))[0].name for name in set(optim.__all__) - {"Muon"}}
    adams = dict.fromkeys(["Adam", "AdamW", "FusedAdam", "LAMB"], "adam")
    assert names == {
        **adams,
        "SGD": "sgd",
        "LARS": "sgd",
        "Adagrad": "adagrad",
        "RowWiseAdagrad": "rowwise_adagrad",
    }


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_options_are_a_snapshot(device):
    rule, group = build(torch.optim.AdamW)
    group["lr"] = lr = torch.tensor([0.5], device=device)
    options = rule.options(group)
    lr.fill_(0.25)
    assert options.decoupled
    if device == "cpu":
        assert options.lr == 0.5
    else:
        assert options.lr.shape == () and options.lr._version == 0


def test_a_schedule_may_overshoot_zero_but_not_reach_nan():
    rule, group = build(torch.optim.SGD)
    assert rule.options({**group, "lr": -1e-20}).lr == -1e-20
    with pytest.raises(DistoptError, match="Invalid lr: nan"):
        rule.options({**group, "lr": float("nan")})


def test_state_names_and_fills():
    for cls, options, wanted in [
        (torch.optim.SGD, {}, {}),
        (torch.optim.SGD, {"momentum": 0.9}, {"momentum_buffer": 0}),
        (torch.optim.Adagrad, {"initial_accumulator_value": 0.5}, {"sum": 0.5}),
        (torch.optim.Adam, {"amsgrad": True}, {"exp_avg": 0, "exp_avg_sq": 0, "max_exp_avg_sq": 0}),
    ]:
        rule, group = build(cls, **options)
        assert rule.state(group) == wanted


def test_sgd_state_tells_a_started_buffer_from_a_fresh_one():
    rule, _ = build(torch.optim.SGD, momentum=0.9)
    buffer = torch.zeros(2)
    assert rule.export_state({"step": torch.tensor(0.0), "momentum_buffer": buffer, "x": 1}) == {"x": 1}
    assert rule.export_state({"step": torch.tensor(4.0), "momentum_buffer": buffer}).keys() == {
        "momentum_buffer"
    }
    assert rule.import_state({"momentum_buffer": None, "x": None}) == {"step": 0, "x": None}
    assert rule.import_state({"momentum_buffer": buffer})["step"] == 1
    foreign = {"step": torch.tensor(0.0), "momentum_buffer": object()}
    assert rule.import_state(rule.export_state(foreign)) == foreign


@pytest.mark.parametrize("step", [7, 7.0, torch.tensor([7]), torch.tensor(7.0, dtype=torch.float64)])
def test_any_step_is_imported_as_float32(step):
    imported = build(torch.optim.Adam)[0].import_state({"step": step})["step"]
    torch.testing.assert_close(imported, torch.tensor(7.0))


def trust(options, **changes):
    settings = {"coeff": None, "weight_decay": None, "eps": 0.0, "always_adapt": True, "trust_clip": False}
    return make_trust(options, **{**settings, "lr_in_momentum": True, "excluded": False, **changes})


def test_trust_defaults():
    assert trust(RULES["sgd"]) == Trust(coeff=0.001, weight_decay=0.1)
    assert trust(RULES["adam"], weight_decay=0.0) == Trust(coeff=1.0, weight_decay=0.0)
    assert trust(RULES["adagrad"], coeff=2.0, excluded=True) == Trust(2.0, 0.0, adapt=False)
    assert trust(RULES["adam"], always_adapt=False).adapt
    assert not trust(RULES["adam"], always_adapt=False, weight_decay=0.0).adapt


def test_dampening_needs_lr_outside_the_momentum():
    damped = SGDOptions(0.1, 0.9, 0.5, 0.0)
    assert not trust(damped, lr_in_momentum=False).lr_in_momentum
    with pytest.raises(DistoptError, match="lr_in_momentum to false"):
        trust(damped)
