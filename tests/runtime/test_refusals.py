"""Applied or refused: whatever is wrong on one rank raises on all, with a remedy, before anything changes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import distopt
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import MODES, OPTIMIZERS, Pair, bits, build, loss_of

SGD = OPTIMIZERS["sgd"]
HOOK = (None, allreduce_hook)


def refused(message, model, optimizer, strategy=None, **options):
    before = bits(model)
    with pytest.raises(distopt.StrategyError, match=message):
        distopt.wrap(model, optimizer, strategy, **options)
    assert bits(model) == before


STRATEGIES = {
    "sharded: true\nranks:\n  7: {sharded: {stge: 2}}": r"s\.yaml:3.*stage",
    "overlap: true\nclip: {max_norm: 1}": r"s\.yaml:2: clip\.max_norm on ranks 0-1.*s\.yaml:1.*into: forward",
    "skip_nonfinite: true\nranks:\n  1: {overlap: true}": r"s\.yaml:1.*s\.yaml:3.*into: forward",
    "overlap: true\nprecision: {loss_scale: 8}": r"s\.yaml:2.*into: forward",
    "sharded: true\nlocal_sgd: {steps: 2}": r"whole state",
    "ranks:\n  0: {lars: true}": r"s\.yaml:2: lars on rank 0.*`sharded`.*`local_sgd`.*`process_group`",
    "ranks:\n  1: {kernel: foreach}": r"s\.yaml:2: kernel on rank 1.*one owner",
    "sharded: true\nranks:\n  1: {sharded: {stage: 2}}": r"s\.yaml:3: sharded\.stage on rank 1.*outside",
    "ranks:\n  last: {clip: {max_norm: 1}}": r"s\.yaml:2: clip on rank 1",
    "ranks:\n  0: {bucket_mb: 3}": r"s\.yaml:2: bucket_mb on rank 0",
    "sharded: {share: 0}": r"every share is 0",
    "accumulate: {steps: 2, reduce: every}\nranks:\n  0: {accumulate: {steps: 3}}": r"reduce: last",
    "lars: {exclude: ['*.bais']}": r"s\.yaml:1.*bais.*matches none",
    "optimizer: {name: sgd}": r"s\.yaml:1.*given an optimizer as well",
    "sharded: true\nranks:\n  1: {kernel: hpu}": r"s\.yaml:3: kernel on rank 1.*cannot run",
}


@on_ranks(2)
@pytest.mark.parametrize("text", STRATEGIES)
def test_a_strategy_that_cannot_be_applied(text, tmp_path):
    path = tmp_path / str(rank()) / "s.yaml"
    path.parent.mkdir()
    path.write_text(text)
    model = build(seed=rank())
    optimizer = SGD(model.parameters())
    refused(STRATEGIES[text], model, optimizer, path)
    # Nothing was lost: the same objects can still be wrapped.
    distopt.wrap(model, optimizer).check_replicas()


def with_state(model):
    optimizer = SGD(model.parameters())
    if rank() == 0:
        loss_of(model, 0).backward()
        optimizer.step()
    return optimizer


@on_ranks(3)
def test_ranks_that_disagree_all_name_the_difference():
    model, odd = build(seed=rank()), rank() == 2
    refused(r"`sharded`: off on rank 0, but .* on rank 2", model, SGD(model.parameters()), {"sharded": odd})
    refused(r"missing\.yaml", model, SGD(model.parameters()), "missing.yaml" if odd else None)
    refused(
        r"lr of parameter group 0: 0\.1 on rank 0, but 1\.1",
        model,
        torch.optim.SGD(model.parameters(), lr=0.1 + odd),
    )
    refused(r"the optimizer: .*SGD.*Adam", model, (torch.optim.Adam if odd else SGD)(model.parameters()))
    refused(r"parameter group of first\.weight", model, SGD(list(model.parameters())[odd:]))
    refused(r"state for first\.weight", model, with_state(model))
    model.head.bias.requires_grad_(not odd)
    refused(r"head\.bias is frozen", model, SGD(model.parameters()))
    model.second = nn.Linear(33, 21 + odd).double()
    refused(r"shape and dtype of second\.weight.*\(22, 33\)", model, SGD(model.parameters()))


@on_ranks(2)
def test_models_and_optimizers_that_cannot_be_wrapped():
    model = build(seed=rank())
    params = list(model.parameters())
    refused("no optimizer", model, None)
    refused(r"strategy=\.\.\.", model, "configs/sharded.yaml")
    refused("does not belong to the model", model, SGD([*params, nn.Parameter(torch.ones(2))]))
    refused("also in group", model, [SGD(params), SGD(params[:1])])
    refused("differentiable", model, torch.optim.Adam(params, differentiable=True))
    refused("not over RMSprop", model, torch.optim.RMSprop(params), {"lars": True})
    refused("not over LAMB", model, distopt.optim.LAMB(params), {"lars": True})
    refused("lr_in_momentum", model, torch.optim.SGD(params, momentum=0.9, dampening=0.1), {"lars": True})
    refused("its own arithmetic", model, torch.optim.RMSprop(params), {"kernel": "fused"})
    refused(r"first\.weight is trainable", model, SGD(params[1:]), {"accumulate": {"steps": 2}})
    refused("needs a DistributedDataParallel", model, SGD(params), comm_hook=HOOK)
    refused("matches none", model, None, {"optimizer": {"name": "sgd", "groups": [{"match": "x*", "lr": 1}]}})
    table = nn.Embedding(3, 3, max_norm=1)
    refused("max_norm.*drift", table, SGD(table.parameters()))
    started = SGD(params)
    started.state[params[0]]["momentum_buffer"] = torch.ones_like(params[0])
    refused("has momentum already.*lr_in_momentum: false", model, started, {"lars": True})
    half = build(dtype=torch.float16)
    refused("master_weights: true", half, SGD(half.parameters()), {"precision": {"loss_scale": 8}})
    model.extra.weight.data = model.head.weight.data
    refused("same memory", model, SGD(params))
    for layer, message in (
        (nn.LazyLinear(3), "no values yet"),
        (nn.Linear(2, 2, device="meta"), "no values yet"),
    ):
        with pytest.raises(distopt.StrategyError, match=message):
            distopt.wrap(layer, SGD(layer.parameters()))


@on_ranks(2)
def test_what_ddp_rules_out():
    model = DDP(build())
    params = list(model.parameters())
    refused("`no_sync\\(\\)`", model, SGD(params), {"accumulate": {"steps": 2}}, comm_hook=HOOK)
    refused("does the reducing", model, SGD(params), {"precision": {"reduce_dtype": "bf16"}}, comm_hook=HOOK)
    refused("plain module", model, SGD(params), {"ranks": {0: {"accumulate": {"steps": 2}}}})
    refused(r"comm_hook=\(state, hook\)", model, SGD(params), comm_hook=allreduce_hook)
    refused("Pass that part", nn.Sequential(model), SGD(params))
    groups = [dist.new_group([member]) for member in range(2)]
    refused("DDP's own group", model, SGD(params), process_group=groups[rank()])
    refused("not a member", model, SGD(params), process_group=groups[1 - rank()])
    model.register_comm_hook(*HOOK)
    refused(r"comm_hook=\(state, hook\)", model, SGD(params))


@on_ranks(1)
def test_the_original_optimizer_raises_and_cannot_be_wrapped_again():
    pair = Pair()
    for call in (pair.original.step, pair.original.state_dict):
        with pytest.raises(distopt.DistoptError, match=r"wrap\(\) returned"):
            call()
    refused("wrapped already", pair.module, pair.original)
    refused("wrapped already", pair.module, pair.optimizer)
    with pytest.raises(distopt.CheckpointError, match="state_dict"):
        copy.deepcopy(pair.optimizer)
    pair.train()


@on_ranks(1)
@pytest.mark.parametrize("change", ["cast", "there and back", "assign", "append"])
def test_changes_behind_the_optimizers_back_raise(change):
    pair = Pair(MODES["stage2"])
    if change == "cast":
        pair.module.float()
    elif change == "there and back":
        pair.module.float().double()
    elif change == "assign":
        pair.module.load_state_dict(build().state_dict(), assign=True)
    else:
        pair.optimizer.param_groups.append({"params": []})
    with pytest.raises(distopt.DistoptError, match={"append": "add_param_group"}.get(change, r"wrap\(\)")):
        loss_of(pair.model, 0).backward()
        pair.optimizer.step()


@on_ranks(2)
@pytest.mark.parametrize("mode", MODES)
def test_learning_rates_that_part_in_mid_run(mode):
    pair = Pair(MODES[mode])
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(pair.optimizer, patience=0)
    for step in range(2):
        pair.train(1, step)
        scheduler.step(1.0 if rank() else 1.0 - step / 2)
    with pytest.raises(distopt.StrategyError, match=r"lr of parameter group 0: 0\.05 on rank 0, but 0\.005"):
        loss_of(pair.model, 9).backward()
        pair.optimizer.step()
    pair.check()
    pair.optimizer.zero_grad()
    pair.optimizer.param_groups[0]["lr"] = 0.05
    pair.train(2, 2)


@on_ranks(2)
def test_ranks_in_different_calls_and_replicas_that_were_edited():
    pair = Pair(MODES["stage2"])
    with pytest.raises(distopt.StrategyError, match=r"rank 0 in step\(\).*rank 1 in check_replicas"):
        pair.optimizer.check_replicas() if rank() else pair.optimizer.step()
    with pytest.raises(distopt.StrategyError, match=r"rank 0 in backward; rank 1 in check_replicas"):
        pair.optimizer.check_replicas() if rank() else loss_of(pair.model, 0).backward()
    pair.train()
    pair.module.second.bias.data[0] += rank()
    with pytest.raises(distopt.DistoptError, match=r"second\.bias on rank 1"):
        pair.optimizer.check_replicas()


@on_ranks(2)
def test_buffers_that_change_shape_on_one_rank():
    model = build()
    model.register_buffer("cache", torch.zeros(2))
    pair = Pair(model=model)
    model.cache = torch.zeros(2 + rank())
    with pytest.raises(distopt.StrategyError, match="the buffer cache"):
        pair.train(1)


@on_ranks(2)
def test_a_selector_that_matches_no_rank_warns_once():
    with pytest.warns(UserWarning, match="matches no rank") if rank() == 0 else torch.enable_grad():
        pair = Pair({"ranks": {5: {"overlap": True}}})
    assert "warning:" in str(pair.optimizer.plan)
