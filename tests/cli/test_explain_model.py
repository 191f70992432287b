"""`distopt explain --json` and `--model`."""

import json
import re
import sys

import pytest
import torch
from click.testing import CliRunner

import distopt
from distopt._compat.dtensor import local_tensor
from distopt.cli import main
from tests.cli import models
from tests.launch.commands import CONFIGS, ROOT
from tests.ranks import run
from tests.strategy.helpers import resolved, settings

SHARDED = ROOT / "configs/sharded_overlap.yaml"
MODELS = "tests.cli.models"


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def explain(*arguments):
    return CliRunner().invoke(main, ["explain", *map(str, arguments)], catch_exceptions=False)


def as_json(*arguments):
    result = explain(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_json_gives_each_rank_a_strategy_with_its_settings(config):
    report = as_json(config, "--world-size=4")
    by_rank = {rank: entry["strategy"] for entry in report["settings"] for rank in entry["ranks"]}
    assert tuple(settings(by_rank[rank]) for rank in range(4)) == resolved(config, 4).settings
    assert (report["warnings"], report["model"]) == ([], None)


def test_json_has_the_documented_keys_and_the_warnings(tmp_path):
    (tmp_path / "s.yaml").write_text("ranks: {9: {overlap: true}}")
    report = as_json(tmp_path / "s.yaml", "--world-size=2", f"--model={MODELS}:gpt")
    keys = [*report, *(f"settings[].{key}" for key in report["settings"][0])]
    keys += [f"model.{key}" for key in report["model"]]
    table = (ROOT / "docs/cli.md").read_text(encoding="utf-8").partition("| Key |")[2].partition("\n\n")[0]
    documented = [key for row in table.splitlines()[2:] for key in re.findall("`(.*?)`", row.split("|")[1])]
    assert sorted(keys) == sorted(documented)
    assert "matches no rank" in report["warnings"][0]
    assert settings({"transport": report["model"]["transport"]}).transport != "auto"


def real_plan(config, optimizer, size):
    def task():
        model = models.awkward()
        plan = (wrapped := distopt.wrap(model, optimizer(model), config)).plan
        figures = {
            "state_bytes": list(plan.state_bytes),
            "sent_bytes": list(plan.sent_bytes),
            "unsharded_state_bytes": plan.unsharded_state_bytes,
            "weight_bytes": sum(local_tensor(param).nbytes for param in model.parameters()),
        }
        wrapped.close()
        return figures, str(plan)

    return run(size, task)[0]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_the_plan_is_that_of_a_real_wrap(config):
    own = settings(config).optimizer is None
    figures, text = real_plan(config, lambda model: torch.optim.AdamW(model.parameters()) if own else None, 3)
    arguments = (config, "--world-size=3", f"--model={MODELS}:awkward", "--device=cpu")
    assert as_json(*arguments)["model"].items() >= figures.items()
    assert text in explain(*arguments).stdout


@pytest.mark.parametrize(
    ("name", "build", "shown"),
    [
        ("torch.optim:Adagrad", lambda model: torch.optim.Adagrad(model.parameters()), "Adagrad"),
        (f"{MODELS}:two_optimizers", models.two_optimizers, "SGD + Adam"),
        (
            "distopt.functional:_FunctionalAdagrad",
            lambda model: torch.optim.Adagrad(model.parameters()),
            "_FunctionalAdagrad",
        ),
        (
            "torch.distributed.optim:_FunctionalAdam",
            lambda model: torch.optim.Adam(model.parameters()),
            "_FunctionalAdam",
        ),
    ],
)
def test_an_optimizer_of_ones_own(name, build, shown):
    figures, _ = real_plan(SHARDED, build, 2)
    report = as_json(
        SHARDED, "--world-size=2", f"--model={MODELS}:awkward", "--device=cpu", "--optimizer", name
    )
    assert report["model"].items() >= (figures | {"optimizer": shown}).items()


def test_an_unknown_element_wise_optimizer_under_stage_3(tmp_path):
    (config := tmp_path / "s.yaml").write_text("sharded: {stage: 3}\nbucket_mb: 0.001")
    _, text = real_plan(config, lambda model: torch.optim.RMSprop(model.parameters()), 2)
    assert "on each rank's part of the tensors" in text
    arguments = ("--world-size=2", f"--model={MODELS}:awkward", "--device=cpu")
    assert text in explain(config, *arguments, "--optimizer=torch.optim:RMSprop").stdout


def test_a_model_far_beyond_this_machine_on_4096_gpus():
    arguments = ("--world-size=4096", "--nproc-per-node=8", "--device=cuda", f"--model={MODELS}:huge")
    model = as_json(SHARDED, *arguments)["model"]
    weights = model["weight_bytes"]
    assert weights == pytest.approx(4 * (62 * 12 * 12_288**2 + 2 * 100_000 * 12_288), rel=1e-3)
    assert model["state_bytes"] == pytest.approx([2 * weights / 4096] * 4096, rel=0.01)
    assert model["sent_bytes"] == pytest.approx([2 * weights] * 4096, rel=0.01)
    assert (model["device"], model["transport"]) == ("cuda", "collective")


def test_the_text_says_what_it_assumes():
    text = explain(SHARDED, "--world-size=4", "--nproc-per-node=2", f"--model={MODELS}:awkward").stdout
    assumed = text.partition("This assumes:")[2]
    assert all(words in assumed for words in ("bfloat16 and float32", "AdamW, since", "2 identical nodes"))


def test_what_wrap_would_refuse_for_this_model_is_refused(tmp_path):
    (tmp_path / "s.yaml").write_text("\nlars: {exclude: '*.bais'}")
    result = explain(tmp_path / "s.yaml", "--world-size=2", f"--model={MODELS}:gpt", "--json")
    assert result.exit_code == 1 and "s.yaml:2: lars.exclude" in result.stderr and result.stdout == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model=gpt"], "does not name a function"),
        (["--model=absent.nets:gpt"], "there is no module absent"),
        (["--model=absent.py:gpt"], "there is no such file"),
        (["--model=broken_nets:gpt"], r"ModuleNotFoundError at .*broken_nets.py:2: .*absent"),
        (["--model=json.py:gpt"], "another module has the name json"),
        ([f"--model={MODELS}:gtp"], "has no gtp. Did you mean gpt?"),
        ([f"--model={MODELS}:ready_made"], "this is a Linear. Name a function"),
        ([f"--model={MODELS}:pair"], "it returned a tuple"),
        ([f"--model={MODELS}:loss"], "missing 1 required.*\nIt is called with no arguments"),
        ([f"--model={MODELS}:reads_values"], r"models.py:\d+: .*\n.*meta device"),
        ([f"--model={MODELS}:lazy"], "weight has no shape yet"),
        (["--model=torch.nn:ReLU"], "no trainable parameters"),
        (
            [f"--model={MODELS}:gpt", "--optimizer=builtins:str"],
            "--optimizer builtins:str: it returned a str",
        ),
        (["--device=cpu"], "Give --model too"),
    ],
)
def test_bad_code_gets_a_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken_nets.py").write_text("\nimport absent")
    (tmp_path / "json.py").write_text("")
    result = explain(SHARDED, "--world-size=2", *arguments)
    assert result.exit_code != 0 and re.search(message, result.stderr), result.output
