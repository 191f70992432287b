"""An RNN whose weights are one block of memory, as cuDNN wants them, keeps that block."""

import copy
import warnings

import pytest
import torch
from torch import nn

import distopt
from tests.places import is_simulated, own_device
from tests.ranks import on_accelerators, on_ranks
from tests.runtime.oracle import MODES, OPTIMIZERS, TRANSPORTS, Pair, add_group, bits, build


class Recurrent(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        cls = nn.RNN if is_simulated() else nn.GRU  # For the other, torch asks the device for a fused cell.
        self.rnn, self.head = cls(7, 5, num_layers=2, bias=bias), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def flattened(bias=True):
    """As by cuDNN: all matrices, then room for all biases. Nothing is aligned."""
    model = build(lambda: Recurrent(bias))
    weights = sorted(model.rnn.parameters(), key=lambda weight: -weight.ndim)
    sizes = [weight.numel() for weight in weights]
    block = torch.zeros(sum(sizes) + (0 if bias else 4 * 15), dtype=torch.float64, device=own_device())
    for weight, part in zip(weights, block[: sum(sizes)].split(sizes), strict=True):
        weight.data = part.view_as(weight).copy_(weight.detach())
    return model


def layout(rnn):
    """Each weight's place, from the start of the first one's storage."""
    storage = rnn.weight_ih_l0.untyped_storage()
    return [(weight.data_ptr() - storage.data_ptr(), weight.stride()) for weight in rnn.parameters()]


def block_of(rnn):
    return rnn.weight_ih_l0.new_empty(0).set_(rnn.weight_ih_l0.untyped_storage())


RULES = {
    "adamw": ({}, "adamw"),
    "lamb": ({"lars": True}, "adam"),
    "unknown": ({}, lambda params: torch.optim.RMSprop(params, lr=0.01, eps=1e-3)),
}


@on_ranks(2, 3)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("bias", [True, False])
def test_it_trains_as_one_process_does_and_no_weight_moves_within_the_block(mode, rule, bias):
    model, (stages, optimizer) = flattened(bias), RULES[rule]
    before, numel = layout(model.rnn), len(block_of(model.rnn))
    transport = TRANSPORTS[(list(MODES).index(mode) + list(RULES).index(rule)) % len(TRANSPORTS)]
    strategy = MODES[mode] | stages | {"transport": transport}
    pair = Pair(strategy, optimizer, model, reference=build(lambda: Recurrent(bias)))
    pair.train()
    assert layout(model.rnn) == before and len(block_of(model.rnn)) >= numel
    # cuDNN reads the biases of an RNN that has none from here.
    assert not block_of(model.rnn)[sum(weight.numel() for weight in model.rnn.parameters()) :].any()
    pair.optimizer.close()
    assert layout(model.rnn) == before


@on_ranks(2)
def test_a_checkpoint_passes_between_flat_and_separate_weights(tmp_path):
    flat, separate = (Pair(MODES["stage2"], "adamw", model) for model in (flattened(), build(Recurrent)))
    before = layout(flat.module.rnn)
    for start, (source, target) in enumerate([(flat, separate), (separate, flat)]):
        source.train(1, start)
        distopt.load(
            distopt.save(tmp_path / str(start), source.model, source.optimizer),
            target.model,
            target.optimizer,
        )
        assert bits(target.module) == bits(source.module)
        target.reference, target.plain = copy.deepcopy((source.reference, source.plain))
    flat.train(2, 2)
    assert layout(flat.module.rnn) == before


@on_ranks(2)
def test_an_rnn_may_join_later_but_the_plan_says_if_only_a_part_of_it_does():
    for joining, stays_flat in ((slice(None), True), (slice(2), False)):
        model = flattened()
        before = layout(model.rnn)
        optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.head.parameters()), MODES["stage2"])
        add_group(optimizer, {"params": list(model.rnn.parameters())[joining]})
        assert (layout(model.rnn) == before) == stays_flat
        assert ("cuDNN will copy the weights of rnn" in str(optimizer.plan)) != stays_flat
        optimizer.close()


@on_accelerators(2)
@pytest.mark.parametrize("mode", MODES)
def test_cudnn_finds_the_weights_flat(mode):
    model, reference = flattened() if is_simulated() else build(Recurrent), build(Recurrent)
    before = layout(model.rnn)
    pair = Pair(MODES[mode] | {"transport": "collective"}, "adamw", model, reference=reference)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*single contiguous chunk")
        pair.train()
    assert layout(model.rnn) == before
    pair.optimizer.close()
