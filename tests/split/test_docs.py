"""The examples of the page on large models train."""

from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import distopt
from distopt.demo.model import GPT, next_token_loss
from tests.docs.examples import runs, runs_each
from tests.ranks import on_ranks
from tests.split import test_pipelines as pipelines

PAGE = "docs/large-models.md"


@pytest.mark.slow
@on_ranks(4)
@runs_each(PAGE, "python", without="pipeline=")
@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_an_example_lowers_the_loss(example, tmp_path):
    torch.manual_seed(0)
    build, batch = partial(GPT, 11, context=4, width=8), torch.randint(11, (2, 5))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    names, losses = example.python(tmp_path, model=build(), build=build, mesh=mesh), []
    for _ in range(4):
        losses.append(next_token_loss(names["model"], batch))
        losses[-1].backward()
        names["optimizer"].step()
        names["optimizer"].zero_grad()
    assert losses[-1] < losses[0]


@on_ranks(4)
@runs(PAGE, example="pipeline=schedule")
def test_the_pipeline_equals_one_process(example, tmp_path):
    run = pipelines.Run()
    run.optimizer.close()
    data = [pipelines.batch(step, run.replica) for step in range(2)]
    inputs, targets = (
        (lambda pair: pair[:1] * run.first),
        (lambda pair: {"target": pair[1]} if run.last else {}),
    )
    given = {"module": run.model, "schedule": run.schedule, "strategy": "fast", "data": data}
    run.optimizer = example.python(tmp_path, inputs=inputs, targets=targets, **given)["optimizer"]
    plain = torch.optim.AdamW(run.reference.parameters())
    for step in range(2):
        pairs = (pipelines.batch(step, replica) for replica in range(2))
        (sum(pipelines.mse(run.reference(x), target) for x, target in pairs) / 2).backward()
        plain.step()
        plain.zero_grad()
    run.check()


@runs(PAGE, example="experts: {")
def test_the_strategy_for_experts_is_read(example, tmp_path):
    assert distopt.Strategy(example.save(tmp_path / "experts.yaml")).to_dict()["experts"]["ranks"] == 4
