"""The plan's figures are true, and its layout is sound for any shapes."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import distopt
from distopt.meta import Chain
from distopt.plan import ALIGN, Ownership, ParamSpec, Plan, Policy, Setting, make_buckets
from distopt.strategy import resolve_world
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import MODES, count_sent_bytes, everyones, held


@on_ranks(2, 3)
@pytest.mark.parametrize(
    ("mode", "ratio"), {"plain": 1, "stage1": 1.5, "stage2": 1, "overlap": 1, "forward": 1}.items()
)
def test_traffic_and_state_are_as_planned(mode, ratio):
    model = nn.Sequential(*(nn.Linear(192, 192, bias=False) for _ in range(4)))
    optimizer = distopt.wrap(
        model, torch.optim.Adam(model.parameters()), MODES[mode] | {"bucket_mb": 0.2, "transport": "p2p"}
    )
    with count_sent_bytes() as sent:
        model(torch.ones(192)).sum().backward()
        optimizer.step()
        optimizer.synchronize()
    plan, gradient_bytes = optimizer.plan, 4 * 192 * 192 * 4
    assert sent["data"] == plan.sent_bytes[rank()] and sent["control"] < 400 * world()
    # A ring all-reduce, as under DDP, sends 2 (n - 1) times the gradient in all.
    assert sum(everyones(sent["data"])) == ratio * 2 * (world() - 1) * gradient_bytes
    assert f"{ratio:.2f} times that of DDP" in str(plan)
    assert ("stage 1 alone" in str(plan)) == (mode == "stage1")

    state = [entry[name] for entry in held(optimizer).values() for name in ("exp_avg", "exp_avg_sq")]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in state}
    assert sum(storages.values()) == plan.state_bytes[rank()]
    assert (
        plan.unsharded_state_bytes
        == 2 * gradient_bytes
        == plan.state_bytes[0] * (1 if mode == "plain" else world())
    )


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=25),
    shares=st.lists(st.sampled_from([0, 0.5, 1, 1, 3]), min_size=2, max_size=6).filter(any),
    bucket_bytes=st.sampled_from([1, 2000, 10**6]),
    whole=st.booleans(),
)
def test_every_element_has_one_owner(sizes, shares, bucket_bytes, whole):
    specs = [ParamSpec(f"p{i}", (size,), "float32", size, 0, i % 2, 2) for i, size in enumerate(sizes)]
    policy = replace(Policy.plain(len(shares)), ownership=Ownership(len(shares), shares, whole_tensors=whole))
    buckets = make_buckets(specs, policy, Setting(bucket_bytes, "p2p"))
    covered, loads = [0] * len(sizes), [0] * len(shares)
    for bucket in buckets:
        assert all(cut % ALIGN == 0 for cut in bucket.cuts) and list(bucket.cuts) == sorted(bucket.cuts)
        assert all(a.stop <= b.start for a, b in zip(bucket.slots, bucket.slots[1:], strict=False))
        for owner in range(len(shares)):
            loads[owner] += bucket.cuts[owner + 1] - bucket.cuts[owner]
            for piece in bucket.pieces(*bucket.owned(owner)):
                slot = bucket.slots[piece.slot]
                covered[slot.param] += piece.stop - piece.start
                assert piece.owner == owner and shares[owner] and owner in bucket.owners(slot)
                assert not whole or (piece.start, piece.stop) == slot[1:]
    assert covered == sizes
    slack = (max(sizes) + ALIGN if whole else ALIGN) * len(shares)
    assert loads == pytest.approx([sum(loads) * share / sum(shares) for share in shares], abs=slack)


def test_a_large_job_prints_briefly():
    specs = [ParamSpec(f"p{i}", (1024, 1024), "float32", 2**20, 0, 0, 2) for i in range(100)]
    policy = Chain(resolve_world(distopt.Strategy({"sharded": {"stage": 2}}), 4096)).policy
    plan = Plan(specs, policy, Setting(25 * 2**20, "collective", "nccl"), range(4096))
    assert set(plan.state_bytes) == {plan.unsharded_state_bytes // 4096}
    assert "1.00 times that of DDP" in str(plan) and len(str(plan).splitlines()) < 30
