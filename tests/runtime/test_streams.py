"""A model that uses a second stream is right. The simulated device fails a test on any race."""

import contextlib
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from tests import simulated
from tests.accelerators import keep_busy, no_synchronisation
from tests.places import SIMULATED_GLOO, is_simulated, own_device
from tests.ranks import OVER_GLOO, on_accelerators, on_ranks, on_simulated, rank, world
from tests.runtime.oracle import FAST, MODES, Pair, batch, build, everyones, loss_of
from tests.runtime.test_gpu import OnTheDefaultStream

pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
ONE_BUCKET = FAST | {"bucket_mb": 1}


class Fork:
    """The side stream begins where this is made, and so before any wait for a weight."""

    def __init__(self, side):
        self.main, self.side = torch.accelerator.current_stream(), side
        side.wait_event(self.main.record_event())

    def join(self, result):
        self.main.wait_event(self.side.record_event())
        result.record_stream(self.main)
        return result


class Obliging(nn.Linear):
    """It can also hand out its weight, as a positional embedding does, or change the stream by itself."""

    def forward(self, x, side=None):
        if x is None:
            return self.weight[:3]
        if side is None:
            return super().forward(x)
        weight, bias = self.weight, self.bias
        with side:
            return nn.functional.linear(x, weight, bias)


class Branches(nn.Module):
    """Without a `side`, all runs on one stream."""

    side = None

    def __init__(self, how):
        super().__init__()
        self.left, self.right, self.how = nn.Linear(7, 3), Obliging(7, 3), how
        self.listed = [self.left.weight]

    def forward(self, x):
        fork = self.side and Fork(self.side)
        on_main, on_side = self.how(self, x, self.side or contextlib.nullcontext())
        return on_main + (fork.join(on_side) if fork else on_side)


def side_first(model, x, side):
    with side:
        right = model.right(x)
    return model.left(x), right


def main_first(model, x, side):
    left = model.left(x)
    with side:
        return left, model.right(x)


def one_module_on_both(model, x, side):
    left = model.left(x)
    with side:
        return left, model.left(x).tanh() + model.right(x)


def from_a_list(model, x, side):
    both = model.left(x) + model.right(x)
    with side:
        return both, x @ model.listed[0].T


def through_a_view(model, x, side):
    both, view = model.left(x) + model.right(x), model.listed[0].T
    with side:
        return both, x @ view


def inside_the_module(model, x, side):
    return model.left(x), model.right(x, side)


def returned_by_the_module(model, x, side):
    both, rows = model.left(x) + model.right(x), model.right(None)
    with side:
        return both, x @ rows.T


WAYS = pytest.mark.parametrize(
    "how",
    [
        side_first,
        main_first,
        one_module_on_both,
        from_a_list,
        through_a_view,
        inside_the_module,
        returned_by_the_module,
    ],
)


def branching_pair(how, strategy=ONE_BUCKET):
    model, reference = (build(lambda: Branches(how)) for _ in range(2))
    return Pair(strategy, "sgd", model, reference=reference)


def train_without_looking(pair, steps):
    """A look at the weights, or a copy of a batch, would make the host wait for the update."""
    batches = {step: tuple(batch(step, rank())) for step in steps}
    for step, (x, y) in batches.items():
        yield step
        (pair.model(x) - y).square().mean().backward()
        keep_busy()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
    for step in steps:
        pair.follow(loss_of(pair.reference, step, other) for other in range(world()))
    pair.check()
    pair.optimizer.close()


@on_accelerators(2, also=OVER_GLOO)
@WAYS
@pytest.mark.parametrize("compiled", [False, True])
def test_a_branch_may_move_to_a_second_stream_at_any_step(how, compiled):
    pair = branching_pair(how)
    torch.compiler.reset()
    # The compiler does not follow the simulated device from stream to stream.
    layers = [pair.module.left] if how is inside_the_module else pair.module.children()
    for layer in layers if compiled else ():
        layer.compile(backend="eager")
    for step in train_without_looking(pair, range(4)):
        if step == 2:
            pair.module.side = torch.Stream(own_device())


@on_simulated(2)
@pytest.mark.parametrize("how", [side_first, main_first, one_module_on_both])
def test_the_host_does_not_wait_for_that(how):
    pair, waits = branching_pair(how), []
    pair.module.side = torch.Stream(own_device())
    for _ in train_without_looking(pair, range(5)):
        waits.append(simulated.device.host_waits())
    assert waits[2] == waits[4]


@on_accelerators(2)
def test_a_weight_may_be_given_other_memory_while_its_module_runs():
    def halve(module, _):
        module.weight.data = module.weight.data * 0.5

    pair = Pair(ONE_BUCKET)
    pair.train(1)
    x = next(batch(0))
    for model, optimizer in pair.sides():
        model(x).sum().backward()
        optimizer.step()
        with model.second.register_forward_pre_hook(halve), no_synchronisation():
            model(x)
    pair.check()


@on_accelerators(2)
@pytest.mark.parametrize("mode", MODES)
def test_the_gradients_of_one_bucket_may_arrive_on_two_streams(mode):
    """A parameter's node keeps the stream on which it was made, as in the warm-up for a CUDA graph."""
    model, reference = (build(lambda: Branches(main_first)) for _ in range(2))
    model.side = torch.Stream(own_device())
    with model.side:
        nodes = list(map(get_gradient_edge, model.right.parameters()))
    pair = Pair(MODES[mode] | {"bucket_mb": 1}, "sgd", model, reference=reference)
    assert list(train_without_looking(pair, range(3))) and nodes


@on_ranks(2, at=["simulated", SIMULATED_GLOO])
@pytest.mark.parametrize("optimizer", ["sgd", OnTheDefaultStream])
def test_a_script_that_never_sets_its_device_gets_no_context_on_another(optimizer):
    with simulated.device.elsewhere():
        Pair(FAST, optimizer).train(2)
    assert not simulated.device.take_problems()
    with simulated.device.elsewhere(), torch.Stream(own_device()):
        pass
    assert simulated.device.take_problems() == ["A context was made on a device that the model is not on."]


def share_as_cuda_does(storage):
    if not simulated.device.starts_a_block(storage.data_ptr()):
        raise RuntimeError("invalid device pointer")
    return 0, storage.data_ptr(), storage.nbytes(), 0, b"counter", 0, b"event", True


@on_accelerators(2)
def test_weights_and_gradients_can_be_sent_to_another_process():
    pair = Pair({"bucket_mb": 1})
    loss_of(pair.model, rank()).backward()
    tensors = [one for param in pair.module.parameters() for one in (param.detach(), param.grad)]
    if not is_simulated():
        theirs = everyones(bytes(ForkingPickler.dumps(tensors)))[1 - rank()]
        torch.testing.assert_close(ForkingPickler.loads(theirs), tensors, check_device=False)
        torch.distributed.barrier()
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.UntypedStorage, "_share_cuda_", share_as_cuda_does)
        for tensor in tensors:
            storage = tensor.untyped_storage()
            _, block, nbytes, offset, *_ = storage._share_cuda_()
            assert (block + offset, nbytes) == (storage.data_ptr(), storage.nbytes())
