"""As DDP's comm hook: its options, and a user's hook in front."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import distopt
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import MODES, OPTIMIZERS, Pair, assert_same_weights, build, everyones, loss_of

modes = pytest.mark.parametrize("mode", MODES)
OPTIONS = [
    {"static_graph": True},
    {"static_graph": True, "gradient_as_bucket_view": True},
    {"gradient_as_bucket_view": True},
    {"gradient_as_bucket_view": True, "find_unused_parameters": True},
    {"bucket_cap_mb": 1e-4},
]


@on_ranks(2)
@pytest.mark.parametrize(
    "strategy", [*MODES.values(), {"accumulate": {"steps": 1}}], ids=[*MODES, "accumulate"]
)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options))
@pytest.mark.parametrize("set_to_none", [True, False])
def test_options_of_ddp(options, strategy, set_to_none):
    pair = Pair(strategy, ddp=options)
    extra = not (options.get("static_graph") or options.get("find_unused_parameters"))
    for step in range(4):
        loss = loss_of(pair.model, step, rank(), extra=extra)
        pair.optimizer.zero_grad(set_to_none)
        loss.backward()
        pair.optimizer.step()
        pair.follow(loss_of(pair.reference, step, other, extra=extra) for other in range(2))
        pair.check()


def into_a_new_tensor(_, bucket):
    tensor = bucket.buffer().sign() / 7
    return dist.all_reduce(tensor, async_op=True).get_future().then(lambda future: future.value()[0])


HOOKS = {
    "fp16": lambda: (None, default_hooks.fp16_compress_hook),
    "power_sgd": lambda: (
        powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2),
        powerSGD_hook.powerSGD_hook,
    ),
    "new_tensor": lambda: (None, into_a_new_tensor),
}


@on_ranks(2)
@modes
@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_users_hook_gives_what_it_gives_under_plain_ddp(hook, bucket_view, mode):
    models = [DDP(build(dtype=torch.float32), gradient_as_bucket_view=bucket_view) for _ in range(2)]
    ours, theirs = (OPTIMIZERS["sgd"](model.parameters()) for model in models)
    ours = distopt.wrap(models[0], ours, MODES[mode] | {"bucket_mb": 0.002}, comm_hook=HOOKS[hook]())
    models[1].register_comm_hook(*HOOKS[hook]())
    for step in range(4):
        for model, optimizer in zip(models, (ours, theirs), strict=True):
            with model.no_sync():
                loss_of(model, step, rank(), 0).backward()
            loss_of(model, step, rank()).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(*models, rtol=1e-3, atol=1e-4)
        ours.check_replicas()


@on_ranks(3)
@modes
@pytest.mark.parametrize("hooked", [False, True])
def test_weights_under_ddp(mode, hooked):
    hook = (None, default_hooks.allreduce_hook) if hooked else None
    pair = Pair(MODES[mode], ddp={"find_unused_parameters": True}, comm_hook=hook)
    for step in range(3):
        weights = [(step + other) % 3 * 5 for other in range(3)]
        loss = loss_of(pair.model, step, rank())
        pair.optimizer.backward(loss if weights[rank()] else loss * float("nan"), weights[rank()])
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        pair.follow((loss_of(pair.reference, step, other) for other in range(3)), weights)
        pair.check()


@on_ranks(2)
@modes
def test_ignored_parameters_stay_each_ranks_own(mode):
    models = []
    for _ in range(2):
        module = build()
        module.extra = torch.nn.Sequential(
            *(torch.nn.Linear(21, 21) for _ in range(rank())), module.extra
        ).double()
        ignored = [name for name, _ in module.named_parameters() if name.startswith("extra")]
        DDP._set_params_and_buffers_to_ignore_for_model(module, ignored)
        models.append(DDP(module))
    ours, theirs = (OPTIMIZERS["adam"](model.parameters()) for model in models)
    ours = distopt.wrap(models[0], ours, MODES[mode])
    for step in range(3):
        for model, optimizer in zip(models, (ours, theirs), strict=True):
            loss_of(model, step, rank()).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert_same_weights(*models)
    ours.check_replicas()
    assert len(set(everyones(models[0].module.extra[-1].bias[0].item()))) == 2


@on_ranks(2)
def test_a_step_without_a_backward_is_refused_on_every_rank():
    pair = Pair(MODES["stage2"], ddp={})
    with pytest.raises(distopt.StrategyError, match=r"rank 1 skipped a backward.*weight=0"):
        pair.optimizer.step() if rank() else loss_of(pair.model, 0).backward()


@on_ranks(2)
def test_the_plan_says_that_stage_2_frees_no_gradients():
    assert "frees no gradient memory" in str(Pair(MODES["stage2"], ddp={}).optimizer.plan)
    assert "frees no gradient memory" not in str(Pair(MODES["stage2"]).optimizer.plan)


@on_ranks(2)
@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("no_sync", [False, True])
def test_a_window_with_two_backwards_and_a_head_that_only_its_start_uses(no_sync, bucket_view):
    options = {"find_unused_parameters": True, "gradient_as_bucket_view": bucket_view}
    pair = Pair({"accumulate": {"steps": 2}}, ddp=options)

    def start(model, *key):
        return (loss_of(model, *key, part, extra=key == (1, 0)) for part in range(2))

    for step in range(3):
        with pair.model.no_sync() if no_sync else torch.enable_grad():
            for loss in start(pair.model, step, rank()):
                loss.backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        loss_of(pair.model, step, rank(), extra=False).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        ends = [loss_of(pair.reference, step, other, extra=False) for other in range(2)]
        pair.follow([sum(start(pair.reference, step, other)) for other in range(2)] + ends)
        pair.check()
