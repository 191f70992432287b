"""The methods that an optimizer's class adds work on the wrapper and on the original, sharded too."""

import contextlib
import copy

import pytest
import schedulefree
import torch
from torch import nn

import distopt
from tests.ranks import on_devices, rank
from tests.runtime.oracle import MODES, OVERLAP, Both, Pair, batch, bits, build, loss_of

modes = pytest.mark.parametrize("mode", MODES)


def schedule_free(params):
    optimizer = schedulefree.AdamWScheduleFree(params, lr=0.05, eps=1e-4)
    optimizer.train()
    return optimizer


@on_devices(1, 3)
@modes
@pytest.mark.parametrize("via", ["optimizer", "original"])
@pytest.mark.parametrize("cls", ["AdamWScheduleFree", "SGDScheduleFree"])
def test_a_schedule_free_optimizer_ships_its_average(cls, via, mode):
    pair = Pair(MODES[mode], lambda params: getattr(schedulefree, cls)(params, lr=0.05))
    for start in (0, 3):
        for name in ("train", "train"):
            getattr(getattr(pair, via), name)(), getattr(pair.plain, name)()
        pair.train(3, start)
        before = bits(pair.module)
        getattr(pair, via).eval(), pair.plain.eval()
        pair.check()
        assert bits(pair.module) != before and not pair.optimizer.param_groups[0]["train_mode"]


@on_devices(3)
def test_a_rank_that_owns_no_tensor_takes_part_and_a_checkpoint_keeps_the_mode(tmp_path):
    def one_layer():
        return Pair({"sharded": True}, schedule_free, build(lambda: nn.Linear(7, 3, bias=False)))

    pair, resumed = one_layer(), one_layer()
    pair.train(3)
    pair.optimizer.eval(), pair.plain.eval()
    pair.check()
    distopt.load(distopt.save(tmp_path, pair.module, pair.optimizer), resumed.module, resumed.optimizer)
    resumed.reference, resumed.plain = pair.reference, pair.plain
    resumed.optimizer.train(), resumed.plain.train()
    resumed.train(2, 3)


@on_devices(2)
def test_with_masters_there_and_back_loses_no_more_than_fp32_does():
    model = build(dtype=torch.bfloat16)
    reference = copy.deepcopy(model).float()
    pair = Pair({"sharded": True, "precision": True}, schedule_free, model, reference=reference)
    for step in range(3):
        for net, optimizer in pair.sides():
            sum((param * (1 + step)).sum() for param in net.parameters()).backward()
            optimizer.step()
            optimizer.zero_grad()
        for name in ("eval", "train"):
            getattr(pair.optimizer, name)(), getattr(pair.plain, name)()
            assert bits(model) == bits(copy.deepcopy(reference).bfloat16())


class Handy(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    def each(self):
        return [(param, self.state[param]) for group in self.param_groups for param in group["params"]]

    @torch.no_grad()
    def step(self):
        for param, state in self.each():
            if param.grad is not None:
                param.sub_(0.05 * param.grad / (1 + state.get("curvature", 0)))
                state["slow"] = state.get("slow", param.clone()).lerp(param, 0.5)

    def rate(self):
        return self.param_groups[0]["lr"]

    def total(self):
        return sum(param.numel() for param, _ in self.each())

    def note_curvature(self):
        for param, state in self.each():
            state["curvature"] = param.grad.square() * 100

    def reset(self, param):
        self.state[param].clear()
        param.data.zero_()

    def rewind(self):
        for param, state in self.each():
            param.data.copy_(state["slow"])

    @contextlib.contextmanager
    def slow_weights(self):
        fast = [param.data.clone() for param, _ in self.each()]
        self.rewind()
        yield "inside"
        for (param, _), value in zip(self.each(), fast, strict=True):
            param.data = value


@on_devices(3)
@modes
def test_methods_that_copy_through_data_and_contexts(mode):
    pair = Pair(MODES[mode], Handy)
    for start in (0, 2):
        pair.train(2, start)
        with pair.optimizer.slow_weights() as given, pair.plain.slow_weights():
            pair.check()
        pair.check()
        pair.optimizer.rewind(), pair.plain.rewind()
        pair.check()
        for model, optimizer in pair.sides():
            optimizer.reset(model.second.bias)
        pair.check()
    assert given == "inside"


@on_devices(2)
@pytest.mark.parametrize("mode", ["plain", "stage1", "stage2"])
def test_a_method_sees_the_gradient(mode):
    pair = Pair(MODES[mode], Handy)
    for model, _ in pair.sides():
        loss_of(model, 0).backward()
    for _, optimizer in pair.sides():
        optimizer.note_curvature()
        optimizer.step()
    pair.check()


@on_devices(2)
def test_a_method_that_only_reads_is_not_collective_and_never_gives_a_part_for_the_whole():
    pair = Pair(OVERLAP, Handy)
    if rank() == 0:
        assert pair.optimizer.rate() == pair.original.rate() == 0.05
        with pytest.raises(distopt.DistoptError, match=r"Handy.total\(\) depends on all parameters"):
            pair.optimizer.total()
    pair.train(1)
    assert Pair({}, Handy).optimizer.total() == pair.plain.total()


@on_devices(2)
def test_one_that_moves_weights_raises_on_one_rank_alone_and_in_mid_update():
    pair = Pair({"sharded": True}, schedule_free)
    pair.train(2)
    with pytest.raises(distopt.StrategyError, match="not in the same call"):
        pair.optimizer.eval() if rank() == 0 else pair.optimizer.check_replicas()
    pair.train(1, 2)
    pair = Pair(OVERLAP, schedule_free)
    loss_of(pair.model, rank()).backward()
    with pytest.raises(distopt.DistoptError, match=r"Call step\(\) before AdamWScheduleFree.eval"):
        pair.optimizer.eval()


@on_devices(2)
def test_in_a_list_it_goes_to_those_that_have_it():
    def three(params):
        params = list(params)
        return Both([schedule_free(params[:2]), torch.optim.SGD(params[2:4], 0.1), schedule_free(params[4:])])

    pair = Pair({"sharded": True}, three)
    pair.train(3)
    pair.optimizer.eval(), pair.plain[0].eval(), pair.plain[2].eval()
    pair.check()
    torch.testing.assert_close(*(model(next(batch(0))) for model, _ in pair.sides()))
