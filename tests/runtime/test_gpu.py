"""Stream order, host synchronisation and NCCL's collectives, on the simulated device and on GPUs."""

import contextlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import distopt
from distopt._compat.distributed import abort_all_groups, nccl_options, new_named_group
from distopt.plan import Ownership, ownership
from distopt.runtime.buckets.optimizer_kernel import KernelBucketOptimizer
from distopt.runtime.buckets.reduce_dense import DenseReducer
from distopt.runtime.core import context
from distopt.transport import Group, Spans, connect
from distopt.transport.collective import Collective
from tests import simulated
from tests.accelerators import backend, keep_busy, no_synchronisation
from tests.places import is_simulated, own_device
from tests.ranks import OVER_GLOO, on_accelerators, rank
from tests.runtime.oracle import MODES, OPTIMIZERS, SMALL_BUCKETS, Pair, batch, build

COLLECTIVE = {"transport": "collective"}
LATE = {"clip": {"max_norm": 0.5}, "precision": {"loss_scale": "dynamic"}, "lars": True}
modes = pytest.mark.parametrize("mode", MODES)


def pair_on(device, strategy, optimizer="sgd", **options):
    return Pair(COLLECTIVE | strategy, optimizer, build(dtype=torch.float32).to(device), **options)


def delay_gradients(pair):
    for param in pair.module.parameters():
        param.register_hook(lambda grad: keep_busy() or grad.clone())


@contextlib.contextmanager
def nccl_on_one_rank():
    """One rank has nothing to shard or to send. This makes it do both, and yields the collectives' names."""
    started, start = [], Group.start

    def connected(choice, group):
        if "collective" not in choice:
            return connect(choice, group)
        group.handle = new_named_group([0], backend(), "one", timedelta(seconds=60), device=own_device())
        return Collective(group)

    def noting(self, what, collective, *args, **options):
        started.append(collective.__name__)
        return start(self, what, collective, *args, **options)

    dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(context, "connect", connected)
            patch.setattr(Group, "start", noting)
            patch.setattr(Ownership, "sharded", property(lambda ownership: ownership.shares is not None))
            yield started
    finally:
        dist.destroy_process_group()


def train_on_late_gradients(optimizer, mode):
    pair = pair_on(own_device(), MODES[mode], optimizer)
    delay_gradients(pair)
    pair.train()


@on_accelerators(1)
@modes
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_worker_waits_for_a_late_gradient(optimizer, mode):
    train_on_late_gradients(optimizer, mode)


@on_accelerators(2, also=OVER_GLOO)
@modes
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_so_does_that_of_two_ranks_which_may_share_a_gpu_over_gloo(optimizer, mode):
    train_on_late_gradients(optimizer, mode)


@on_accelerators(1)
@pytest.mark.parametrize("mode", ["overlap", "forward"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_late_update_keeps_its_gradients_and_holds_up_the_forward(own_stream, mode):
    """The host runs ahead, and overwrites whatever memory the allocator will hand out."""
    apply, device = KernelBucketOptimizer.apply, own_device()
    stream = torch.Stream(device) if own_stream else contextlib.nullcontext()
    with nccl_on_one_rank(), pytest.MonkeyPatch.context() as patch, stream:
        patch.setattr(KernelBucketOptimizer, "apply", lambda *args: keep_busy() or apply(*args))
        pair = pair_on(device, MODES[mode])
        x, y = (tensor.to(device) for tensor in batch(0, dtype=torch.float32))

        def litter(_):
            for param in pair.reference.parameters():
                torch.full_like(param, torch.nan)

        for param in pair.module.parameters():
            param.register_hook(litter)
        for _ in range(4):
            (pair.model(x) - y).square().mean().backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
            litter(None)
        for _ in range(4):
            pair.follow([(pair.reference(x) - y).square().mean()])
        pair.check()
        pair.optimizer.close()


@on_accelerators(1)
@modes
def test_a_step_over_nccl_does_not_synchronise(mode):
    device = own_device()
    model, lr = build(dtype=torch.float32).to(device), torch.tensor(0.01, device=device)
    x, y = (tensor.to(device) for tensor in batch(0, dtype=torch.float32))
    strategy = SMALL_BUCKETS | COLLECTIVE | MODES[mode] | ({} if mode == "overlap" else LATE)
    with nccl_on_one_rank() as started:
        optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters(), lr=lr, fused=True), strategy)
        for step in range(4):
            with no_synchronisation() if step else contextlib.nullcontext():
                optimizer.backward((model(x) - y).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                lr.mul_(0.9)
        with pytest.raises(RuntimeError, match="synchroniz"), no_synchronisation():
            lr.item()  # The check can fail.
        assert optimizer.last_step.update_count == 4 and started
        optimizer.close()


@on_accelerators(1)
@modes
def test_one_rank_trains_through_nccls_own_collectives(mode):
    with nccl_on_one_rank() as started:
        pair = pair_on(own_device(), MODES[mode])
        delay_gradients(pair)
        pair.train()
        pair.optimizer.close()
    assert any("reduce_scatter" in name for name in started) == (mode not in ("plain", "stage1"))
    assert any("all_gather" in name for name in started) == (mode != "plain")


@on_accelerators(1)
def test_a_group_takes_the_users_options_and_all_groups_can_be_aborted():
    options = (simulated.backend.Options if is_simulated() else dist.ProcessGroupNCCL.Options)()
    options.is_high_priority_stream = True
    dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1, pg_options=options)
    users = nccl_options(dist.group.WORLD, own_device())
    ours = new_named_group([0], backend(), "one", timedelta(seconds=60), users)
    dist.all_reduce(torch.ones(4, device=own_device()), group=ours)
    assert nccl_options(ours, own_device()).is_high_priority_stream
    abort_all_groups()
    assert not dist.is_initialized()


@on_accelerators(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", ["even", "by owner", "many owners"])
def test_nccl_takes_each_kind_of_cuts_and_can_be_aborted(way, dtype):
    cuts = range(0, 129, 128) if way == "even" else (0, 128)
    flat, out = torch.arange(128, dtype=dtype, device=own_device()), torch.empty(128, device=own_device())
    with nccl_on_one_rank(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(ownership, "FEW_OWNERS", 0 if way == "many owners" else 1)
        transport = context.connect("collective", Group([0], 0, backend(), 60))
        transport.reduce_scatter(Spans.of(flat.clone()), cuts, [0.5], out, "a test")
        transport.gather(out, cuts, "a test").wait()
        assert torch.equal(out, flat.float() / 2)
        transport.abort()
        transport.close()


class OnTheDefaultStream(torch.optim.Optimizer):
    """Launches there whatever the current stream is, as bitsandbytes' optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                own = torch.get_device_module(param.device).default_stream(param.device)
                with torch.Stream(own.stream_id, own.device_index, own.device_type):
                    param.sub_(param.grad, alpha=group["lr"])


@on_accelerators(1)
@modes
def test_an_optimizer_that_launches_on_the_default_stream_sees_finished_gradients(mode):
    with nccl_on_one_rank():
        pair = pair_on(own_device(), MODES[mode], OnTheDefaultStream)
        delay_gradients(pair)
        pair.train()
        pair.optimizer.close()


@on_accelerators(1)
@pytest.mark.parametrize("mode", ["stage2", "overlap", "forward"])
def test_a_model_in_cuda_graphs_matches_one_process(mode):
    torch.compiler.reset()
    how = {"backend": "aot_eager"} if is_simulated() else {"mode": "reduce-overhead"}  # Inductor needs CUDA.
    with nccl_on_one_rank(), pytest.MonkeyPatch.context() as patch:
        pair, reducing = pair_on(own_device(), MODES[mode]), DenseReducer.reducing
        patch.setattr(DenseReducer, "reducing", lambda *args: keep_busy() or reducing(*args))
        for layer in pair.module.children():
            layer.forward = torch.compile(layer.forward, **how)
        for step in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            pair.train(1, step)
        pair.optimizer.close()
    torch.compiler.reset()  # A graph that lives on would change what later tests of this pool run.


@on_accelerators(2)
@modes
@pytest.mark.parametrize("share", [1, 3])
def test_two_gpus_match_one_process_beside_the_models_own_collectives(share, mode):
    strategy = MODES[mode] | {"lars": True}
    if mode != "plain":
        strategy["ranks"] = {0: {"sharded": {"share": share}}}
    pair = pair_on(own_device(), strategy)
    delay_gradients(pair)
    counts = torch.ones(1, device=own_device())
    dist.all_reduce(counts)
    # In mid-backward, as SyncBatchNorm does.
    pair.module.second.weight.register_hook(lambda _: dist.all_reduce(counts))
    pair.train()
    assert counts.item() == 2**4
    pair.optimizer.close()


@on_accelerators(2)
def test_a_failure_on_one_gpu_ends_the_wait_on_the_other():
    with pytest.MonkeyPatch.context() as patch:
        pair = pair_on(own_device(), MODES["overlap"] | {"timeout_s": 3600})
        pair.train(1)
        if rank():
            patch.setattr(KernelBucketOptimizer, "apply", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError if rank() else distopt.CommunicationError):
            pair.train(1)
        pair.optimizer.close()


@on_accelerators(4)
@pytest.mark.parametrize("into", ["backward", "forward"])
def test_four_gpus_in_groups(into):
    strategy = {"sharded": {"group_size": 2}, "overlap": {"into": into}, "lars": True}
    pair = pair_on(own_device(), strategy, "adamw")
    delay_gradients(pair)
    pair.train()
    pair.optimizer.close()
