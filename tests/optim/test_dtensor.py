"""Parameters that torch has spread over the ranks, as FSDP does, without `wrap`."""

import pytest
import torch

from distopt import optim
from tests.ranks import on_ranks


@pytest.mark.parametrize("name", ["AdamW", "LARS", "LAMB"])
@pytest.mark.parametrize("kernel", ["auto", "reference"])
@on_ranks(2)
def test_dtensors_get_the_update_of_whole_tensors(name, kernel):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole, spread = [], []
    for scale, placement in enumerate([Shard(0), Shard(1), Replicate()], 1):
        weight, grad = torch.randn(2, 5, 3, dtype=torch.float64)
        whole.append(weight * scale)
        whole[-1].grad = grad
        spread.append(distribute_tensor(weight * scale, mesh, [placement]))
        spread[-1].grad = distribute_tensor(grad, mesh, [placement])
    for params in (whole, spread):
        optimizer = getattr(optim, name)(params, lr=0.5, weight_decay=0.1, kernel=kernel)
        optimizer.step()
        optimizer.step()
    torch.testing.assert_close([param.full_tensor() for param in spread], whole)
