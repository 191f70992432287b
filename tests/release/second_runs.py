"""The runs whose files are kept in `1530e71/`, which the second release wrote.

The files depend on these definitions, so add cases but change none. Only distopt's public names are used.
To add one, run this in an empty folder, and copy only the new case:

    PYTHONPATH=CHECKOUT_OF_1530e71 torchrun --nproc-per-node=2 PATH_TO/second_runs.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import distopt

if __package__:
    from tests.release import runs
else:  # As a script's neighbour, since the release has a `tests` package of its own.
    import runs

FILES = Path(__file__).parent / "1530e71"
END = runs.SAVED_AT + 3
STAGE_2 = {"sharded": {"stage": 2}}


def row_wise(params):
    return distopt.optim.RowWiseAdagrad(params, lr=0.05)


CASES = {
    "fast": runs.Case(runs.adamw, "fast"),
    "ema": runs.Case(runs.adamw, STAGE_2 | {"ema": {"decay": 0.5}}),
    "int8": runs.Case(runs.adamw, STAGE_2 | {"precision": {"state": "int8"}}),
    "packed": runs.Case(runs.adamw, STAGE_2 | {"precision": {"master_weights": "packed"}}, torch.bfloat16),
    "compress": runs.Case(runs.sgd, STAGE_2 | {"compress": {"gradients": "int8", "weights": "int8"}}),
    "row-wise": runs.Case(row_wise, STAGE_2),
    "fsdp": runs.Case(runs.adamw, {}),
}


def start(name, sharded_weights=True):
    case = CASES[name]
    model = runs.Model(case.dtype)
    if name == "fsdp":
        model.filters.data = model.filters.data.contiguous()
        if sharded_weights:
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, distopt.wrap(model, case.make(model.parameters()), case.strategy)


def train(name, model, optimizer, steps, ranks):
    for step in steps:
        (sum(model(step, rank) for rank in ranks) / len(ranks)).backward()
        if name == "fast":  # That release then notes in its files why the update stays out of backward.
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1e6)
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    """Collective."""
    return {
        name: (value.full_tensor() if isinstance(value, DTensor) else value).clone()
        for name, value in model.state_dict().items()
    }


def outcome(name, model, optimizer):
    """Collective. The weights, and their average if there is one."""
    result = {"weights": weights(model)}
    if name == "ema":
        with optimizer.ema_weights():
            result["average"] = weights(model)
    return result


def write(name):
    # A relative path, since torch.distributed.checkpoint records it.
    folder, rank = Path(name), dist.get_rank()
    folder.mkdir(exist_ok=True)
    model, optimizer = start(name)
    train(name, model, optimizer, range(runs.SAVED_AT), [rank])
    distopt.save(folder, model, optimizer)
    torch.save(optimizer.state_dict(), folder / f"rank{rank}.pt")
    if name in ("fast", "ema"):
        dcp.save({"optimizer": get_state_dict(model, optimizer)[1]}, checkpoint_id=folder / "dcp")
    optimizer.consolidate_state_dict(to=0)
    saved = weights(model)
    if rank == 0:
        torch.save(optimizer.state_dict(), folder / "consolidated.pt")
        torch.save(saved, folder / "model.pt")
    train(name, model, optimizer, range(runs.SAVED_AT, END), [rank])
    result = outcome(name, model, optimizer)
    if rank == 0:
        torch.save(result, folder / "never-stopped.pt")
    optimizer.close()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in CASES:
        write(name)
    dist.destroy_process_group()
