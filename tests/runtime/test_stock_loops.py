"""torch's clipping, GradScaler and scalar edits on a consumed `.grad`, against the same in one process."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

import distopt
from distopt import DistoptError, StrategyError
from distopt.runtime.buckets.reducer import Reducer
from tests.ranks import on_devices, on_sparse_devices, rank, world
from tests.runtime.oracle import FAST, FORWARD, MODES, OVERLAP, STAGE_2, Both, Pair, build, loss_of

CONSUMING = {
    "stage2": STAGE_2,
    "forward": FORWARD,
    "fast": FAST,
    "p2p": FORWARD | {"transport": "p2p"},
    "collective": STAGE_2 | {"transport": "collective"},
    "mirror": STAGE_2 | {"ranks": {0: {"sharded": False}}},
    "unsharded": {"overlap": {"into": "forward"}},
    "lars": STAGE_2 | {"lars": True},
    "monitor": FAST | {"monitor": True},
}


def grads(model):
    return [param.grad for param in model.parameters() if param.grad is not None]


def divide_each(model):
    for param in model.parameters():
        if param.grad is not None:
            param.grad /= 3
            param.grad.data.mul_(torch.tensor(0.5))
            param.grad = param.grad.detach().neg_()
    return grads(model)[0].norm()


def clip_each(model):
    return torch.stack(
        [clip_grad_norm_(param, 0.05) for param in model.parameters() if param.grad is not None]
    )


def clip_two_parts(model):
    return torch.stack([clip_grad_norm_(part.parameters(), 0.02) for part in (model.first, model.head)])


def by_value_then_norm(model):
    torch._foreach_mul_(grads(model), [1.0 + index for index in range(len(grads(model)))])
    clip_grad_value_(model.parameters(), 0.05)
    return clip_grad_norm_(model.parameters(), 0.1)


def by_norm_then_value(model):
    before = clip_grad_norm_(model.parameters(), 0.3)
    clip_grad_value_(model.second.parameters(), 0.002, foreach=False)
    torch._foreach_div_(grads(model), 0.25)
    return torch.stack([before, get_total_norm(grads(model), 1)])


def read_every_way(model):
    grad = model.second.weight.grad
    norms = [grad.norm(), torch.norm(grad, 1), grad.data.norm("fro"), torch.linalg.norm(grad.detach())]
    whole = torch.linalg.vector_norm(grad, 3, dim=(0, 1), keepdim=True)
    assert whole.shape == (1, 1) and grad.norm(dtype=torch.float64).dtype == torch.float64
    return torch.stack([*norms, whole[0, 0], *torch._foreach_norm(grads(model))])


def clipping(*args, **options):
    return lambda model: clip_grad_norm_(model.parameters(), *args, **options)


EDITS = {
    "clip": clipping(0.1, error_if_nonfinite=True),
    "loose": clipping(1e3, foreach=True),
    "one by one": clipping(0.1, foreach=False),
    "inf": clipping(0.01, math.inf),
    "1": clipping(0.5, 1),
    "2.5": clipping(0.1, 2.5),
    "0": lambda model: get_total_norm(grads(model), 0),
    "-inf": lambda model: get_total_norm(grads(model), -math.inf),
    "-1": lambda model: get_total_norm(grads(model), -1),
    "value": lambda model: clip_grad_value_(model.parameters(), 0.01),
    **{
        edit.__name__: edit
        for edit in (
            divide_each,
            clip_each,
            clip_two_parts,
            by_value_then_norm,
            by_norm_then_value,
            read_every_way,
        )
    },
}


def backward(pair, *key, ranks=None, **options):
    ranks = range(world()) if ranks is None else ranks
    if rank() in ranks:
        loss_of(pair.model, *key, rank(), **options).backward()
    (sum(loss_of(pair.reference, *key, other, **options) for other in ranks) / len(ranks)).backward()


def finish(pair, **tolerance):
    for _, optimizer in pair.sides():
        optimizer.step()
        optimizer.zero_grad()
    pair.check(**tolerance)


def train(pair, edit, steps=3):
    for step in range(steps):
        backward(pair, step, extra=step != 1)
        ours, theirs = edit(pair.module), edit(pair.reference)
        if theirs is not None:
            torch.testing.assert_close(ours, theirs, rtol=1e-9 if theirs.itemsize == 8 else 2e-3, atol=0)
        finish(pair)


@on_devices(2, 3)
@pytest.mark.parametrize("mode", CONSUMING)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_stock_calls_give_torchs_results(mode, dtype):
    for name, edit in EDITS.items():
        if dtype == torch.float64 or not name.startswith("-"):  # The smallest element is all rounding.
            train(Pair(CONSUMING[mode], model=build(dtype=dtype)), edit)


@on_devices(2)
@pytest.mark.parametrize("edit", ["clip", "clip_each", "by_norm_then_value"])
def test_with_ddp_unknown_optimizers_and_transforms(edit):
    @distopt.register_stage("leave_alone")
    class LeaveAlone:
        def transform(self, name, weight, grad):
            pass

    def rmsprop(params):
        return torch.optim.RMSprop(params, lr=0.01, eps=0.01)

    narrow = torch.float32
    train(Pair(FAST, "adamw", build(dtype=narrow), ddp={"find_unused_parameters": True}), EDITS[edit])
    train(Pair(FAST, rmsprop, build(dtype=narrow)), EDITS[edit])
    train(Pair(FAST | {"leave_alone": True}, "sgd", build(dtype=narrow)), EDITS[edit])


@on_devices(4)
def test_with_groups():
    for edit in ("clip", "1", "clip_each", "by_value_then_norm"):
        train(Pair({"sharded": {"stage": 2, "group_size": 2}, "monitor": edit == "clip"}), EDITS[edit])


@on_devices(2)
@pytest.mark.parametrize("edit", ["clip", "one by one", "clip_each", "clip_two_parts", "divide_each"])
def test_a_factor_takes_no_pass_over_the_gradient(edit):
    pair = Pair(STAGE_2, model=build(dtype=torch.float32))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Reducer, "editable")
        patch.delattr("distopt.runtime.buckets.bucket.scale_each")
        train(pair, EDITS[edit])


@on_devices(2, 3)
@pytest.mark.parametrize("mode", ["stage2", "forward", "monitor"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_grad_scaler_skips_and_unscales_as_in_one_process(mode, set_to_none):
    pair = Pair(CONSUMING[mode], model=build(dtype=torch.float32))
    scalers = [torch.amp.GradScaler("cpu", 2.0**10, growth_interval=2) for _ in range(2)]
    for step in range(6):
        if step == 4:  # The scaled gradients are finite, and in fp32 their squares are not.
            for scaler in scalers:
                scaler.update(2.0**90)
        losses = [
            [loss_of(model, step, other) * (math.inf if (step, other) == (1, 1) else 1) for other in ranks]
            for model, ranks in ((pair.model, [rank()]), (pair.reference, range(world())))
        ]
        norms = []
        for (model, optimizer), scaler, own in zip(pair.sides(), scalers, losses, strict=True):
            scaler.scale(sum(own) / len(own)).backward()
            if step % 2 == 0:
                scaler.unscale_(optimizer)
                norms.append(clip_grad_norm_(model.parameters(), 0.3))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none)
        assert scalers[0].get_scale() == scalers[1].get_scale()
        if norms:
            torch.testing.assert_close(*norms)
        pair.check()
    assert pair.optimizer.last_step.update_count == 5


@on_devices(2)
def test_error_if_nonfinite_raises_on_all_ranks_and_the_loop_goes_on():
    pair = Pair(FAST)
    (loss_of(pair.model, rank()) * (math.nan if rank() else 1)).backward()
    for order in (2, math.inf):
        with pytest.raises(RuntimeError, match="is non-finite"):
            clip_grad_norm_(pair.module.parameters(), 1, order, error_if_nonfinite=True)
    pair.optimizer.zero_grad()
    train(pair, EDITS["clip"])


@on_devices(2, 3)
@pytest.mark.parametrize("edit", ["clip", "by_value_then_norm", "divide_each"])
def test_an_edit_holds_for_the_passes_before_it_and_goes_with_a_cleared_gradient(edit):
    pair = Pair(STAGE_2)
    for key, clears in enumerate([True, False, False]):
        backward(pair, key)
        for model, optimizer in pair.sides():
            EDITS[edit](model)
            if clears:
                optimizer.zero_grad()
            elif key == 1:
                model.head.zero_grad(set_to_none=False)
    finish(pair)


@on_devices(2, 3)
@pytest.mark.parametrize("edit", ["clip", "clip_each", "by_value_then_norm", "inf"])
@pytest.mark.parametrize("idle", [0, 1])
def test_a_rank_without_data_serves_the_others_clipping_from_step(edit, idle):
    pair = Pair(FAST)
    for step in range(3):
        backward(pair, step, ranks=[other for other in range(world()) if other != idle or step == 1])
        for model, _ in pair.sides():
            if grads(model):
                EDITS[edit](model)
        finish(pair)


@on_devices(2)
@pytest.mark.parametrize("mode", ["stage1", "stage2"])
def test_under_no_sync_it_is_the_ranks_own_gradient(mode):
    pair, copies = Pair(MODES[mode]), [build() for _ in range(world())]
    with pair.optimizer.no_sync():
        loss_of(pair.model, rank()).backward()
    for index, model in enumerate(copies):
        loss_of(model, index).backward()
    norms = list(map(by_value_then_norm, copies))
    torch.testing.assert_close(by_value_then_norm(pair.module), norms[rank()])
    for param, *theirs in zip(*(model.parameters() for model in (pair.reference, *copies)), strict=True):
        param.grad = sum(other.grad for other in theirs) / world()
    finish(pair)


@on_devices(2)
def test_a_gradient_that_is_averaged_in_part_takes_a_factor_and_a_clamp():
    pair = Pair(STAGE_2)
    backward(pair, 0)
    with pair.optimizer.no_sync():
        backward(pair, 1)
    for model, _ in pair.sides():
        torch._foreach_div_(grads(model), 2)
        clip_grad_value_(model.parameters(), 100)
    finish(pair)


@on_devices(2)
@pytest.mark.parametrize("reduce", ["last", "every"])
def test_under_accumulate_it_is_the_windows_mean_and_only_at_its_end(reduce):
    pair = Pair(STAGE_2 | {"accumulate": {"steps": 2, "reduce": reduce}})
    loss_of(pair.model, 0, rank()).backward()
    for call in (pair.optimizer.step, pair.optimizer.zero_grad):
        with pytest.raises(DistoptError, match="until the last backward of an accumulation window"):
            clip_grad_norm_(pair.module.parameters(), 0.1)
        call()
    loss_of(pair.model, 1, rank()).backward()
    norm = clip_grad_norm_(pair.module.parameters(), 0.1)
    pair.optimizer.step()
    losses = (loss_of(pair.reference, step, other) for step in range(2) for other in range(world()))
    torch.testing.assert_close(norm, pair.follow(losses, max_norm=0.1))
    pair.check()


@on_devices(2)
@pytest.mark.parametrize("mode", ["stage1", "stage2"])
@pytest.mark.parametrize(
    "stage", [{"max_norm": 0.2}, {"max_value": 0.01}, {"max_norm": 0.1, "max_value": 0.01}], ids=str
)
@pytest.mark.parametrize("edits", [False, True])
def test_the_loops_calls_come_in_their_order_and_before_the_strategys(mode, stage, edits):
    pair = Pair(MODES[mode] | {"clip": stage})
    for step in range(2):
        backward(pair, step)
        for model, optimizer in pair.sides():
            model.first.weight.grad.mul_(4)
            own = getattr(optimizer, "clip_grad_norm_", None)
            own(0.4) if own else clip_grad_norm_(model.parameters(), 0.4)
            if edits:
                model.head.weight.grad.mul_(3)
        torch.testing.assert_close(*(get_total_norm(grads(model)) for model, _ in pair.sides()))
        clip_grad_value_(pair.reference.parameters(), stage.get("max_value", math.inf))
        clip_grad_norm_(pair.reference.parameters(), stage.get("max_norm", math.inf))
        finish(pair, rtol=1e-6, atol=1e-8)


@on_devices(2)
def test_one_call_may_cover_two_optimizers_and_parameters_outside_them():
    model, reference = (
        nn.Sequential(build(seed=1), build(lambda: nn.Linear(3, 7)), build(seed=2)) for _ in range(2)
    )
    reference.load_state_dict(model.state_dict())
    ours = Both(
        distopt.wrap(part, torch.optim.SGD(net.parameters(), lr=0.1), STAGE_2)
        for part, net in ((model[:2], model[0]), (model[2], model[2]))
    )
    theirs = torch.optim.SGD([*reference[0].parameters(), *reference[2].parameters()], lr=0.1)
    loss_of(model, rank()).backward()
    (sum(loss_of(reference, other) for other in range(world())) / world()).backward()
    torch.testing.assert_close(*(clip_grad_norm_(net.parameters(), 0.05) for net in (model, reference)))
    ours.step(), theirs.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@on_sparse_devices(2, 3)
def test_a_sparse_table():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.first = nn.Embedding(30, 7, sparse=True), nn.Linear(7, 3)

        def forward(self, x):
            return self.first(self.table(x.mul(9).long().remainder(30)).sum(1))

    for edit in ("clip", "inf", "clip_each", "by_value_then_norm"):
        pair = Pair(STAGE_2, lambda params: torch.optim.Adagrad(params, lr=0.1, eps=1e-3), build(Table))
        pair.reference.table.sparse = False
        for step in range(2):
            backward(pair, step)
            torch.testing.assert_close(EDITS[edit](pair.module), EDITS[edit](pair.reference))
            finish(pair)


@on_devices(2)
def test_under_local_sgd_and_for_unshared_parameters_it_is_each_ranks_own():
    for strategy in ({"local_sgd": {"steps": 2, "begin_step": 0}}, {"unshared": ["head.*"]}):
        kept, consumed = Pair(strategy), Pair(strategy | {"overlap": {"into": "forward"}})
        for step in range(3):
            results = []
            for pair in (kept, consumed):
                loss_of(pair.model, step, rank()).backward()
                results.append([clip_two_parts(pair.module), pair.optimizer.clip_grad_norm_(0.05)])
                pair.optimizer.step()
                pair.optimizer.zero_grad()
            torch.testing.assert_close(*results)
            torch.testing.assert_close(kept.module.state_dict(), consumed.module.state_dict())


@on_devices(2, 3)
@pytest.mark.parametrize("mode", ["stage2", "fast"])
def test_an_edit_on_one_rank_raises_on_all(mode):
    alone = [
        lambda model: clip_grad_norm_(model.parameters(), 0.1),
        lambda model: model.head.bias.grad.mul_(2),
        lambda model: clip_grad_value_(model.parameters(), 0.1),
    ]
    pair = Pair(CONSUMING[mode])
    for call in alone:
        loss_of(pair.model, rank()).backward()
        with pytest.raises(StrategyError, match="not edited on rank"):
            if rank() == 1:
                call(pair.module)
            pair.optimizer.step()
        pair.optimizer.zero_grad()
    train(pair, EDITS["clip"])


@on_devices(2, 3)
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
def test_a_lone_norm_between_two_backward_passes_is_of_the_first(ddp):
    pair = Pair(STAGE_2, ddp=ddp)
    for step in range(2):
        backward(pair, step)
        finish(pair)
    for part in range(2):
        backward(pair, 2 + part)
        if part or rank() == 0:
            torch.testing.assert_close(*(get_total_norm(grads(model)) for model, _ in pair.sides()))
    finish(pair)


@on_devices(2)
def test_a_gradient_that_backward_has_applied_raises():
    early = Pair(OVERLAP)
    loss_of(early.model, 0).backward()
    with pytest.raises(DistoptError, match=r"are gone.*`monitor`"):
        early.module.head.bias.grad.norm()
    with pytest.raises(DistoptError, match=r"too late.*into: forward"):
        early.module.head.bias.grad.mul_(2)


@on_devices(2)
def test_a_norm_that_was_taken_is_still_there_after_step():
    pair = Pair(FORWARD)
    backward(pair, 0)
    for model, optimizer in pair.sides():
        clip_two_parts(model)
        optimizer.step()
    torch.testing.assert_close(*(get_total_norm(grads(model)) for model, _ in pair.sides()))
    pair.optimizer.zero_grad(set_to_none=False)
    assert get_total_norm(grads(pair.module)) == 0
