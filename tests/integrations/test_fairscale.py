"""`build_oss` under the real ShardedDataParallel, against one process and against `wrap`."""

import copy

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from torch import nn

import distopt
from distopt import optim
from distopt.cli import main
from tests.ranks import on_ranks, rank, run, world
from tests.runtime.oracle import (
    Layerwise,
    assert_replicas_identical,
    assert_same_weights,
    build,
    everyones,
    loss_of,
)

RULES = {
    "sgd": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}),
    "adam": (torch.optim.Adam, {"lr": 0.01, "weight_decay": 0.01, "eps": 1e-4}),
    "adamw": (torch.optim.AdamW, {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
}
LARS = {"coeff": 0.5, "weight_decay": 0.02, "exclude": ["first.bias", "head.*"]}
every_chain = pytest.mark.parametrize(
    ("name", "lars"),
    [pytest.param(name, lars, id=name + "+lars" * bool(lars)) for name in RULES for lars in (False, LARS)],
)


def strategy_of(name="sgd", lars=False):
    groups = [{"match": "second.*", "lr": 0.02}]
    return {"optimizer": {"name": name, "groups": groups, **RULES[name][1]}, "lars": lars, "sharded": True}


def build_oss(*arguments, **options):
    from distopt.integrations import fairscale  # In the ranks alone, since the import is slow.

    return fairscale.build_oss(*arguments, **options)


def sharded_ddp(*arguments, **options):
    from fairscale.nn.data_parallel import ShardedDataParallel

    return ShardedDataParallel(*arguments, **options)


def with_oss(strategy, **options):
    module = build()
    optimizer = build_oss(module, strategy)
    return sharded_ddp(module, optimizer, **options), optimizer


def with_wrap(strategy):
    module = build()
    return module, distopt.wrap(module, strategy=strategy)


def train(model, optimizer, steps, ranks=None):
    """On this rank's data, or as one process on that of `ranks`. The learning rate falls."""
    for step in steps:
        others = ranks or [rank()]
        sum(loss_of(model, step, other) for other in others).div(len(others)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.8


def one_process(name, lars, steps, ranks=None):
    model = build()
    cls, options = RULES[name]
    rest = [param for key, param in model.named_parameters() if not key.startswith("second.")]
    optimizer = cls([{"params": model.second.parameters(), "lr": 0.02}, {"params": rest}], **options)
    if lars:
        optimizer = Layerwise(optimizer, model, lambda name: lars)
        for memory in optimizer.memory.values():
            memory["v"] = options.get("initial_accumulator_value", 0.0)
    train(model, optimizer, range(steps), ranks or range(world()))
    return model


def whole(optimizer):
    optimizer.consolidate_state_dict(0)
    return everyones(None if rank() else optimizer.state_dict())[0]


@on_ranks(3)
@every_chain
def test_it_trains_as_one_process_and_as_wrap(name, lars):
    model, optimizer = with_oss(strategy_of(name, lars))
    wrapped, distributed = with_wrap(strategy_of(name, lars))
    train(model, optimizer, range(3))
    train(wrapped, distributed, range(3))
    assert_same_weights(model.module, one_process(name, lars, 3))
    assert_same_weights(model.module, wrapped)
    assert_replicas_identical(model.module)
    assert sum(everyones(len(optimizer.optim.state))) == len(list(model.parameters()))


@pytest.mark.slow
@on_ranks(2)
@every_chain
def test_state_goes_to_wrap_and_back(name, lars):
    strategy = strategy_of(name, lars)
    model, optimizer = with_oss(strategy, reduce_buffer_size=0)
    wrapped, distributed = with_wrap(strategy)
    train(model, optimizer, range(2))
    wrapped.load_state_dict(model.module.state_dict())
    distributed.load_state_dict(whole(optimizer))
    train(wrapped, distributed, range(2, 4))
    assert distributed.last_step.update_count == 4

    model, optimizer = with_oss(strategy)
    model.module.load_state_dict(wrapped.state_dict())
    saved = whole(distributed)
    optimizer.load_state_dict(saved)
    assert all(saved["state"].values()), "OSS by itself empties the entries of other ranks"
    train(model, optimizer, range(4, 6))
    assert_same_weights(model.module, one_process(name, lars, 6))
    assert whole(optimizer)["distopt"]["update_count"] == 6


def test_an_exported_checkpoint_resumes_on_another_world_size(tmp_path):
    def save():
        wrapped, distributed = with_wrap(strategy_of("sgd", LARS))
        train(wrapped, distributed, range(2), ranks=[0])
        return distopt.save(tmp_path / "checkpoints", wrapped, distributed)

    def resume():
        model, optimizer = with_oss(strategy_of("sgd", LARS))
        model.module.load_state_dict(torch.load(tmp_path / "out/model.pt"))
        optimizer.load_state_dict(torch.load(tmp_path / "out/optimizer.pt"))
        train(model, optimizer, range(2, 4), ranks=[0])
        assert_same_weights(model.module, one_process("sgd", LARS, 4, ranks=[0]))

    run(2, save)
    result = CliRunner().invoke(main, ["checkpoint", "export", f"{tmp_path}/checkpoints", f"{tmp_path}/out"])
    assert result.exit_code == 0, result.output
    run(3, resume)


@on_ranks(2)
def test_a_state_dict_that_does_not_fit_changes_nothing():
    def saved_by(strategy, consolidate=whole):
        wrapped, distributed = with_wrap(strategy)
        train(wrapped, distributed, range(1))
        return consolidate(distributed)

    strategy = strategy_of("sgd", LARS)
    model, optimizer = with_oss(strategy)
    train(model, optimizer, range(1))
    misshapen = copy.deepcopy(whole(optimizer))
    misshapen["state"][3]["momentum_buffer"] = torch.zeros(5)
    cases = {
        "does not include the learning rate": saved_by(strategy_of("sgd")),
        "exp_avg.*kind of optimizer": saved_by(strategy_of("adam")),
        r"groups of \[8\]": saved_by({"optimizer": {"name": "sgd"}}),
        "one rank's shard": saved_by(strategy, lambda distributed: distributed.local_state_dict()),
        r"shape \(5,\)": misshapen,
        "not an optimizer's state dict": model.state_dict(),
    }
    for message, state_dict in cases.items():
        with pytest.raises(distopt.CheckpointError, match=message):
            optimizer.load_state_dict(state_dict)
    with pytest.raises(distopt.CheckpointError, match="includes the learning rate"):
        with_wrap(strategy_of("sgd"))[1].load_state_dict(whole(optimizer))
    train(model, optimizer, range(1, 3))
    assert_same_weights(model.module, one_process("sgd", LARS, 3))
    with pytest.raises(RuntimeError, match="not been consolidated"):
        optimizer.state_dict()


@on_ranks(2)
def test_state_from_before_the_first_step_resets_the_momentum():
    model, optimizer = with_oss(strategy_of())
    fresh = whole(with_wrap(strategy_of())[1])
    train(model, optimizer, range(2))
    model.module.load_state_dict(build().state_dict())
    optimizer.load_state_dict(fresh)
    train(model, optimizer, range(2))
    assert_same_weights(model.module, one_process("sgd", False, 2))


@on_ranks(2)
def test_what_oss_cannot_do_is_refused_on_every_rank():
    cases = {
        "accumulate on ranks 0-1.*no_sync": {"accumulate": {"steps": 2}},
        "clip on ranks 0-1.*clip_grad_norm": {"clip": {"max_norm": 1}},
        "precision on": {"precision": True},
        "skip_nonfinite on": {"skip_nonfinite": True},
        "local_sgd on": {"local_sgd": {"steps": 2}},
        "transport on": {"transport": "p2p"},
        "bucket_mb on": {"bucket_mb": 1},
        "timeout_s on": {"timeout_s": 5},
        "overlap on rank 1": {"ranks": {1: {"overlap": True}}},
        "sharded.share on rank 0": {"ranks": {0: {"sharded": {"share": 2}}}},
        "sharded on rank 1: OSS shards": {"ranks": {1: {"sharded": False}}},
        "lars on rank 1: it differs": {"ranks": {1: {"lars": True}}},
        "optimizer on .*Add it": {"optimizer": False},
        "matches none": {"lars": {"exclude": ["nothing"]}},
        "kernel on rank 1": {"ranks": {1: {"kernel": "hpu"}}},
        "unknown key": {"shraded": True} if rank() else {},
        "same strategy": {"lars": bool(rank())},
    }
    for message, extra in cases.items():
        with pytest.raises(distopt.StrategyError, match=message):
            build_oss(build(), strategy_of() | extra)
    with pytest.raises(distopt.StrategyError, match="same model"):
        build_oss(nn.Linear(2, 2 + rank()), {"optimizer": {"name": "sgd"}, "sharded": True})
    mixed = build()
    mixed.head.float()
    with pytest.raises(distopt.StrategyError, match="one dtype"):
        build_oss(mixed, strategy_of())


@on_ranks(1)
def test_it_needs_a_process_group():
    with pytest.raises(distopt.StrategyError, match="torchrun"):
        build_oss(build(), strategy_of())


@on_ranks(3)
def test_a_rank_may_own_nothing_and_a_group_may_come_later():
    def make():
        torch.manual_seed(0)
        return nn.Linear(7, 3).double(), nn.Parameter(torch.ones(2, dtype=torch.float64))

    (module, extra), (reference, same) = make(), make()
    optimizer = build_oss(module, {"optimizer": {"name": "sgd", "lr": 9.0}, "lars": True, "sharded": True})
    plain = optim.LARS([*reference.parameters()], lr=9.0)
    model = sharded_ddp(module, optimizer)
    train(model, optimizer, range(2))
    train(reference, plain, range(2), range(3))
    assert_same_weights(module, reference)
    for each, param in ((optimizer, extra), (plain, same)):
        each.add_param_group({"params": [param]})
        param.grad = torch.full_like(param, 3.0)
        each.step()
    torch.testing.assert_close(extra, same)


@on_ranks(3)
def test_on_a_part_of_the_ranks():
    group = dist.new_group([1, 2])
    if rank():
        module = build()
        optimizer = build_oss(module, strategy_of("sgd", LARS), process_group=group)
        train(sharded_ddp(module, optimizer, process_group=group), optimizer, range(3))
        assert_same_weights(module, one_process("sgd", LARS, 3, ranks=[1, 2]))


@on_ranks(2)
@pytest.mark.parametrize("name", sorted(set(optim.__all__) - {"Muon"}))
def test_each_class_works_in_fairscales_own_oss(name):
    """With a new optimizer, loaded from a consolidated state, at each step."""
    from fairscale.optim import OSS

    options = {"lr": 0.05} | ({"momentum": 0.9} if name in ("SGD", "LARS") else {})
    weights, saved, reference = build().state_dict(), None, build()
    for step in range(3):
        module = build()
        module.load_state_dict(weights)
        optimizer = OSS(module.parameters(), optim=getattr(optim, name), **options)
        if saved:
            optimizer.load_state_dict(saved)
        train(sharded_ddp(module, optimizer), optimizer, [step])
        weights, saved = module.state_dict(), whole(optimizer)
    plain = (getattr(torch.optim, name, None) or getattr(optim, name))(reference.parameters(), **options)
    train(reference, plain, range(3), range(2))
    assert_same_weights(module, reference)
