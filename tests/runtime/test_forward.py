"""With `overlap: {into: forward}`, no use of a weight sees a stale value, however late its update is."""

import copy
import io
import pickle
import re
import threading
import time

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.step import updates
from distopt.transport import Group
from tests import torchscript
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import FORWARD, TRANSPORTS, Pair, batch, build, loss_of

TINY = FORWARD | {"bucket_mb": 1e-6}


def slowed(patch, before):
    update = OptimizedBucket.updating

    def slow(self, *args):
        before(self)
        return (yield from update(self, *args))

    patch.setattr(OptimizedBucket, "updating", slow)


class Shuffled(nn.Module):
    """Registered a, b, c and run a, c, b; `b`'s weight is read outside its own forward."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(7, 7), nn.Linear(7, 3), nn.Linear(7, 7)

    def forward(self, x):
        return self.c(self.a(x).tanh()) @ torch.cat([self.b.weight]).T + self.b.bias


def step_without_waiting(pair, step, run=None):
    x, y = batch(step, rank())
    ((pair.model if run is None else run)(x) - y).square().mean().backward()
    pair.follow(loss_of(pair.reference, step, other) for other in range(world()))
    pair.optimizer.step()
    pair.optimizer.zero_grad()


@on_ranks(2)
@pytest.mark.parametrize(
    "how",
    [
        "eager",
        "ddp",
        "compiled",
        "compiled later",
        *map(torchscript.case, ["scripted", "scripted later", "traced later"]),
    ],
)
def test_the_next_forward_sees_new_weights(how):
    torch.compiler.reset()
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    model = build(Shuffled)
    if how == "scripted":
        model.c = torch.jit.script(model.c)
    pair = Pair(TINY, model=model, ddp={} if how == "ddp" else None, reference=build(Shuffled))
    run = torch.compile(pair.model, backend=backend, fullgraph=True) if how == "compiled" else None
    with pytest.MonkeyPatch.context() as patch:
        slowed(patch, lambda _: time.sleep(0.01))
        for step in range(5):
            if step == 1 and how == "scripted later":
                run = torch.jit.script(model)
            if step == 1 and how == "traced later":
                run = torch.jit.trace(model, next(batch(0)), check_trace=False)
            if step == 1 and how == "compiled later":
                run = torch.compile(model, backend=backend)
            step_without_waiting(pair, step, run)
        pair.check()
    assert how != "compiled" or len(graphs) == 1


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@on_ranks(2)
@pytest.mark.parametrize("how", ["block.compile()", "torch.compile(block)"])
def test_a_block_that_is_compiled_by_itself_waits_for_its_own_weights_only(how):
    torch.compiler.reset()
    backend, gate = CompileCounter(), threading.Semaphore(12)

    def chain():
        return nn.Sequential(*(Block(7, width, bias=False) for width in (7, 7, 7, 3)))

    model = build(chain)
    for index, block in enumerate(model):
        if how == "block.compile()":
            block.compile(backend=backend, fullgraph=True)
        else:
            model[index] = torch.compile(block, backend=backend, fullgraph=True)
    pair = Pair(TINY | {"transport": "collective"}, model=model, reference=build(chain))
    with pytest.MonkeyPatch.context() as patch:
        # Each update after the first three steps' has to be let through.
        slowed(patch, lambda _: gate.acquire(timeout=20) or 1 / 0)
        for step in range(3):
            step_without_waiting(pair, step)
        pair.optimizer.synchronize()
        frames = backend.frame_count
        step_without_waiting(pair, 3)
        x, _ = batch(9)
        gate.release(2)  # The worker is one update ahead of the weights that it hands over.
        torch.testing.assert_close(model[0](x), pair.reference[0](x))
        gate.release(2)
        torch.testing.assert_close(model(x), pair.reference(x))
    assert backend.frame_count == frames
    pair.optimizer.close()
    torch.testing.assert_close(model(x), pair.reference(x))


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def own(module, name="weight"):
    """A parameter, past its module's gate."""
    return dict(module.named_parameters())[name]


READS = {
    "data": lambda model: own(model.b).data.clone(),
    "state_dict": lambda model: model.state_dict()["b.weight"].clone(),
    "deepcopy": lambda model: copy.deepcopy(model).b.weight,
    "pickle": lambda model: reloaded(own(model.b)),
    "pickled module": lambda model: pickle.loads(pickle.dumps(model.b)).weight,
    "shallow copy": lambda model: copy.copy(model.b).weight,
    "keyword": lambda model: torch.add(torch.zeros(()), other=own(model.b)),
    "foreach": lambda model: torch._foreach_mul(list(model.parameters()), 1.0)[2],
    "tolist": lambda model: torch.tensor(own(model.b).tolist(), dtype=torch.float64),
    "copy_": lambda model: torch.empty(3, 7, dtype=torch.float64).copy_(own(model.b)),
    "index": lambda model: own(model.b)[:].clone(),
}


@on_ranks(2)
@pytest.mark.parametrize("read", READS)
def test_every_eager_read_waits(read):
    pair = Pair(TINY, model=build(Shuffled))
    with pytest.MonkeyPatch.context() as patch:
        slowed(patch, lambda _: time.sleep(0.02))
        step_without_waiting(pair, 0)
        torch.testing.assert_close(READS[read](pair.module), pair.reference.b.weight, rtol=1e-9, atol=1e-11)
        pair.optimizer.synchronize()
    assert {type(param) for param in pair.module.parameters()} == {nn.Parameter}


@on_ranks(2)
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
def test_step_returns_first_and_uses_the_options_of_that_moment(ddp):
    lr = torch.tensor(0.1, dtype=torch.float64)
    pair = Pair(TINY, lambda params: torch.optim.SGD(params, lr=lr.clone()), build(Shuffled), ddp)
    pair.train(3)
    gate, opened_in_time = threading.Event(), []
    with pytest.MonkeyPatch.context() as patch:
        # The last layer's update cannot end until the first layer has run.
        slowed(patch, lambda bucket: bucket.specs[0].name[0] == "b" and opened_in_time.append(gate.wait(30)))
        step_without_waiting(pair, 0)
        pair.optimizer.param_groups[0]["lr"].mul_(100)
        assert [param.shape for param in pair.module.parameters()] == [
            p.shape for p in pair.reference.parameters()
        ]
        x = next(batch(0))
        torch.testing.assert_close(pair.module.a(x), pair.reference.a(x))
        gate.set()
        pair.check()
    assert opened_in_time == [True, True]


@on_ranks(2)
def test_work_behind_forward_is_named_after_its_own_step():
    pair, stepped, steps = Pair(TINY | {"transport": "p2p"}), threading.Event(), set()
    send = Group.send

    def noting(self, tensor, peer, tag, what):
        steps.update(re.findall(r"new weights .* in step (\d+)", what))
        return send(self, tensor, peer, tag, what)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "send", noting)
        slowed(patch, lambda _: stepped.wait(30))
        step_without_waiting(pair, 0)
        stepped.set()
        pair.optimizer.synchronize()
    assert steps == {"1"}


@on_ranks(3)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_small_buckets_that_share_a_task_are_all_waited_for(transport):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(updates, "TASK_BYTES", 2000)
        slowed(patch, lambda _: time.sleep(0.002))
        pair = Pair(TINY | {"transport": transport, "ranks": {1: {"overlap": False}}})
        for step in range(3):
            step_without_waiting(pair, step)
        pair.check()
