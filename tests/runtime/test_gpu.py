"""On a GPU: stream ordering, no host synchronisation, and NCCL's own collectives on one rank."""

import pytest
import torch
import torch.distributed as dist

import distopt
from distopt.transport import Group
from distopt.transport.collective import Collective
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import MODES, OPTIMIZERS, Pair, batch, build

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LATE = {"clip": {"max_norm": 0.5}, "precision": {"loss_scale": "dynamic"}, "lars": True}


def loss_on_gpu(model, *key):
    x, y = (tensor.cuda() for tensor in batch(*key, dtype=torch.float32))
    return (model(x) - y).square().mean()


@on_ranks(1, 2)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_busy_stream_does_not_change_the_result(optimizer, mode):
    """Two ranks share the GPU over Gloo. Each gradient is queued behind a long kernel."""
    pair = Pair(MODES[mode], optimizer, build(dtype=torch.float32).cuda())
    for param in pair.module.parameters():
        param.register_hook(lambda grad: torch.cuda._sleep(10**7) or grad.clone())
    for step in range(3):
        pair.step(lambda model, other, step=step: loss_on_gpu(model, step, other))


@on_ranks(1)
@pytest.mark.parametrize("mode", MODES)
def test_a_step_does_not_synchronise(mode):
    model = build(dtype=torch.float32).cuda()
    lr = torch.tensor(0.01, device="cuda")
    original = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    optimizer = distopt.wrap(model, original, MODES[mode] | ({} if mode == "overlap" else LATE))
    x, y = (tensor.cuda() for tensor in batch(rank(), dtype=torch.float32))
    try:
        for step in range(4):
            torch.cuda.set_sync_debug_mode("error" if step else "default")
            optimizer.backward((model(x) - y).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            lr.mul_(0.9)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.last_step.update_count == 4


@on_ranks(1)
@pytest.mark.parametrize("cuts", [range(0, 129, 128), (0, 128)], ids=["even", "by owner"])
def test_nccl_takes_the_collective_transports_calls(cuts):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    group = Group([0], 0, "nccl", 60)
    group.handle = dist.group.WORLD
    transport, flat, out = (
        Collective(group),
        torch.arange(128.0, device="cuda"),
        torch.empty(128, device="cuda"),
    )
    transport.reduce_scatter(flat.clone(), cuts, [0.5], out, "a test")
    transport.gather(out, cuts, "a test").wait()
    assert torch.equal(out, flat / 2)
    dist.destroy_process_group()
