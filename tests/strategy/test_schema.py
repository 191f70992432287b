import pickle
import subprocess
import sys

import numpy as np
import pydantic
import pytest
import torch

from distopt import Strategy, StrategyError
from distopt.strategy import layers, register_block, schema
from tests.strategy.helpers import resolved, settings


def test_everything_is_off_by_default():
    assert settings(None).model_dump(exclude_none=True) == {
        "kernel": "auto",
        "transport": "auto",
        "bucket_mb": "auto",
        "unshared": (),
        "sync_buffers": True,
        "custom": {},
    }


@pytest.mark.parametrize(
    ("block", "stage"),
    [(True, 1), ({}, 1), ({"stage": 2}, 2), (False, None), ({"enabled": False, "stage": 2}, None)],
)
def test_forms_of_a_block(block, stage):
    assert getattr(settings({"sharded": block}).sharded, "stage", None) == stage


def test_a_disabled_block_needs_no_required_key():
    assert settings({"clip": False, "optimizer": {"enabled": False}}) == schema.Settings()


def test_only_bare_precision_means_master_weights():
    assert settings({"precision": True}).precision.master_weights
    precision = settings({"precision": {"reduce_dtype": torch.bfloat16}}).precision
    assert (precision.master_weights, precision.reduce_dtype) == (False, "bf16")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (1024, (1024, False, 2, 0.5, 2000)),
        ("dynamic", (65536, True, 2, 0.5, 2000)),
        ({"init": 8, "growth_interval": 5}, (8, True, 2, 0.5, 5)),
    ],
)
def test_forms_of_loss_scale(written, expected):
    scale = settings({"precision": {"loss_scale": written}}).precision.loss_scale
    assert tuple(scale.model_dump().values()) == expected


def test_only_given_options_reach_torch():
    block = {"name": "adam", "lr": np.float32(0.5), "betas": [0, 0.5]}
    optimizer = settings({"optimizer": block | {"groups": {"match": "*.bias", "weight_decay": 0}}}).optimizer
    assert optimizer.options() == {"lr": 0.5, "betas": (0.0, 0.5)}
    assert optimizer.groups[0].options() == {"weight_decay": 0}


@pytest.mark.parametrize("rule", [torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad, torch.optim.SGD])
def test_each_rule_takes_the_options_of_its_torch_class(rule):
    placement = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
    defaults = {k: v for k, v in rule([torch.zeros(1)]).defaults.items() if k not in placement}
    assert settings({"optimizer": {"name": rule.__name__, **defaults}}).optimizer.options() == defaults


def test_parameter_selectors():
    glob, vectors = settings({"lars": {"exclude": ["*.bias", {"ndim": 1}]}}).lars.exclude
    assert glob.matches("blocks.0.qkv.bias", 2) and not glob.matches("head.Bias", 1)
    assert vectors.matches("norm.weight", 1) and not vectors.matches("head.bias", 2)
    assert {str(selector) for selector in {glob, vectors}} == {'"*.bias"', "{ndim: 1}"}


SGD = {"name": "sgd"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"shraded": True}, "shraded: unknown key. Did you mean 'sharded'"),
        ({"lars": {"enabled": False, "coef": 1}}, "lars.coef: unknown key. Did you mean 'coeff'"),
        ({"precision": {"loss_scale": {"int": 1}}}, "precision.loss_scale.int: .*Did you mean 'init'"),
        ({"optimizer": SGD | {"learning_rate": 1}}, "Did you mean 'lr'"),
        ({"custom": {}}, "custom: unknown key"),
        ({"kernel": "fuse"}, "Did you mean 'fused'"),
        ({"clip": True}, "clip: the limit is missing"),
        ({"clip": 1.0}, r"as in clip: \{max_norm"),
        ({"clip": {"max_norm": 0}}, "a number above 0"),
        ({"clip": {"max_norm": True}}, "true is not a number"),
        ({"clip": {"max_norm": float("inf")}}, "not finite"),
        ({"clip": {"max_norm": 10**400}}, "not finite"),
        ({"bucket_mb": float("nan")}, "not finite"),
        ({"bucket_mb": 0}, "`auto` or a number above 0"),
        ({"accumulate": {"steps": 2.5}}, "whole number"),
        ({"sharded": 1}, "not a block"),
        ({"sharded": {"stage": 4}}, "Use one of: 1, 2, 3"),
        ({"sharded": {"stage": True}}, "not a number"),
        ({"sharded": {"share": -1}}, "at least 0"),
        ({"sharded": {"enabled": 1}}, "sharded.enabled: 1 is neither true nor false"),
        ({"precision": {"loss_scale": True}}, "`dynamic` or a number"),
        ({"precision": {"loss_scale": {"dynamic": False, "growth_factor": 3}}}, "never changes"),
        ({"lars": {"exclude": [{"dims": 1}]}}, r"lars.exclude\[0\]: .*not a parameter selector"),
        ({"optimizer": {"name": "adam", "momentum": 0.9}}, "optimizer.momentum: adam has no such option"),
        ({"optimizer": {"name": "adam", "betas": [0.9, 1]}}, r"betas\[1\]: .*below 1"),
        ({"optimizer": SGD | {"nesterov": True}}, "needs a momentum"),
        ({"optimizer": SGD | {"groups": [{"match": "*", "eps": 1}]}}, r"groups\[0\].eps: sgd has no"),
        ({"optimizer": SGD | {"groups": [{"lr": 1}]}}, r"groups\[0\].match: this key is missing"),
        ({"optimizer": SGD | {"groups": [{"match": []}]}}, "the list is empty"),
        ({"optimizer": SGD | {"groups": ["*.bias"]}}, "not a mapping"),
        (["sharded"], "not a strategy"),
    ],
)
def test_refusals(content, message):
    with pytest.raises(StrategyError, match=message) as caught:
        Strategy(content)
    assert "\n" not in str(caught.value)


def test_all_problems_are_reported_at_once(write):
    with pytest.raises(StrategyError) as caught:
        Strategy(write("clip:\n  max_nrom: 1\nsharded:\n  stage: 4\n"))
    places = [line.split(": ")[:2] for line in str(caught.value).splitlines()]
    assert places == [["s.yaml:2", "clip.max_nrom"], ["s.yaml:4", "sharded.stage"]]


def test_a_dict_that_contains_itself():
    content = {}
    content["ranks"] = {0: content}
    with pytest.raises(StrategyError, match="contain itself"):
        Strategy(content)


def test_a_strategy_is_a_frozen_copy():
    content = {"sharded": {"stage": 2}}
    strategy = Strategy(content)
    content["sharded"]["stage"] = 1
    sharded = settings(pickle.loads(pickle.dumps(strategy))).sharded
    assert sharded.stage == 2
    with pytest.raises(pydantic.ValidationError):
        sharded.stage = 1


def test_torch_is_not_imported():
    code = "import sys, distopt; distopt.Strategy({'sharded': True}); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.fixture
def noise_block(monkeypatch):
    def check(options):
        if options.get("std", 0) < 0:
            raise ValueError("std must not be negative")

    monkeypatch.setattr(layers, "_custom_blocks", {})
    register_block("noise", check)


def test_a_registered_block_merges_like_the_others(noise_block):
    content = {"noise": {"std": 1, "seed": 3}, "ranks": {1: {"noise": {"std": 2}}, 2: {"noise": False}}}
    assert [rank.custom for rank in resolved(content, 3).settings] == [
        {"noise": {"std": 1, "seed": 3}},
        {"noise": {"std": 2, "seed": 3}},
        {},
    ]


def test_a_registered_block_is_validated(noise_block, write):
    with pytest.raises(StrategyError, match=r"s.yaml:2: noise: .*std must not be negative"):
        Strategy(write("\nnoise: {std: -1}"))
    with pytest.raises(StrategyError, match="Did you mean 'noise'"):
        Strategy({"noize": True})


@pytest.mark.parametrize("key", ["sharded", "kernel", "ranks", "custom", "My Stage"])
def test_keys_that_cannot_be_registered(key):
    with pytest.raises(StrategyError, match=key):
        register_block(key, print)
