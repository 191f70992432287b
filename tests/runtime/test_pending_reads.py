"""Under `into: forward`, a weight that is read past Python's sight has its new value too."""

import ctypes
import os
import pickle
import threading
import time
import warnings

import pytest
import torch
from torch import func, nn
from torch.utils.flop_counter import FlopCounterMode

import distopt
from distopt._compat import dispatch
from distopt.runtime.core.worker import Task
from distopt.runtime.setup import planner
from distopt.runtime.step import pending_params
from tests import torchscript
from tests.ranks import on_accelerators, on_ranks, rank, world
from tests.runtime.oracle import Net, Pair, bits, build, loss_of
from tests.runtime.test_forward import TINY, Shuffled, own, slowed, step_without_waiting
from tests.runtime.test_simulated import pair_in


def held_up(patch):
    """Updates are slow, and their parameters are guarded even if one has happened to end."""
    slowed(patch, lambda _: time.sleep(0.01))
    patch.setattr(Task, "is_over", lambda task: False)


def twice(weight: torch.Tensor):
    return (weight + weight).sin()


def first_of(weights: list[torch.Tensor]):
    return weights[0] * 2


def counted(function, weight):
    with FlopCounterMode(display=False):
        return function(weight)


def scripted_reads(like):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        jitted = {"script": torch.jit.script(twice), "trace": torch.jit.trace(twice, like)}
        in_a_list = torch.jit.script(first_of)
    return jitted | {
        "script of a list": lambda b: in_a_list([b]),
        "script under a dispatch mode": lambda b: counted(jitted["script"], b),
    }


def reads():
    like, places = torch.ones(3, dtype=torch.float64), torch.arange(3)
    return (scripted_reads(like) if torchscript.PRESENT else {}) | {
        "as_tensor": lambda b: torch.as_tensor(b, dtype=torch.float32),
        "tensor": torch.tensor,
        "asarray": lambda b: torch.asarray(b, copy=True),
        "new_tensor": like.new_tensor,
        "Parameter": lambda b: nn.Parameter(b).clone(),
        "as_subclass": lambda b: b.as_subclass(torch.Tensor).clone(),
        "coo": lambda b: torch.sparse_coo_tensor(places[None], b).to_dense(),
        "csr": lambda b: torch.sparse_csr_tensor(torch.tensor([0, 3]), places, b).to_dense(),
        "nested": lambda b: torch.nested.nested_tensor([b])[0],
        "grad": func.grad(lambda w: (w * w).sum()),
        "vmap": func.vmap(torch.sin),
        "jacrev": func.jacrev(torch.sin),
        "jvp": lambda b: func.jvp(torch.sin, (b,), (like,))[1],
        "functionalize": func.functionalize(torch.sin),
        "functional_call": lambda b: func.functional_call(
            nn.Linear(3, 3), {"weight": like.diag(), "bias": b}, like
        ),
        "aten": lambda b: torch.ops.aten.mul(b, 2),
        "set_": lambda b: torch.empty_like(like).set_(b.detach()).clone(),
        "numpy": lambda b: torch.from_numpy(b.detach().numpy().copy()),
        "dlpack": lambda b: torch.from_dlpack(b.detach()).clone(),
    }


@on_ranks(2)
def test_every_read_waits_at_whichever_step_it_first_comes():
    pair = Pair(TINY, model=build(Shuffled))
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        held_up(patch)
        for step, (name, read) in enumerate(reads().items()):
            step_without_waiting(pair, step)
            assert type(own(pair.module.b, "bias")) is not nn.Parameter, f"nothing is pending before {name}"
            ours, theirs = (read(own(model.b, "bias")).detach().clone() for model, _ in pair.sides())
            torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-9, msg=f"{name}: {{}}".format)


ALIASES = {
    "data": lambda model: model.b.bias.data,
    "detach": lambda model: model.b.bias.detach(),
    "a slice of data": lambda model: model.b.bias.data[1:],
    "state_dict": lambda model: model.state_dict()["b.bias"],
    "numpy": lambda model: model.b.bias.detach().numpy(),
}


@on_ranks(2)
@pytest.mark.parametrize("alias", ALIASES)
def test_step_waits_for_a_weight_for_as_long_as_it_has_an_alias(alias):
    pair = Pair(TINY, model=build(Shuffled))
    with pytest.MonkeyPatch.context() as patch:
        held_up(patch)
        ours, theirs = (ALIASES[alias](model) for model, _ in pair.sides())
        for step in range(2):
            step_without_waiting(pair, step)
            torch.testing.assert_close(ours, theirs)
        del ours
        step_without_waiting(pair, 2)
        assert type(own(pair.module.b, "bias")) is not nn.Parameter
        pair.check()


@on_ranks(2)
def test_a_read_on_the_worker_leaves_the_guards_in_place():
    stepped, read, go_on = (threading.Event() for _ in range(3))
    model = build(Shuffled)

    @distopt.register_stage("peek")
    class Peek:
        def transform(self, name, weight, grad):
            assert stepped.wait(30)
            model.b.bias.sum(), model.b.weight.data.sum()
            read.set()
            assert go_on.wait(30)

    pair = Pair(TINY | {"peek": True, "sharded": False}, model=model)
    step_without_waiting(pair, 0)
    stepped.set()
    assert read.wait(30) and type(own(model.b, "bias")) is not nn.Parameter
    go_on.set()
    pair.check()


@on_ranks(2)
@pytest.mark.parametrize("transport", ["p2p", "shared_memory"])
def test_a_forked_child_reads_the_new_weights(transport):
    pair, (ours, theirs) = Pair(TINY | {"transport": transport}, model=build(Shuffled)), os.pipe()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        slowed(patch, lambda _: time.sleep(0.02))
        step_without_waiting(pair, 0)
        if not (child := os.fork()):
            os.write(theirs, bits(pair.module))
            os._exit(0)
    assert os.read(ours, 1 << 16) == bits(pair.module) and os.waitpid(child, 0)[1] == 0
    os.close(ours), os.close(theirs)
    pair.check()


@on_accelerators(2)
def test_on_a_device_such_a_read_follows_the_update_without_a_race():
    pair = pair_in(TINY)
    for step in range(2):
        loss_of(pair.model, step, rank()).backward()
        pair.follow(loss_of(pair.reference, step, other) for other in range(world()))
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        assert type(own(pair.module.head, "bias")) is not nn.Parameter
        ours, theirs = (
            torch.as_tensor(own(model.head, "bias"), dtype=torch.float32) for model, _ in pair.sides()
        )
        torch.testing.assert_close(ours.cpu(), theirs)
    pair.optimizer.close()


def as_an_extension_reads(weight):
    """From its memory, past Python and the dispatcher."""
    with torch._C.DisableTorchFunction():
        return torch.tensor(
            (ctypes.c_double * weight.numel()).from_address(weight.data_ptr()), dtype=torch.float64
        )


class Extended(Shuffled):
    """One module hands an extension its own weight, from a list. Its parent hands over a child's."""

    def __init__(self):
        super().__init__()
        self.seen, weights = [], [self.c.weight]
        self.c.forward = lambda x: (
            self.seen.append(as_an_extension_reads(weights[0])) or x @ weights[0] + self.c.bias
        )

    def forward(self, x):
        hidden = self.c(self.a(x))
        self.seen.append(as_an_extension_reads(self.b.weight))
        return self.b(hidden)


@on_ranks(2)
def test_an_extension_reads_new_weights_and_the_modules_are_left_as_they_were():
    pair = Pair(TINY, model=build(Extended), reference=build(Extended))
    tables = [module._parameters for module in pair.module.modules()]
    with pytest.MonkeyPatch.context() as patch:
        held_up(patch)
        for step in range(3):
            step_without_waiting(pair, step)
            assert type(own(pair.module.c)) is not nn.Parameter
            torch.testing.assert_close(pair.module.seen[-2:], pair.reference.seen[-2:], rtol=1e-9, atol=1e-12)
        pair.module.b.register_parameter("added", None)
        pair.check()
    assert "added" in pair.module.b._parameters
    for module, table in zip(pair.module.modules(), tables, strict=True):
        assert module._parameters is table and module._compiled_call_impl is None


@on_ranks(1)
def test_two_optimizers_may_have_the_parameters_of_one_module():
    model, reference = build(lambda: nn.Linear(7, 3)), build(lambda: nn.Linear(7, 3))
    parts = [nn.ParameterList([param]) for param in model.parameters()]
    for part in parts:
        object.__setattr__(part, "modules", lambda: [model])
    optimizers = [distopt.wrap(part, torch.optim.SGD(part.parameters(), lr=0.1), TINY) for part in parts]
    plain = torch.optim.SGD(reference.parameters(), lr=0.1)
    with pytest.MonkeyPatch.context() as patch:
        held_up(patch)
        for step in range(3):
            loss_of(model, step).backward(), loss_of(reference, step).backward()
            for optimizer in (*optimizers, plain):
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert type(model._parameters) is dict and model._compiled_call_impl is None


@on_ranks(2)
def test_where_the_dispatcher_takes_no_trap_step_waits():
    with pytest.MonkeyPatch.context() as patch:
        held_up(patch)
        patch.setattr(dispatch, "_install", lambda: 1 / 0)
        for module in (planner, pending_params):
            patch.setattr(module, "traps_work", dispatch.traps_work.__wrapped__)
        pair = Pair(TINY, model=build(Shuffled))
        assert "step() waits for the update" in str(pair.optimizer.plan)
        step_without_waiting(pair, 0)
        assert {type(param) for param in pair.module.parameters()} == {nn.Parameter}
        pair.check()


@on_ranks(2)
def test_a_model_that_is_first_compiled_right_after_a_step_is_one_graph():
    graphs, pair = [], Pair(TINY)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    with pytest.MonkeyPatch.context() as patch:
        held_up(patch)
        for step in range(2):
            torch.compiler.reset()
            step_without_waiting(pair, step)
        compiled = torch.compile(pair.module, backend=backend, fullgraph=True)
        torch.testing.assert_close(loss_of(compiled, 0), loss_of(pair.reference, 0))
    assert len(graphs) == 1
    torch.compiler.reset()


class CopiesItsDict(Net):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def __getstate__(self):
        return dict(vars(self))


@on_ranks(2)
def test_a_pickle_of_a_pending_module_has_no_gate():
    pair = Pair(TINY, model=build(CopiesItsDict))
    with pytest.MonkeyPatch.context() as patch:
        held_up(patch)
        step_without_waiting(pair, 0)
        state = pair.module.__getstate__()
        assert state["_compiled_call_impl"] and b"distopt" not in pickle.dumps(state)
