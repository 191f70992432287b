"""A CUDA graph has only the addresses of the weights. Whenever it was captured, it reads the new ones."""

import contextlib
import gc

import pytest
import torch

import distopt
from distopt.runtime.core import graphs as graphs_of_distopt
from tests.places import is_simulated, own_device
from tests.ranks import on_accelerators, rank
from tests.runtime.oracle import FAST, MODES, Pair, batch, build, loss_of
from tests.runtime.test_streams import train_without_looking
from tests.simulated import graphs

pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
NOTE = "A CUDA graph that was captured earlier"
each_time = pytest.mark.parametrize("before_wrap", [True, False])


def cuda_graphs():
    return graphs.as_cuda() if is_simulated() else contextlib.nullcontext()


def graph_a_layer(model):
    with cuda_graphs():
        torch.cuda.make_graphed_callables(
            model.second, (model.second.weight.new_ones(4, 33).requires_grad_(),)
        )


OVERRIDES = pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "set_override_stale_capture_stream"),
    reason="this torch captures no backward after a DDP or wrap() on the default stream",
)


@on_accelerators(2)
@pytest.mark.parametrize("before_wrap", [True, pytest.param(False, marks=OVERRIDES)])
@pytest.mark.parametrize("mode", MODES)
def test_a_graphed_module_trains_as_one_process_does(mode, before_wrap):
    model = build()
    if before_wrap:
        graph_a_layer(model)
    pair = Pair(MODES[mode] | {"bucket_mb": 1}, "sgd", model, reference=build())
    assert (NOTE in str(pair.optimizer.plan)) == before_wrap
    for step in train_without_looking(pair, range(4)):
        if step == 1 and not before_wrap:
            graph_a_layer(model)


class Evaluation:
    """A forward pass that is captured by hand, and whose replay calls no module."""

    @torch.no_grad()
    def __init__(self, model):
        self.x = next(batch(9))
        model(self.x)
        with cuda_graphs():
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.result = model(self.x)

    def follow(self, pair):
        for step in range(3):
            pair.follow(loss_of(pair.reference, step, other) for other in range(2))
            loss_of(pair.model, step, rank()).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
            self.graph.replay()
            torch.testing.assert_close(self.result, pair.reference(self.x).detach())


@on_accelerators(2)
@each_time
def test_a_replay_right_after_a_step_reads_the_new_weights(before_wrap):
    model = build()
    evaluation = before_wrap and Evaluation(model)
    pair = Pair(FAST, "sgd", model, reference=build())
    (evaluation or Evaluation(model)).follow(pair)


@on_accelerators(2)
def test_a_weight_stays_in_the_memory_that_it_was_captured_in_for_as_long_as_the_graph_lives():
    pair = Pair(FAST)
    for model, _ in pair.sides():
        model.head.weight.data = model.head.weight.data * 0.5
    evaluation, address = Evaluation(pair.module), pair.module.head.weight.data_ptr()
    evaluation.follow(pair)
    assert pair.module.head.weight.data_ptr() == address
    del evaluation
    gc.collect()
    pair.train(1)
    assert pair.module.head.weight.data_ptr() != address


@on_accelerators(2)
def test_one_from_before_the_first_wrap_is_found_among_frozen_objects():
    model = build()
    evaluation = Evaluation(model)
    gc.freeze()
    graphs_of_distopt._held.clear()
    graphs_of_distopt._follow.cache_clear()
    evaluation.follow(Pair(FAST, "sgd", model, reference=build()))
    evaluation.graph = None
    assert gc.get_freeze_count() and not graphs_of_distopt.alive(own_device())


@on_accelerators(1)
@pytest.mark.parametrize("call", ["backward", "step"])
def test_a_capture_of_backward_or_step_is_refused_and_training_goes_on(call):
    with cuda_graphs():
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):  # As for DDP, so that backward does not reach the default stream.
            pair, x = Pair(FAST), next(batch(0))
            pair.train(1)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
            loss = pair.model(x).sum()
            with pytest.raises(distopt.DistoptError, match=r"being captured.*make_graphed_callables"):
                loss.backward() if call == "backward" else pair.optimizer.step()
        with torch.cuda.stream(side):
            pair.optimizer.zero_grad()
            pair.train(1)
