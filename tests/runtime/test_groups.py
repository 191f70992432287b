"""`sharded.group_size`: the state is sharded within each group, and copied across the groups."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import distopt
from distopt.cli.explain import chain_for
from distopt.runtime.buckets.optimizer_kernel import KernelBucketOptimizer
from distopt.transport import Group
from tests.places import CPU, LIKE_NCCL
from tests.ranks import on_devices, on_ranks, rank
from tests.runtime.oracle import (
    OPTIMIZERS,
    Pair,
    assert_replicas_identical,
    assert_same_weights,
    build,
    everyones,
    held,
    loss_of,
)
from tests.runtime.test_compress import train
from tests.runtime.test_sparse import RULES, Lookup

STAGE_1 = {"sharded": {"group_size": 2}}
STAGE_2 = {"sharded": {"group_size": 2, "stage": 2}}
MODES = {
    "stage1": STAGE_1,
    "stage2": STAGE_2,
    "overlap": STAGE_1 | {"overlap": True},
    "forward": STAGE_1 | {"overlap": {"into": "forward"}},
}
transports = pytest.mark.parametrize("transport", ["auto", "collective"])


def own_bits(pair, key="momentum_buffer"):
    return b"".join(entry[key].cpu().numpy().tobytes() for entry in held(pair.optimizer).values())


@on_ranks(4)
@transports
@pytest.mark.parametrize("mode", MODES)
def test_groups_match_one_process_and_hold_the_same_shards(mode, transport):
    clip = {} if mode == "overlap" else {"clip": {"max_norm": 0.3}}
    for optimizer, key, lars in (("sgd", "momentum_buffer", False), ("adamw", "exp_avg", True)):
        pair = Pair(MODES[mode] | clip | {"transport": transport, "lars": lars}, optimizer)
        pair.train(2)
        shards = everyones(own_bits(pair, key))
        assert shards[0] == shards[2] != shards[1] == shards[3]
        assert len(shards[0] + shards[1]) == sum(param.nbytes for param in pair.module.parameters())


@on_ranks(4)
@transports
def test_a_whole_group_may_have_no_weight(transport):
    for mode in ("stage1", "overlap"):
        pair = Pair(MODES[mode] | {"transport": transport})
        for step, weights in enumerate([(0, 0, 2, 5), (3, 0, 0, 0)]):
            loss = loss_of(pair.model, step, rank())
            pair.optimizer.backward(loss if weights[rank()] else loss * torch.nan, weights[rank()])
            pair.optimizer.step()
            pair.optimizer.zero_grad()
            pair.follow((loss_of(pair.reference, step, other) for other in range(4)), weights)
            pair.check()


@on_ranks(4)
@transports
def test_with_masters_the_sum_of_a_group_is_not_rounded(transport):
    model = nn.ParameterList([torch.zeros(256, dtype=torch.bfloat16)])
    strategy = STAGE_2 | {"precision": True, "transport": transport}
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters(), lr=1), strategy)
    # The first group's sum, 257, is no bf16 number.
    (model[0] * (256, 1, -256, 0)[rank()]).sum().backward()
    optimizer.step()
    assert model[0].tolist() == [-0.25] * 256


@on_ranks(4, at=[CPU, LIKE_NCCL])
@pytest.mark.parametrize("mode", MODES)
def test_sparse_tables(mode):
    clip = {"clip": {"max_norm": 0.05}} if mode == "stage2" else {}
    pair = Pair(MODES[mode] | clip, RULES["adagrad" if clip else "sparse_adam+adam"], build(Lookup))
    pair.reference.table.sparse = not clip
    for step, users in enumerate([(0, 1, 2, 3), (3,)]):
        pair.step(lambda model, other, s=step, users=users: model(s, other, lookups=6 * (other in users)))


@on_devices(4)
@pytest.mark.filterwarnings("ignore:Skipped an update")
def test_an_inf_on_one_rank_of_the_last_group_is_skipped_by_all():
    pair = Pair(STAGE_2 | {"skip_nonfinite": True})
    (loss_of(pair.model, 0) * (torch.inf if rank() == 3 else 1)).backward()
    pair.optimizer.step()
    pair.optimizer.zero_grad()
    assert not pair.optimizer.last_step.applied
    pair.train(1)


@on_devices(4)
def test_a_later_group_of_parameters_and_one_outside_the_optimizer():
    pair = Pair(STAGE_2, lambda params: OPTIMIZERS["sgd"](list(params)[:4]))
    pair.train(1)
    torch.testing.assert_close(pair.module.head.weight.grad, pair.reference.head.weight.grad)
    pair.reference.zero_grad()
    pair.optimizer.add_param_group({"params": pair.module.head.parameters(), "lr": 0.2})
    pair.plain.add_param_group({"params": pair.reference.head.parameters(), "lr": 0.2})
    pair.train(2, start=1)


@on_devices(4)
def test_the_norm_counts_what_ddp_ignores_on_every_rank_and_the_rest_once():
    models = [build(), build()]
    for module in models:
        DDP._set_params_and_buffers_to_ignore_for_model(module, ["extra.weight"])
    ours, theirs = map(DDP, models)
    optimizer = distopt.wrap(ours, OPTIMIZERS["sgd"](ours.parameters()), STAGE_2 | {"clip": {"max_norm": 99}})
    for model in (ours, theirs):
        loss_of(model, rank()).backward()
    squares = {name: param.grad.square().sum().item() for name, param in models[1].named_parameters()}
    total = sum(everyones(squares.pop("extra.weight"))) + sum(squares.values())
    optimizer.step()
    OPTIMIZERS["sgd"](theirs.parameters()).step()
    assert optimizer.last_step.grad_norm == pytest.approx(total**0.5, rel=1e-12)
    assert_same_weights(*models)


@on_ranks(4)
@pytest.mark.parametrize("cause", ["hardware", "whole state"])
@pytest.mark.filterwarnings("ignore:The groups of `sharded.group_size` differ")
def test_groups_that_round_differently_adopt_the_weights_of_the_first(cause):
    apply = KernelBucketOptimizer.apply

    def otherwise_rounded(self, *args):
        updated = yield from apply(self, *args)
        self.store.weights *= 1 + 1e-13
        return updated

    with pytest.MonkeyPatch.context() as patch:
        if rank() == 3:
            patch.setattr(KernelBucketOptimizer, "apply", otherwise_rounded)
            patch.setattr(torch, "get_num_threads", lambda: 1 + (cause == "hardware"))
        for mode in ("stage1", "overlap"):
            pair = Pair(MODES[mode] | ({} if cause == "hardware" else {"ranks": {3: {"sharded": False}}}))
            assert "adopt the new weights of the first" in str(pair.optimizer.plan)
            pair.train(2)


@on_devices(4)
def test_ranks_at_one_position_take_the_kernel_that_all_of_them_have():
    with pytest.MonkeyPatch.context() as patch:
        if rank() == 3:
            patch.setenv("DISTOPT_BUILD_NATIVE", "0")
            patch.setenv("DISTOPT_BUILD_TRITON", "0")
        pair = Pair(STAGE_2, "adamw", build(dtype=torch.float32))
    kernels = everyones(re.search(r"Kernel: (\w+)", str(pair.optimizer.plan))[1])
    assert kernels[0] == kernels[2] and kernels[1] == kernels[3] == "fused"
    pair.train(1)


@on_devices(4)
@pytest.mark.parametrize(
    ("extra", "ratio"),
    [({}, 1), ({"ranks": {"1,3": {"sharded": {"share": 3}}}}, 1), ({"ranks": {3: {"sharded": False}}}, 1.5)],
    ids=["even", "shares", "relayed"],
)
def test_traffic_and_state_are_as_planned(extra, ratio):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))
    strategy = STAGE_2 | extra | {"transport": "p2p"}
    optimizer = distopt.wrap(model, torch.optim.Adam(model.parameters()), strategy)
    sent, send = [0] * 4, Group.send

    def counting(self, tensor, peer, *args):
        sent[self.ranks[peer]] += tensor.nbytes * (tensor.dtype == torch.float32)
        return send(self, tensor, peer, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Group, "send", counting)
        model(torch.ones(64)).sum().backward()
        optimizer.step()
    plan, everyone = optimizer.plan, everyones(sent)
    assert sum(sent) == plan.sent_bytes[rank()] and not sent[3 - rank()]
    across = sum(row[index ^ 2] for index, row in enumerate(everyone)) / sum(map(sum, everyone))
    assert f"{across:.0%} of the traffic is between" in str(plan)
    assert f"{ratio:.2f} times that of DDP" in str(plan)
    state = [entry[name] for entry in held(optimizer).values() for name in ("exp_avg", "exp_avg_sq")]
    assert sum(tensor.nbytes for tensor in state) == plan.state_bytes[rank()]
    assert_replicas_identical(model)
    optimizer.close()


@on_ranks(4)
@transports
def test_a_failure_reaches_every_group_and_closing_leaves_none(transport):
    groups = len(dist.distributed_c10d._world.pg_map)
    # Longer than the pool waits, so that only a broken connection can end this test.
    pair = Pair(MODES["overlap"] | {"transport": transport, "timeout_s": 3600})
    pair.train(1)
    with pytest.MonkeyPatch.context() as patch:
        if rank() == 3:
            patch.setattr(KernelBucketOptimizer, "apply", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError if rank() == 3 else distopt.CommunicationError):
            train(pair.model, pair.optimizer, 2)  # The other group may have all that it needs for one step.
    dist.barrier()
    pair.optimizer.close()
    assert len(dist.distributed_c10d._world.pg_map) <= groups


@on_devices(2)
@pytest.mark.filterwarnings("ignore:.*all its ranks are one group")
def test_groups_of_one_shard_nothing_and_a_larger_size_is_one_group():
    pair = Pair({"sharded": {"group_size": 1, "stage": 2}})
    pair.train(1)
    assert held(pair.optimizer)[pair.module.head.weight]["momentum_buffer"].shape == (3, 21)
    pair = Pair({"sharded": {"group_size": 8}})
    pair.train(1)
    assert "all its ranks are one group" in str(pair.optimizer.plan)
    assert sum(everyones(len(own_bits(pair)))) == sum(param.nbytes for param in pair.module.parameters())


@pytest.mark.parametrize(
    ("size", "override", "message"),
    [
        (4, {}, "6 ranks do not divide into groups of 4. Use one of 1, 2, 3, 6"),
        (3, {"sharded": {"group_size": 2}}, r"sharded\.group_size on rank 4: it differs"),
        (3, {"sharded": {"share": 2}}, r"sharded\.share on rank 4: it differs from rank 1 .*local:0"),
        (3, {"kernel": "reference"}, "kernel on rank 4: it differs from rank 1 .*round"),
        (3, {"lars": True}, "lars on rank 4: it differs from rank 1 .*same update"),
        (1, {"lars": True}, "lars on rank 4: it differs from ranks 0-3, ?5"),
    ],
)
def test_what_would_let_the_groups_drift_is_refused(size, override, message):
    base = {"sharded": {"group_size": size}}
    with pytest.raises(distopt.StrategyError, match=message):
        chain_for(distopt.Strategy(base | {"ranks": {4: override}}), 6, 3)
    if size == 3 and "group_size" not in str(override):
        assert (
            chain_for(distopt.Strategy(base | {"ranks": {"local:1": override}}), 6, 3).policy.ownership.groups
            == 2
        )
