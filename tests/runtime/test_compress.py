"""`compress`: its formulas, the same bits in every layout, and the owners' exact weights."""

import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import distopt
from distopt.transport import Group
from tests.accelerators import no_synchronisation
from tests.places import own_device
from tests.ranks import on_accelerators, on_ranks, rank, run, world
from tests.runtime.layers import wrap_layers
from tests.runtime.oracle import (
    FAST,
    FORWARD,
    MODES,
    OPTIMIZERS,
    OVERLAP,
    SMALL_BUCKETS,
    STAGE_2,
    Pair,
    assert_replicas_identical,
    bits,
    build,
    everyones,
    loss_of,
)
from tests.runtime.rounding import Rounding
from tests.runtime.test_compact_state import Run, assert_identical, flat, saved_by
from tests.runtime.test_links import Lookup, Mixed
from tests.runtime.test_own_methods import schedule_free
from tests.runtime.test_row_wise import OPTIONS

GRADIENTS, WEIGHTS = {"compress": {"gradients": "int8"}}, {"compress": {"weights": "int8"}}
BOTH = {"compress": {"gradients": "int8", "weights": "int8"}}
EXACT = "distopt_exact_weight"
PRECISIONS = {
    "fp32": (torch.float32, False),
    "bf16": (torch.bfloat16, False),
    "masters": (torch.bfloat16, {"master_weights": True}),
    "fp16 with masters": (torch.float16, {"master_weights": True}),
    "packed and int8": (torch.bfloat16, {"master_weights": "packed", "state": "int8"}),
}


def train(model, optimizer, steps, start=0, loss=loss_of):
    for step in range(start, start + steps):
        optimizer.backward(loss(model, step, rank()))
        optimizer.step()
        optimizer.zero_grad()
    return model


def wrapped(strategy, dtype=torch.float32, optimizer="adamw", cls=None, device="cpu", **options):
    model = (build(cls, dtype) if cls else build(dtype=dtype)).to(device)
    original = OPTIMIZERS.get(optimizer, optimizer)(model.parameters())
    return model, distopt.wrap(model, original, SMALL_BUCKETS | strategy, **options)


def follow(pair, oracle, steps, start=0, loss=loss_of):
    for step in range(start, start + steps):
        train(pair.model, pair.optimizer, 1, step, loss)
        parts = [(step, 0, other) for other in range(world())]
        oracle.follow(lambda model, part: loss(model, part[0], part[2]), parts, [1] * world())
        oracle.check()


@on_ranks(2, 3)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_bits_depend_on_no_layout_transport_or_codec(precision):
    from distopt.kernels.blocks_native import NativeCodec
    from distopt.kernels.native import NativeKernel

    dtype, block = PRECISIONS[precision]

    def trained(layout):
        model = train(*wrapped(BOTH | {"precision": block} | layout, dtype), 4)
        assert_replicas_identical(model)
        return bits(model)

    with mock.patch.object(NativeCodec, "_run", autospec=True, side_effect=NativeCodec._run) as native:
        first = trained(STAGE_2)
    assert native.called
    for layout in (
        STAGE_2,
        OVERLAP | {"transport": "p2p", "bucket_mb": 1e-6},
        FORWARD | {"transport": "collective", "bucket_mb": 1},
        FAST | {"transport": "collective", "ranks": {0: {"sharded": {"share": 0.3}}}},
        OVERLAP | {"transport": "p2p", "ranks": {1: {"overlap": False, "sharded": {"share": 0}}}},
    ):
        assert trained(layout) == first, layout
    with pytest.MonkeyPatch.context() as patch:  # Only one rank has plain tensor code.
        if rank() == 1:
            patch.setattr("distopt.kernels.codecs.NativeBuilder", distopt.kernels.TritonBuilder)
            patch.setattr(NativeKernel, "fuses", False)
        assert trained(STAGE_2) == first


@on_ranks(2)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_it_stays_near_the_exact_run(precision):
    dtype, block = PRECISIONS[precision]
    start = flat(build(dtype=dtype))
    ours, exact = (
        flat(train(*wrapped(FORWARD | {"precision": block} | keys, dtype, "sgd"), 20)) for keys in (BOTH, {})
    )
    assert 0 < (ours - exact).norm() < 0.03 * (exact - start).norm()


@on_ranks(3)
@pytest.mark.parametrize("mode", ["plain", "forward"])
@pytest.mark.filterwarnings("ignore:Skipped an update")
def test_a_table_sends_only_the_blocks_in_use(mode):
    def loss(model, step, other):
        return model(10 * step + other, [3, 2000][step % 2]) * (math.inf if (step, other) == (2, 1) else 1)

    pair = Pair(
        MODES[mode] | GRADIENTS | {"transport": "p2p", "skip_nonfinite": True},
        model=build(lambda: Lookup(416)),
    )
    oracle, sent = Rounding(pair, twice=mode == "plain"), []
    for step in range(2):
        with mock.patch.object(Group, "send", autospec=True, side_effect=Group.send) as send:
            follow(pair, oracle, 1, step, loss)
        sent.append(sum(call.args[1].nbytes for call in send.call_args_list))
    assert sent[1] - sent[0] > 0.7 * pair.module.table.weight.numel() * 2 / 3
    train(pair.model, pair.optimizer, 1, 2, loss)
    assert not pair.optimizer.last_step.applied


@on_ranks(4)
@pytest.mark.parametrize(
    "layout", [STAGE_2, {"sharded": True}, {"sharded": {"stage": 2, "group_size": 2}}], ids=str
)
def test_the_plan_has_the_bytes_that_are_sent_and_groups_code_only_what_leaves_them(layout):
    def square():
        return nn.Linear(256, 256, bias=False)

    model, optimizer = wrapped(BOTH | layout | {"transport": "p2p"}, cls=square)
    with mock.patch.object(Group, "send", autospec=True, side_effect=Group.send) as send:
        train(model, optimizer, 1, loss=lambda model, *_: model(torch.ones(256)).sum())
    sent = [
        (group.ranks[peer] // 2, x)
        for (group, x, peer, *_), _ in send.call_args_list
        if x.dtype not in (torch.uint8, torch.float64)  # Those are headers and norms.
    ]
    assert sum(x.nbytes for _, x in sent) == optimizer.plan.sent_bytes[rank()]
    grouped = "group_size" in str(layout)
    assert all((x.dtype == torch.int8) == (not grouped or group != rank() // 2) for group, x in sent)
    assert ("the weights stay exact" in str(optimizer.plan)) == grouped
    assert ("Traffic: 0.25 times" in str(optimizer.plan)) == (layout is STAGE_2)


@on_ranks(2)
@pytest.mark.parametrize("mode", ["stage1", "overlap", "forward"])
def test_edited_blocks_replace_the_exact_weights_and_the_others_keep_theirs(mode):
    pair = Pair(MODES[mode] | WEIGHTS, "adamw")
    oracle = Rounding(pair, twice=False)
    follow(pair, oracle, 2)
    assert not torch.equal(oracle.shown.second.weight, pair.reference.second.weight)
    for model in (pair.module, oracle.shown, pair.reference):
        model.second.weight.data.view(-1)[:256:2] = 0
        model.first.weight.data = torch.full_like(model.first.weight, 0.25)
    pair.reference.second.weight.data.view(-1)[:256] = oracle.shown.second.weight.data.view(-1)[:256]
    follow(pair, oracle, 2, 2)
    fresh = build(seed=5).state_dict()
    for model in (pair.module, oracle.shown, pair.reference):
        model.load_state_dict(fresh)
    follow(pair, oracle, 1, 4)


@on_ranks(2)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_edit_of_one_bit_counts_and_an_infinite_weight_spoils_no_other(precision):
    dtype, block = PRECISIONS[precision]
    each = Run(STAGE_2 | BOTH | {"precision": block}, dtype, partial(torch.optim.SGD, lr=0.01)).train(0, 2)
    each.optimizer.param_groups[0]["lr"] = 0
    for param in each.model.values():
        param.data.view(torch.int32 if dtype == torch.float32 else torch.int16).bitwise_xor_(1)
    each.model["wide"].data[3, 3] = -math.inf
    edited = bits(each.model)
    assert bits(each.train(2, 4).model) == edited


@on_ranks(2)
@pytest.mark.parametrize("mode", ["stage1", "overlap", "forward"])
def test_nothing_of_a_step_that_was_rolled_back_arrives_later(mode):
    torch.manual_seed(0)
    model, batch = nn.Linear(256, 2, bias=False), torch.randn(256)
    batch[0] = 1e3  # The change of nearly all other weights is then rounded to 0.
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters(), lr=0.1), MODES[mode] | WEIGHTS)
    good = model.weight.detach().clone()
    train(model, optimizer, 1, loss=lambda model, *_: model(batch).sum())
    model.load_state_dict({"weight": good})
    optimizer.param_groups[0]["lr"] = 0
    train(model, optimizer, 1, loss=lambda model, *_: model(batch).sum())
    assert torch.equal(model.state_dict()["weight"], good)


@on_ranks(2)
def test_steps_too_small_for_their_block_arrive_later():
    def loss(model, *_):
        return model.weight[0, 0] + 1e-3 * model.weight[0, 1:].sum()

    model, optimizer = wrapped(
        OVERLAP | WEIGHTS, optimizer=partial(torch.optim.SGD, lr=1), cls=lambda: nn.Linear(9, 1)
    )
    start = model.weight.detach().clone()
    assert torch.equal(train(model, optimizer, 2, loss=loss).weight[0, 1:], start[0, 1:])
    moved = start - train(model, optimizer, 98, loss=loss).weight
    torch.testing.assert_close(moved[0, 1:], torch.full((8,), 0.1), rtol=0, atol=1 / 250)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("saving", "loading"), [(2, 4), (4, 2), (2, 3)])
def test_a_checkpoint_reshards_the_exact_weights_bit_for_bit(precision, saving, loading, tmp_path):
    dtype, block = PRECISIONS[precision]
    path, at_save, later = saved_by(saving, STAGE_2 | WEIGHTS | {"precision": block}, dtype, tmp_path)
    assert not torch.equal(at_save[1][4][EXACT], at_save[1][4]["distopt_shown_weight"])

    def resume():
        second = Run(OVERLAP | WEIGHTS | {"precision": block, "bucket_mb": 1}, dtype)
        distopt.load(path, second.model, second.optimizer)
        assert_identical(second.result(), at_save)
        if loading != 3:  # There, a mean of equal gradients is not exact.
            assert_identical(second.train(2, 4).result(), later)

    run(loading, resume)


@on_ranks(2)
def test_state_passes_between_runs_with_and_without_it_in_either_order_of_loading(tmp_path):
    first = Run(STAGE_2 | BOTH).train(0, 2)
    state, weights = first.whole_state(), copy.deepcopy(first.model.state_dict())
    path, later = distopt.save(tmp_path / "with", first.model, first.optimizer), first.train(2, 4).result()
    second = Run(FORWARD | BOTH)
    second.optimizer.load_state_dict(copy.deepcopy(state))
    second.model.load_state_dict(weights)
    assert_identical(second.train(2, 4).result(), later)

    without, plain = Run(STAGE_2), Run(None, wraps=False)
    distopt.load(path, without.model, without.optimizer)
    plain.optimizer.load_state_dict(state)
    plain.model.load_state_dict(weights)
    torch.testing.assert_close(
        flat(without.train(2, 4).model), flat(plain.train(2, 4).model), rtol=0, atol=1e-6
    )
    distopt.load(
        distopt.save(tmp_path / "without", without.model, without.optimizer), first.model, first.optimizer
    )
    torch.testing.assert_close(
        flat(first.train(4, 5).model), flat(without.train(4, 5).model), rtol=0, atol=5e-4
    )


@on_ranks(2)
@pytest.mark.parametrize("strategy", [{}, FORWARD | BOTH], ids=["kept", "consumed"])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_an_overflow_survives_the_encoding(bad, strategy):
    model, optimizer = wrapped(GRADIENTS | strategy | {"precision": {"loss_scale": "dynamic"}})
    before = bits(train(model, optimizer, 2))
    if rank() == 1:
        model.second.weight.register_hook(
            lambda grad: grad.index_put((torch.tensor(20), torch.tensor(32)), torch.tensor(bad))
        )
    train(model, optimizer, 1, 2)
    assert not optimizer.last_step.applied and bits(model) == before


@on_ranks(2)
def test_a_schedule_free_optimizer_ships_its_exact_average():
    pair = Pair({"sharded": True} | WEIGHTS, schedule_free)
    oracle = Rounding(pair, twice=False)
    for start in (0, 3):
        follow(pair, oracle, 3, start)
        for name in ("eval", "train"):
            getattr(pair.optimizer, name)(), getattr(pair.plain, name)()
            pair.check()
        oracle.shown.load_state_dict(pair.reference.state_dict())


@on_ranks(3)
@pytest.mark.parametrize(
    "optimizer", ["adamw", partial(torch.optim.RMSprop, lr=0.01, eps=1e-3)], ids=["known", "unknown"]
)
def test_a_frozen_parameter_keeps_its_bits_and_trains_once_it_thaws(optimizer):
    model = build()
    model.second.requires_grad_(False)
    pair = Pair(FORWARD | BOTH, optimizer, model)
    oracle = Rounding(pair, twice=False)
    for start, trains in ((0, False), (2, True), (4, False)):
        for each in (pair.module, pair.reference, oracle.shown):
            each.second.requires_grad_(trains)
        before = bits(model.second)
        follow(pair, oracle, 2, start)
        assert (bits(model.second) != before) == trains


@on_ranks(2)
def test_a_sparse_table_stays_exact_and_row_wise_adagrad_is_cut_between_blocks():
    def trained(strategy):
        model, optimizer = wrapped(
            strategy, optimizer=partial(distopt.optim.RowWiseAdagrad, **OPTIONS), cls=Mixed
        )
        assert_replicas_identical(train(model, optimizer, 3))
        return flat(model), str(optimizer.plan)

    (first, plan), (second, _), (exact, _) = map(
        trained, (STAGE_2 | BOTH, FORWARD | BOTH | {"bucket_mb": 1}, STAGE_2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=1e-6)
    assert (
        "table.weight is not" in plan
        and 0 < (first - exact).norm() < 0.1 * (exact - flat(build(Mixed))).norm()
    )


@on_accelerators(2)
def test_on_a_device_nothing_waits_and_a_skipped_update_moves_no_weight():
    strategy = FORWARD | BOTH | {"skip_nonfinite": True, "clip": {"max_norm": 1e9}}
    model, optimizer, step = wrap_layers(strategy, sizes=(1024, 300, 1024))
    slopes = torch.rand(1024, generator=torch.Generator().manual_seed(0)).to(own_device())
    step(lambda weight: slopes[: len(weight)].clone())
    with no_synchronisation():
        step(lambda weight: slopes[: len(weight)].square())
    before = bits(model)
    torch.testing.assert_close(model[0].detach().cpu(), -(slopes + slopes.square()).cpu(), rtol=0, atol=0.02)
    step(lambda weight: torch.full_like(weight, math.inf if rank() else 1))
    assert bits(model) == before and not optimizer.last_step.applied
    assert len(set(everyones(before))) == 1
    optimizer.close()


@on_ranks(1, 2)
def test_the_plan_says_what_it_does():
    model, optimizer = wrapped(STAGE_2 | BOTH)
    text, alone = str(optimizer.plan), world() == 1
    assert ("changes nothing" in text) == alone
    assert ("changes the result" in text) == ("has nothing to gain" in text) == (not alone)
    assert (bits(train(model, optimizer, 2)) == bits(train(*wrapped(STAGE_2), 2))) == alone
    assert "nothing to gain" not in str(wrapped(STAGE_2 | BOTH | {"transport": "p2p"})[1].plan)


@on_ranks(2)
@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ({"compress": True}, "Add `gradients: int8`"),
        ({"compress": {"gradients": "int4"}}, "compress.gradients.*int8"),
        (WEIGHTS, "compress.weights on ranks 0.1: .*needs `sharded`"),
        (STAGE_2 | WEIGHTS | {"ranks": {1: {"sharded": False}}}, "compress.weights on rank 1: "),
        (STAGE_2 | WEIGHTS | {"offload": True}, "offload.*compress.weights"),
        (GRADIENTS | {"precision": {"reduce_dtype": "bf16"}}, "reduce_dtype.*compress.gradients"),
        (GRADIENTS | {"local_sgd": {"steps": 2}}, "local_sgd.*compress.gradients"),
        (WEIGHTS | {"local_sgd": {"steps": 2}}, "local_sgd.*compress.weights"),
        (WEIGHTS | {"sharded": {"group_size": 1}}, "compress.weights.*Use `gradients: int8`"),
        ({"ranks": {0: GRADIENTS}}, "compress on rank 0: it differs"),
    ],
)
def test_refusals(strategy, message):
    with pytest.raises(distopt.StrategyError, match=message):
        wrapped(strategy)


@on_ranks(2)
def test_a_comm_hook_takes_weights_and_refuses_gradients():
    with pytest.raises(distopt.StrategyError, match="comm_hook"):
        Pair(GRADIENTS, ddp={}, comm_hook=(None, allreduce_hook))
    pair = Pair({"sharded": True} | WEIGHTS, ddp={}, comm_hook=(None, allreduce_hook))
    follow(pair, Rounding(pair, twice=False), 3)
