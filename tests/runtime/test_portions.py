"""A tensor that is larger than a bucket travels in portions, with the same result."""

from unittest import mock

import pytest
import torch
from torch import nn

from distopt.plan import portions_of
from distopt.transport import Group
from tests.places import LIKE_NCCL
from tests.ranks import on_devices, rank, world
from tests.runtime.oracle import FAST, MODES, STAGE_2, Pair, build, loss_of

SMALL = {"transport": "collective", "bucket_mb": 8 * 500 / 2**20}
STRATEGIES = {
    "fast": FAST | {"clip": {"max_norm": 0.1}},
    "into backward": MODES["overlap"] | {"lars": True},
    "uneven": STAGE_2 | {"ranks": {0: {"sharded": {"share": 2.5}}}},
    "no share": STAGE_2 | {"ranks": {0: {"sharded": {"share": 0}}}},
    "mirror": STAGE_2 | {"ranks": {0: {"sharded": False}}},
    "kept, in fp16": {"precision": {"reduce_dtype": "fp16"}},
    "offload": STAGE_2 | {"offload": True},
}


class Wide(nn.Module):
    """The filters lie channels-last, and no number of ranks divides their 3,255 elements."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Parameter(torch.randn(31, 7, 3, 5).to(memory_format=torch.channels_last))
        self.other, self.head = nn.Linear(7, 301), nn.Linear(7, 3)

    def forward(self, x, wide=True):
        result = self.head(x) + self.other(x).tanh()[:, 100::100]
        return result + torch.einsum("bi,oijk->bj", x, self.filters.sin()) / 50 if wide else result


@on_devices(2, 3, also=[LIKE_NCCL])
@pytest.mark.parametrize("name", STRATEGIES)
def test_it_matches_one_process_and_no_sum_is_much_larger_than_a_bucket(name):
    pair, start, summed = Pair(STRATEGIES[name] | SMALL, "sgd", build(Wide)), Group.start, []

    def noting(self, what, collective, *tensors, **options):
        if "gradients" in what:
            summed.extend(one.numel() for one in tensors if isinstance(one, torch.Tensor))
        return start(self, what, collective, *tensors, **options)

    check = pair.check
    pair.check = lambda: check(rtol=0, atol=2e-4) if "fp16" in name else check()
    with mock.patch.object(Group, "start", noting):
        for step in range(3):  # In one step, only the first rank has a gradient for the filters.
            pair.step(lambda model, other: loss_of(model, step, other, wide=step != 1 or not other))  # noqa: B023
    assert 200 < max(summed) <= 500 + 64 * world()
    for bucket in pair.optimizer.plan._buckets:
        assert sum(portion.cuts[-1] for portion in portions_of(bucket)) == bucket.size


@on_devices(3)
@pytest.mark.parametrize("reduce", ["last", "every"])
def test_so_does_a_window_of_micro_batches(reduce):
    pair = Pair(FAST | SMALL | {"accumulate": {"steps": 2, "reduce": reduce}}, "sgd", build(Wide))
    for micro, weight in enumerate([1, 3]):
        pair.optimizer.backward(loss_of(pair.model, micro, rank()), weight)
        pair.optimizer.step()
        pair.optimizer.zero_grad()
    losses = (loss_of(pair.reference, micro, other) for micro in range(2) for other in range(3))
    pair.follow(losses, [1, 1, 1, 3, 3, 3])
    pair.check()
