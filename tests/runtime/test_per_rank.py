"""Each row of the per-rank table, `local_sgd`, and a user's own stage."""

import copy
import re

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import distopt
from tests.docs.examples import runs
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import (
    MODES,
    OPTIMIZERS,
    TRANSPORTS,
    Layerwise,
    Pair,
    assert_replicas_identical,
    assert_same_weights,
    bits,
    build,
    everyones,
    held,
    loss_of,
)

transports = pytest.mark.parametrize("transport", TRANSPORTS)
sharded_modes = pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "plain"])


@on_ranks(3)
@transports
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("lars", [False, True])
@pytest.mark.parametrize("timings", ["backward off off", "off forward off", "forward off backward"])
def test_each_rank_updates_at_its_own_time(timings, lars, sharded, transport):
    ranks = {
        index: {"overlap": into != "off" and {"into": into}} for index, into in enumerate(timings.split())
    }
    pair = Pair({"sharded": sharded, "lars": lars, "transport": transport, "ranks": ranks}, "adam")
    for step in range(3):
        pair.step(lambda model, other, step=step: loss_of(model, step, other, extra=other == step))


@on_ranks(3)
@sharded_modes
@pytest.mark.parametrize("lars", [False, True])
def test_a_rank_that_is_not_sharded_has_the_whole_state(mode, lars):
    pair = Pair(MODES[mode] | {"lars": lars, "ranks": {1: {"sharded": False}}}, "adam")
    pair.train()
    plain = OPTIMIZERS["adam"](build().parameters())
    assert (held(pair.optimizer)[pair.module.second.weight]["exp_avg"].shape == (21, 33)) == (rank() == 1)
    plain.load_state_dict(pair.optimizer.state_dict())
    for ours, theirs in zip(plain.state.values(), pair.reference.parameters(), strict=True):
        expected = pair.plain.memory[theirs]["v"] if lars else pair.plain.state[theirs]["exp_avg_sq"]
        torch.testing.assert_close(ours["exp_avg_sq"], expected)


@on_ranks(3)
@sharded_modes
def test_shares_divide_the_state(mode):
    def wide():
        return torch.nn.Sequential(torch.nn.Linear(7, 999), torch.nn.Tanh(), torch.nn.Linear(999, 3))

    ranks = {0: {"sharded": {"share": 0}}, "last": {"sharded": {"share": 3}}}
    pair = Pair(MODES[mode] | {"ranks": ranks}, "adam", build(wide))
    pair.train(2)
    count = sum(entry["exp_avg"].numel() for entry in held(pair.optimizer).values())
    total = sum(param.numel() for param in pair.module.parameters())
    assert count / total == pytest.approx([0, 0.25, 0.75][rank()], abs=0.02)
    assert pair.optimizer.plan.state_bytes[rank()] == pytest.approx(count * 16, rel=0.05)


@on_ranks(3)
@sharded_modes
def test_kernels_differ_where_each_element_has_one_owner(mode):
    ranks = {0: {"kernel": "reference"}, 1: {"kernel": "foreach", "sharded": False}}
    Pair(MODES[mode] | {"ranks": ranks}, "adamw", build(dtype=torch.float32)).train()


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:The ranks differ in processor")
def test_unsharded_ranks_take_the_kernel_that_all_have_and_one_owner_on_unlike_hardware():
    with pytest.MonkeyPatch.context() as patch:
        if rank() == 1:
            patch.setenv("DISTOPT_BUILD_NATIVE", "0")
        pair = Pair({}, "adamw", build(dtype=torch.float32))
        assert "Kernel: fused" in str(pair.optimizer.plan)
        pair.train()
        patch.setattr(torch, "get_num_threads", lambda: 1 + rank())
        pair = Pair({"lars": True}, "adamw", build(dtype=torch.float32))
    assert "each element's new value comes from one rank" in str(pair.optimizer.plan)
    pair.train()
    assert held(pair.optimizer)[pair.module.head.weight]["exp_avg"].shape == (3, 21)


@on_ranks(3)
@sharded_modes
@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.filterwarnings("ignore:`lars` differs between ranks")
def test_with_lars_per_rank_each_tensor_follows_its_owner(mode, mirror):
    chains = [None, {"coeff": 0.1}, {"coeff": 0.5, "exclude": [{"ndim": 1}]}]
    ranks = {1: {"lars": chains[1], "sharded": not mirror}, 2: {"lars": chains[2]}}
    pair = Pair(MODES[mode] | {"ranks": ranks})
    text = str(pair.optimizer.plan)
    assert "depends on the world size" in text
    listed = re.findall(r"rank (\d) applies .* to: (.*)", text)
    owner = {name: int(index) for index, names in listed for name in names.split(", ")}
    assert set(owner.values()) == {0, 1, 2}
    pair.plain = Layerwise(pair.plain, pair.reference, lambda name: chains[owner[name]])
    pair.train()


@on_ranks(2, 3)
@pytest.mark.parametrize("extra", [{}, {"overlap": True}, {"overlap": {"into": "forward"}}, "ddp"], ids=str)
@pytest.mark.parametrize(("begin", "period"), [(1, 3), (3, 2)])
def test_local_sgd_equals_torchs(begin, period, extra):
    theirs = DDP(build())
    state = post_localSGD_hook.PostLocalSGDState(None, None, begin, post_local_gradient_allreduce=False)
    theirs.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    averager = PeriodicModelAverager(period, warmup_steps=begin - 1)
    plain = PostLocalSGDOptimizer(OPTIMIZERS["adam"](theirs.parameters()), averager)
    module = build()
    ours = DDP(module) if extra == "ddp" else module
    strategy = {"local_sgd": {"steps": period, "begin_step": begin}} | ({} if extra == "ddp" else extra)
    optimizer = distopt.wrap(ours, OPTIMIZERS["adam"](module.parameters()), strategy)
    for update in range(1, 9):
        for model, stepper in ((ours, optimizer), (theirs, plain)):
            loss_of(model, update, rank()).backward()
            stepper.step()
            stepper.zero_grad()
        assert_same_weights(module, theirs.module)
        together = update <= begin or (update - begin) % period == 0
        assert (len(set(everyones(bits(module)))) == 1) == together
    with pytest.raises(distopt.DistoptError, match=r"replicas differ.*flush"):
        optimizer.check_replicas()
    optimizer.flush()
    optimizer.check_replicas()


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:Skipped an update")
def test_local_sgd_with_lars_per_rank_a_window_a_local_clip_and_a_common_verdict():
    strategy = {
        "local_sgd": {"steps": 2, "begin_step": 0},
        "accumulate": {"steps": 2},
        "clip": {"max_norm": 0.2},
        "skip_nonfinite": True,
        "ranks": {1: {"lars": {"coeff": 0.1}}},
    }
    pair = Pair(strategy)
    if rank() == 1:
        pair.plain = Layerwise(pair.plain, pair.reference, lambda name: {"coeff": 0.1})
    for update in range(3):
        for part in range(2):
            poison = float("nan") if (update, rank()) == (1, 0) else 1
            (loss_of(pair.model, update, part, rank()) * poison).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        assert pair.optimizer.last_step.applied == (update != 1)
        if update != 1:
            pair.follow(loss_of(pair.reference, update, part, rank()) for part in range(2))
    references = everyones(copy.deepcopy(pair.reference))
    for mean, *params in zip(
        pair.reference.parameters(), *(one.parameters() for one in references), strict=True
    ):
        mean.data = torch.stack(params).mean(0)
    pair.check()


@on_ranks(2)
def test_local_sgd_averages_a_layer_that_one_rank_thawed_for_a_while():
    model = build()
    model.first.requires_grad_(False)
    pair = Pair({"local_sgd": {"steps": 2, "begin_step": 0}}, model=model)
    for step in range(2):
        model.first.requires_grad_((step, rank()) == (0, 1))
        loss_of(model, step, rank()).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
    assert bits(model.first) != bits(pair.reference.first)
    assert_replicas_identical(model)


@on_ranks(1, 3)
@pytest.mark.parametrize("variant", ["as written", "backward", "plain"])
@runs("docs/stages.md", code="class Centralize", strategy="centralize:")
def test_the_documented_stage(code, strategy, variant, tmp_path):
    assert len(code.text.splitlines()) < 40
    code.python(tmp_path)
    path = tmp_path / f"{rank()}.yaml"
    text = strategy.text
    if variant != "as written":
        text = "\n".join(line for line in text.splitlines() if line.startswith(("centralize", "  ")))
        text += "\nsharded: true\noverlap: true" if variant == "backward" else ""
    path.write_text(text)
    pair = Pair(model=build())
    pair.optimizer.close()
    pair.optimizer = distopt.wrap(pair.module, OPTIMIZERS["sgd"](pair.module.parameters()), path)
    assert "centralize(" in str(pair.optimizer.plan)
    size = len(everyones(0))
    for step in range(4):
        loss_of(pair.model, step, rank()).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        (sum(loss_of(pair.reference, step, other) for other in range(size)) / size).backward()
        if variant == "as written":
            torch.nn.utils.clip_grad_norm_(pair.reference.parameters(), 1.0)
        for param in pair.reference.parameters():
            param.grad -= param.grad.mean(1, keepdim=True) if param.ndim == 2 else 0
        pair.plain.step()
        pair.plain.zero_grad()
        for param in pair.reference.parameters():
            param.data.clamp_(-0.2, 0.2) if step % 2 else None
        assert_same_weights(pair.module, pair.reference)
    assert_replicas_identical(pair.module)


@on_ranks(2)
@runs("docs/stages.md", code="class Centralize")
def test_a_users_stage_is_validated_like_any_other(code, tmp_path):
    code.python(tmp_path)
    cases = {
        "must be positive": {"centralize": {"limit": -1}},
        "limmit": {"centralize": {"limmit": 1}},
        "differs from": {"ranks": {0: {"centralize": True}}},
    }
    for message, strategy in cases.items():
        with pytest.raises(distopt.StrategyError, match=message):
            Pair(strategy)
    with pytest.raises(distopt.StrategyError, match="would do nothing"):
        distopt.register_stage("idle")(dict)
