"""Whatever a loop does with the elements of a consumed `.grad` gives what it would in one process."""

import copy
import ctypes
import io
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distopt
from tests.places import own_device
from tests.ranks import on_devices, on_ranks, on_sparse_devices, rank, world
from tests.runtime.fetches import questions
from tests.runtime.oracle import FAST, FORWARD, OVERLAP, STAGE_2, Pair, build, loss_of
from tests.runtime.test_any_optimizer import UNKNOWN
from tests.runtime.test_sparse import RULES, Lookup

LAYOUTS = {
    "fast": FAST,
    "forward": FORWARD,
    "shares": STAGE_2 | {"ranks": {0: {"sharded": {"share": 0}}}},
    "mirror": STAGE_2 | {"ranks": {1: {"sharded": False}}},
    "unsharded": {"overlap": {"into": "forward"}},
    "p2p": STAGE_2 | {"transport": "p2p"},
}
layouts = pytest.mark.parametrize("layout", LAYOUTS)


def backward(pair, step):
    loss_of(pair.model, step, rank()).backward()
    sum(loss_of(pair.reference, step, other) for other in range(world())).div(world()).backward()


def finish(pair, clear=True):
    for _, optimizer in pair.sides():
        optimizer.step()
        if clear:
            optimizer.zero_grad()
    pair.check()


def same(pair, look):
    torch.testing.assert_close(look(pair.module), look(pair.reference), rtol=1e-9, atol=1e-12)


def elements(model):
    return [param.grad.clone() for param in model.parameters()]


READS = [
    elements,
    lambda model: model.second.weight.grad.abs().max(),
    lambda model: [row.sum() for row in model.head.weight.grad],
    lambda model: model.second.weight.grad[3:5, ::2].t().tolist(),
    lambda model: model.second.weight.grad.detach().cpu().numpy(),
    lambda model: torch.cat([param.grad.flatten() for param in model.parameters()]),
    lambda model: [model.first.weight.grad.norm(order) for order in (2, 1, 0, 3, math.inf, -math.inf)],
    lambda model: copy.deepcopy(model.first.bias.grad),
    lambda model: pickle.loads(pickle.dumps(model.first.bias.grad)).cpu(),
    lambda model: float(f"{model.head.bias.grad[0]:.6f}"),
]


@on_devices(2, 3)
@layouts
def test_one_rank_alone_reads_before_and_after_the_step_while_the_others_wait(layout):
    pair = Pair(LAYOUTS[layout], "adamw")

    def read(reader):
        for look in READS if rank() == reader else ():
            same(pair, look)
        dist.barrier()

    for step in range(world()):
        backward(pair, step)
        read(step)
        for model, _ in pair.sides():
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            nn.utils.clip_grad_value_(model.first.parameters(), 0.002 * (step % 2) or 1)
        read(step)
        finish(pair, clear=False)
        read(step)
        pair.optimizer.zero_grad(), pair.plain.zero_grad()


def by_rows(param):
    param.grad.nan_to_num_().div_((param.grad.norm(dim=-1, keepdim=True) / 0.01).clamp(min=1))


def through_numpy(param):
    if param.is_cpu:
        param.grad.numpy()[0] = 0


def through_a_pointer(param):
    if param.is_cpu:
        ctypes.memset(param.grad.data_ptr(), 0, param.element_size())


def assign_data(param):
    param.grad.data = param.detach().sin()


def assign(param):
    param.grad = param.grad.tanh()


def add_then_edit(param):
    param.grad.add_(param.detach(), alpha=0.1).clamp_(-0.02, 0.03)
    param.grad.sub_(param.grad.mean())


def all_reduce(param):
    dist.all_reduce(param.grad)
    param.grad /= world()


EDITS = {
    "by rows": by_rows,
    "an element": lambda param: param.grad.view(-1).__setitem__(1, 2.0),
    "a view's data": lambda param: param.grad[:2].data.zero_(),
    "centred": lambda param: param.grad.sub_(param.grad.mean()).mul_(2),
    "out": lambda param: torch.sin(param.grad, out=param.grad),
    "foreach": lambda param: torch._foreach_add_([param.grad], [param.detach()]),
    "copy_": lambda param: param.grad.copy_(param.detach()),
    "a clamp beside 0": lambda param: param.grad.clamp_(0.01, 0.02),
    **{one.__name__: one for one in (through_numpy, through_a_pointer, assign_data, assign, add_then_edit)},
    "all_reduce": all_reduce,
}


@on_devices(3)
@pytest.mark.parametrize("edit", EDITS)
@layouts
def test_an_edit_of_elements_takes_effect(edit, layout):
    pair = Pair(LAYOUTS[layout], "adamw")
    for step in range(4):  # The last two gather ahead.
        backward(pair, step)
        for model, _ in pair.sides():
            model.first.weight.grad.mul_(3)
            with torch.no_grad():
                list(map(EDITS[edit], [*model.first.parameters(), model.second.weight]))
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        same(pair, elements)
        finish(pair)


@on_devices(2)
@pytest.mark.parametrize("optimizer", ["sgd", UNKNOWN["rmsprop"]], ids=["sgd", "rmsprop"])
@pytest.mark.parametrize("kernel", ["auto", "fused", "foreach"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_update_leaves_the_gradient_as_it_was(optimizer, kernel, dtype):
    pair = Pair(FAST | ({"kernel": kernel} if optimizer == "sgd" else {}), optimizer, build(dtype=dtype))
    for step in range(2):
        backward(pair, step)
        for model, _ in pair.sides():
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            model.first.bias.grad.mul_(1 + step)
        finish(pair, clear=False)
        torch.testing.assert_close(elements(pair.module), elements(pair.reference))
        pair.optimizer.zero_grad(), pair.plain.zero_grad()


@on_devices(2)
@layouts
@pytest.mark.parametrize("zero", [torch.Tensor.zero_, lambda grad: grad.mul_(0)])
def test_a_step_on_zeros_still_moves_by_momentum_and_decay(zero, layout):
    pair = Pair(LAYOUTS[layout], "adamw")
    for step in range(3):
        backward(pair, step)
        for model, _ in pair.sides() if step == 1 else ():
            [zero(param.grad) for param in model.parameters() if param.grad is not None]
        finish(pair)


@on_devices(3)
@pytest.mark.parametrize("between", ["edit", "read", "read and add"])
def test_a_whole_value_never_takes_in_a_ranks_own_gradient(between):
    pair = Pair(FAST, "adamw")
    for step in range(2):
        backward(pair, step)
        for model, _ in pair.sides():
            for param in (param for param in model.parameters() if param.grad is not None):
                if between == "edit":
                    param.grad.sin_()
                elif rank() == 0:
                    param.grad.data_ptr()
                if between == "read and add":
                    param.grad.add_(param.detach(), alpha=0.1)
    finish(pair)


@on_devices(2)
def test_an_assignment_to_data_leaves_other_views_as_they_were():
    pair = Pair(FAST, "adamw")
    pair.train(1)
    backward(pair, 1)
    for model, optimizer in pair.sides():
        weight = model.first.weight
        for tensor in (weight.grad, optimizer.state[weight]["exp_avg"]):
            old, row, alias = tensor.data, tensor[0], tensor.detach()
            alias.data = tensor.new(tensor.shape).fill_(7)
            tensor.data = torch.zeros_like(old)
            row.mul_(2)
            tensor.data = old + alias / 100
    finish(pair)


@on_devices(3)
def test_an_edit_comes_before_a_further_backward_and_a_slow_reader_does_not_see_it():
    pair = Pair(FAST, "adamw")
    backward(pair, 0)
    if rank() == 0:
        with questions(delay_s=0.05):
            same(pair, elements)
    for model, _ in pair.sides():
        model.first.weight.grad.mul_(2)
        model.second.weight.grad.copy_(model.second.weight.detach())
    backward(pair, 1)
    same(pair, elements)
    finish(pair)


@on_devices(2)
def test_a_rank_without_a_backward_adopts_an_edit():
    pair = Pair(FAST, "adamw")
    loss_of(pair.reference, 0).backward()
    if rank() == 1:
        loss_of(pair.model, 0).backward()
        by_rows(pair.module.second.weight)
    by_rows(pair.reference.second.weight)
    finish(pair)


@on_devices(2)
def test_under_no_sync_an_edit_is_of_the_ranks_own_gradient():
    pair, alone = Pair(FAST, "adamw"), [build() for _ in range(2)]
    with pair.optimizer.no_sync():
        loss_of(pair.model, 0, rank()).backward()
    by_rows(pair.module.second.weight)
    for other, model in enumerate(alone):
        loss_of(model, 0, other).backward()
        by_rows(model.second.weight)
    for param, first, second in zip(pair.reference.parameters(), *map(elements, alone), strict=True):
        param.grad = (first + second) / 2
    backward(pair, 1)
    finish(pair)


@on_devices(2)
def test_unequal_edits_raise_on_all_ranks_and_change_nothing():
    pair = Pair(FAST, "adamw")
    for edit in (lambda grad: grad[0].fill_(rank()), lambda grad: rank() or grad[0].zero_()):
        loss_of(pair.model, rank()).backward()
        edit(pair.module.second.weight.grad)
        with pytest.raises(distopt.DistoptError, match="was not edited on rank 1 as it was on rank 0"):
            pair.optimizer.step()
        pair.optimizer.zero_grad()
    pair.train(1)


@on_devices(2)
def test_norms_factors_and_clamps_ask_no_rank_also_after_a_cast():
    model = build(dtype=torch.bfloat16)
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters()), FAST)
    for _ in range(3):
        with questions() as asked:
            loss_of(model, rank()).backward()
            grads = [param.grad for param in model.parameters()]  # These outlive the step.
            wide = [grad.detach().float() for grad in grads]
            norms = [grad.norm() for grad in wide] if rank() == 0 else []
            flat = model.second.weight.grad.view(-1).double().norm()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
        assert not asked
        torch.testing.assert_close(
            norms, [grad.clone().norm() for grad in wide][: len(norms)], rtol=0.01, atol=0
        )
        assert flat.item() == pytest.approx(wide[2].clone().norm().item(), rel=0.01)


@on_devices(2)
def test_a_loop_that_always_reads_stops_asking_and_one_that_does_so_once_gathers_nothing():
    pair, counts = Pair(FAST, "adamw"), []
    for step, reads in enumerate([True, False, True, True, True, True]):
        backward(pair, step)
        with questions() as asked:
            if reads:
                same(pair, elements)
        counts.append(len(asked))
        finish(pair)
    assert counts == [8, 0, 8, 8, 0, 0]


@on_devices(3)
@layouts
def test_gradients_that_one_rank_holds_keep_their_values(layout):
    pair, held = Pair(LAYOUTS[layout], "adamw"), ([], [])
    for step in range(7):
        backward(pair, step)
        for (model, _), own in zip(pair.sides(), held, strict=True):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            own += [model.first.weight.grad, model.head.bias.grad.detach()[1:]] * (rank() == 1)
        if step == 2:  # As for the gradients of two losses, which are then combined.
            pair.optimizer.zero_grad(), pair.plain.zero_grad()
        else:
            finish(pair)
    pair.optimizer.close()
    torch.testing.assert_close([grad.clone() for grad in held[0]], held[1])


@on_devices(2)
def test_a_gradient_can_be_put_back_later():
    pair = Pair(FAST, "adamw")
    backward(pair, 0)
    stashed = [model.second.weight.grad for model, _ in pair.sides()]
    pair.optimizer.zero_grad(), pair.plain.zero_grad()
    backward(pair, 1)
    for (model, _), grad in zip(pair.sides(), stashed, strict=True):
        model.second.weight.grad = grad
    finish(pair)


@on_devices(2)
@pytest.mark.parametrize("strategy", [FAST, OVERLAP], ids=["fast", "into backward"])
def test_a_gradient_that_was_not_cleared_raises_where_it_would_be_used(strategy):
    pair = Pair(strategy, "adamw")
    backward(pair, 0)
    finish(pair, clear=False)
    with pytest.raises(distopt.DistoptError, match="zero_grad"):
        loss_of(pair.model, 1, rank()).backward()
        pair.optimizer.step()
    pair.optimizer.zero_grad(), pair.plain.zero_grad()
    pair.train(2, 1)


@on_devices(2)
def test_but_not_if_it_is_cleared_after_a_backward_for_another_model():
    pair = Pair(FAST, "adamw")
    for step in range(3):
        pair.optimizer.zero_grad(set_to_none=bool(step % 2)), pair.plain.zero_grad()
        backward(pair, step)
        finish(pair, clear=False)
        loss_of(pair.model, 99, rank()).backward()
        with pytest.raises(distopt.DistoptError, match="zero_grad"):
            pair.module.head.bias.grad.norm()


@on_devices(2)
@pytest.mark.parametrize("strategy", [{}, FAST], ids=["plain", "fast"])
def test_a_second_step_on_one_gradient_raises(strategy):
    pair = Pair(strategy)
    backward(pair, 0)
    finish(pair, clear=False)
    with pytest.raises(distopt.DistoptError, match="zero_grad"):
        pair.optimizer.step()
    pair.check()


@on_devices(2)
def test_what_is_written_after_the_step_carries_over():
    pair = Pair(FAST)
    for step in range(3):
        backward(pair, step)
        finish(pair, clear=False)
        for model, _ in pair.sides():
            for param in model.parameters():
                param.grad.tanh_()


@on_ranks(2)
def test_no_use_of_its_memory_crashes():
    pair = Pair(FAST)
    backward(pair, 0)
    grad, expected = pair.module.second.weight.grad, pair.reference.second.weight.grad
    torch.save(grad, file := io.BytesIO())
    for found in (
        torch.from_dlpack(grad),
        torch.empty(0).double().set_(grad),
        torch.load(io.BytesIO(file.getvalue())),
    ):
        torch.testing.assert_close(found, expected)
    assert grad.untyped_storage().nbytes() == expected.nbytes and "tensor([[" in repr(grad)
    with pytest.raises(RuntimeError):
        torch.utils.dlpack.to_dlpack(grad)
    with pytest.raises(distopt.DistoptError, match="clone"):
        torch.zeros_like(expected).data = grad
    with pytest.raises(distopt.DistoptError, match="shape"):
        grad.resize_(5000)
    pair.module.share_memory()
    finish(pair, clear=False)
    pair.module.float()
    torch.testing.assert_close(pair.module.second.weight.grad, expected.float())


@on_devices(2)
def test_reads_and_edits_work_in_inference_mode():
    pair = Pair(FAST)
    backward(pair, 0)
    with torch.inference_mode():
        same(
            pair,
            lambda model: model.second.weight.grad.to(own_device()).t().reshape(-1).float().norm().item(),
        )
        for model, _ in pair.sides():
            model.second.weight.grad.flatten()[:9].zero_()
    finish(pair)


@on_sparse_devices(3)
def test_a_sparse_gradient_reads_and_is_edited_as_a_dense_one():
    pair = Pair(STAGE_2, RULES["sgd"], build(Lookup))
    rows = torch.tensor([[1, 2], [2, 20], [22, 5]], device=own_device())
    pair.module.table(rows[rank()]).square().sum().backward()
    (pair.reference.table(rows).square().sum() / 3).backward()
    ours, theirs = pair.module.table.weight.grad, pair.reference.table.weight.grad.to_dense()
    torch.testing.assert_close(
        [ours.clone(), ours.norm(1), ours.norm(-1)], [theirs, theirs.norm(1), theirs.norm(-1)]
    )
    ours[2:4] = theirs[2:4] = 1
    pair.reference.table.weight.grad = theirs.to_sparse(1)
    finish(pair)
