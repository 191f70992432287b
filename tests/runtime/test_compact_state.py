"""`precision.state` and packed masters under `wrap`: the same bits in every layout, near fp32's result."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import distopt
from distopt import optim
from tests.checkpoint.test_format import command
from tests.ranks import on_ranks, rank, run
from tests.runtime.oracle import (
    FAST,
    MODES,
    OPTIMIZERS,
    OVERLAP,
    SMALL_BUCKETS,
    STAGE_2,
    bits,
    everyones,
    held,
)

INT8, PACKED = {"state": "int8"}, {"master_weights": "packed"}
# The dtype of the weights, and the block.
PRECISIONS = {
    "int8": (torch.float32, INT8),
    "bf16": (torch.float32, {"state": "bf16"}),
    "fp32 beside bf16": (torch.bfloat16, {"state": "fp32"}),
    "int8 with masters": (torch.bfloat16, INT8 | {"master_weights": True}),
    "packed": (torch.bfloat16, PACKED),
    "packed and int8": (torch.bfloat16, INT8 | PACKED),
}
LAYOUTS = [
    *MODES.values(),
    FAST | {"monitor": True},
    OVERLAP | {"transport": "p2p", "bucket_mb": 1},
    STAGE_2 | {"transport": "collective", "ranks": {0: {"sharded": {"share": 0.3}}}},
    STAGE_2 | {"ranks": {0: {"sharded": False}}},
]


class Run:
    """All ranks have the same gradients, of small integers. Their mean is exact on 1, 2 and 4 ranks."""

    def __init__(self, strategy, dtype=torch.float32, optimizer="adamw", device="cpu", wraps=True, **options):
        torch.manual_seed(0)
        shapes = {"wide": (37, 9), "vector": (70,), "filters": (4, 3, 3, 3), "one": (), "none": (0, 2)}
        self.model = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
        self.model.to(device, dtype, memory_format=torch.channels_last)
        self.optimizer = OPTIMIZERS.get(optimizer, optimizer)(self.model.parameters())
        if wraps:
            self.optimizer = distopt.wrap(self.model, self.optimizer, SMALL_BUCKETS | strategy, **options)

    def train(self, start, stop):
        for step in range(start, stop):
            generator, loss = torch.Generator().manual_seed(step), 0
            for name, param in self.model.items():
                slopes = torch.randint(-8, 9, param.shape, generator=generator)
                if (name, step) != ("vector", 1):
                    loss += (param * slopes.to(param.device, param.dtype)).sum()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def whole_state(self):
        self.optimizer.consolidate_state_dict()
        return everyones(copy.deepcopy(self.optimizer.state_dict()) if rank() == 0 else None)[0]

    def result(self):
        return bits(self.model), self.whole_state()["state"]


def assert_identical(first, second):
    assert first[0] == second[0]
    torch.testing.assert_close(first[1], second[1], rtol=0, atol=0, check_device=False)


def flat(model):
    return torch.cat([param.detach().cpu().double().flatten() for param in model.parameters()])


@pytest.mark.mostly_slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("optimizer", ["adamw", "adagrad", "sgd"])
def test_the_bits_depend_on_no_layout_or_world_size(precision, optimizer):
    dtype, block = PRECISIONS[precision]

    def results(layouts):
        return [
            Run(layout | {"precision": block}, dtype, optimizer).train(0, 4).result() for layout in layouts
        ]

    ((alone,),) = run(1, lambda: results([{}]))
    for found in (*run(2, lambda: results(LAYOUTS))[1], *run(4, lambda: results([OVERLAP]))[3]):
        assert_identical(found, alone)


@on_ranks(3)
@pytest.mark.parametrize("precision", [name for name in PRECISIONS if name != "fp32 beside bf16"])
@pytest.mark.parametrize(
    "stages", [{}, {"lars": True, "clip": {"max_norm": 1}, "ema": {"decay": 0.5}}], ids=["plain", "lamb"]
)
def test_it_stays_near_the_run_with_whole_state(precision, stages):
    dtype, block = PRECISIONS[precision]
    ours, exact = (
        Run(STAGE_2 | stages | {"precision": one}, dtype) for one in (block, {"master_weights": True})
    )
    start = flat(exact.model)
    for each in (ours, exact):
        each.train(0, 20)
    bound = (0.03 if "state" in block else 0.002) * (flat(exact.model) - start).norm()
    assert (flat(ours.model) - flat(exact.model)).norm() <= bound
    if stages:
        with ours.optimizer.ema_weights(), exact.optimizer.ema_weights():
            assert (flat(ours.model) - flat(exact.model)).norm() <= bound


@on_ranks(2)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_plan_counts_what_is_held(precision):
    dtype, block = PRECISIONS[precision]
    model = nn.Linear(1024, 64, bias=False).to(dtype)
    optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters()), STAGE_2 | {"precision": block})
    wanted = {"int8": 2.25, "bf16": 4, "fp32 beside bf16": 8, "int8 with masters": 6.25, "packed": 10}
    per_weight = wanted.get(precision, 4.25)
    assert optimizer.plan.unsharded_state_bytes == per_weight * model.weight.numel()
    count = 0
    for value in held(optimizer)[model.weight].values():
        column = getattr(value, "source", None)
        parts = [value] if column is None else [column.stored, getattr(column, "scales", None)]
        count += sum(part.nbytes for part in parts if isinstance(part, torch.Tensor) and part.ndim)
    assert optimizer.plan.state_bytes == (count, count) and count == per_weight * model.weight.numel() / 2


@on_ranks(2)
def test_packed_masters_keep_small_steps_and_edited_weights_win():
    model = nn.Linear(64, 3, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    optimizer = distopt.wrap(
        model, torch.optim.SGD(model.parameters(), lr=1e-4), OVERLAP | {"precision": PACKED}
    )

    def train(steps):
        for _ in range(steps):
            model.weight.sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    train(101)
    assert (model.weight == torch.tensor(1 - 101e-4).bfloat16()).all()
    edited = torch.tensor([0.0, -torch.inf, 3.0], dtype=torch.bfloat16)[:, None].expand(3, 64)
    model.load_state_dict({"weight": edited})
    optimizer.param_groups[0]["lr"] = 0
    train(1)
    assert torch.equal(model.weight, edited)


@on_ranks(2)
@pytest.mark.parametrize("precision", ["packed", "packed and int8"])
def test_local_sgd_averages_packed_masters(precision):
    def trained(block):
        each = Run({"precision": block, "local_sgd": {"steps": 2, "begin_step": 0}}, torch.bfloat16, "sgd")
        each.train(rank(), rank() + 4).optimizer.check_replicas()
        return each.optimizer.state[each.model["wide"]]["master_weight"].clone()

    block = PRECISIONS[precision][1]
    torch.testing.assert_close(trained(block), trained(block | {"master_weights": True}), rtol=0, atol=1e-5)


def saved_by(size, strategy, dtype, folder):
    def body():
        first = Run(strategy, dtype).train(0, 2)
        return distopt.save(folder, first.model, first.optimizer), first.result(), first.train(2, 4).result()

    return run(size, body)[0]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("saving", "loading"), [(2, 4), (4, 1), (1, 2), (2, 3)])
def test_a_checkpoint_reshards_bit_for_bit(precision, saving, loading, tmp_path):
    dtype, block = PRECISIONS[precision]
    path, at_save, later = saved_by(saving, STAGE_2 | {"precision": block}, dtype, tmp_path)

    def resume():
        second = Run(OVERLAP | {"precision": block, "bucket_mb": 1}, dtype)
        distopt.load(path, second.model, second.optimizer)
        assert_identical(second.result(), at_save)
        if loading != 3:  # There, a mean of equal gradients is not exact.
            assert_identical(second.train(2, 4).result(), later)

    run(loading, resume)


@on_ranks(2)
def test_compact_and_whole_state_load_into_each_other_and_into_torch(tmp_path):
    small, whole = (STAGE_2 | {"precision": block} for block in (INT8 | PACKED, {"master_weights": True}))
    for number, (saving, loading, tolerance) in enumerate([(small, whole, 0), (whole, small, 0.02)]):
        first, second = Run(saving, torch.bfloat16).train(0, 3), Run(loading, torch.bfloat16)
        path = distopt.save(tmp_path / f"{number}", first.model, first.optimizer)
        distopt.load(path, second.model, second.optimizer)
        theirs, ours = first.whole_state(), second.whole_state()
        for key, entry in theirs["state"].items():
            assert torch.equal(ours["state"][key]["master_weight"], entry["master_weight"])
            for name in ("exp_avg", "exp_avg_sq"):
                assert (ours["state"][key][name] - entry[name]).norm() <= tolerance * entry[name].norm()
        if rank() == 0:
            command("export", path, tmp_path / f"out{number}")
            exported = torch.load(tmp_path / f"out{number}/optimizer.pt")
            torch.testing.assert_close(exported["state"], theirs["state"], rtol=0, atol=0)
            plain = Run(None, wraps=False)
            plain.optimizer.load_state_dict(exported)
            assert torch.equal(
                plain.optimizer.state[plain.model["wide"]]["exp_avg"], theirs["state"][4]["exp_avg"]
            )
            plain.train(3, 4)


@on_ranks(2)
def test_a_checkpoint_holds_codes_and_loads_into_another_memory_order(tmp_path):
    def start(strategy, memory_format):
        model = nn.Conv2d(64, 64, 4, bias=False).to(memory_format=memory_format)
        return model, distopt.wrap(model, torch.optim.Adam(model.parameters()), strategy)

    model, optimizer = start(STAGE_2 | {"precision": INT8}, torch.channels_last)
    model.weight.square().sum().backward()
    optimizer.step()
    path = distopt.save(tmp_path, model, optimizer)
    assert sum(file.stat().st_size for file in path.iterdir()) < 7 * model.weight.numel()
    other, whole = start({}, torch.contiguous_format)
    distopt.load(path, other, whole)
    optimizer.consolidate_state_dict(to=1)
    assert rank() == 0 or torch.equal(
        whole.state[other.weight]["exp_avg"], optimizer.state_dict()["state"][0]["exp_avg"]
    )


@on_ranks(2)
@pytest.mark.parametrize(("mode", "optimizer"), [("plain", "adamw"), ("stage2", "adamw"), ("stage2", "sgd")])
@pytest.mark.parametrize("way", ["own shard", "whole", "dcp"])
def test_state_dicts_resume_bit_for_bit(mode, optimizer, way, tmp_path):
    first, second = (
        Run(MODES[mode] | {"precision": INT8 | PACKED}, torch.bfloat16, optimizer) for _ in range(2)
    )
    first.train(0, 2)
    if way == "dcp":
        dcp.save(dict(enumerate(get_state_dict(first.model, first.optimizer))), checkpoint_id=tmp_path)
        weights, state = get_state_dict(second.model, second.optimizer)
        dcp.load({0: weights, 1: state}, checkpoint_id=tmp_path)
        set_state_dict(second.model, second.optimizer, model_state_dict=weights, optim_state_dict=state)
    else:
        torch.save(
            first.whole_state() if way == "whole" else first.optimizer.state_dict(), file := io.BytesIO()
        )
        second.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        second.model.load_state_dict(first.model.state_dict())  # The order does not matter.
    assert_identical(second.train(2, 4).result(), first.train(2, 4).result())


@on_ranks(2)
def test_the_live_state_reads_and_edits_as_fp32():
    whole, sharded = (Run(strategy | {"precision": INT8}).train(0, 2) for strategy in ({}, STAGE_2))
    mean, part = (each.optimizer.state[each.model["wide"]]["exp_avg"] for each in (whole, sharded))
    before = mean.clone()
    assert (mean.dtype, mean.shape) == (torch.float32, (37, 9)) and "tensor(" in repr(mean)
    for value in (mean, part):
        value.mul_(0.5)
        assert torch.equal(value, before / 2)
    assert_identical(sharded.train(2, 3).result(), whole.train(2, 3).result())
    # A step follows each edit, since a fetched tensor is rounded once for all of its edits.
    for step, edit in enumerate(["value[3:] = 0", "value.data *= 2", "value.data[0].zero_()"], 3):
        expected = mean.clone()
        for value in (mean, part, expected):
            exec(edit, {"value": value})
        assert torch.equal(part, expected)
        assert torch.equal(mean == 0, expected == 0) and torch.allclose(mean, expected, atol=0.03)
        assert_identical(sharded.train(step, step + 1).result(), whole.train(step, step + 1).result())


@on_ranks(2)
def test_the_classes_argument_does_the_same_and_its_state_carries_over():
    def make(params):
        return optim.AdamW(params, lr=0.01, weight_decay=0.1, eps=1e-4, state="int8")

    assert_identical(
        Run(STAGE_2, optimizer=make).train(0, 3).result(), Run({"precision": INT8}).train(0, 3).result()
    )
    started = Run(None, optimizer=make, wraps=False).train(0, 2)
    before = started.optimizer.state_dict()["state"]
    started.optimizer = distopt.wrap(started.model, started.optimizer, STAGE_2)
    torch.testing.assert_close(started.whole_state()["state"], before, rtol=0, atol=0)
    with pytest.raises(distopt.StrategyError, match="Say it in one place"):
        Run({"precision": {"state": "bf16"}}, optimizer=make)


@on_ranks(2)
def test_what_cannot_be_compact_is_refused_or_named_in_the_plan():
    for block, dtype, optimizer, message in [
        (INT8, torch.float32, torch.optim.RMSprop, "does not know RMSprop.*works as it is"),
        (PACKED, torch.bfloat16, torch.optim.RMSprop, "does not know RMSprop.*set this to true"),
        (PACKED, torch.float16, "sgd", "is fp16"),
        (INT8, torch.float64, "sgd", "is float64"),
    ]:
        with pytest.raises(distopt.StrategyError, match=message):
            Run({"precision": block}, dtype, optimizer)
    results = []
    for block in (INT8 | PACKED, {"master_weights": True}):
        torch.manual_seed(0)
        table = nn.Embedding(50, 3, sparse=True).bfloat16()
        optimizer = distopt.wrap(
            table, torch.optim.Adagrad(table.parameters()), STAGE_2 | {"precision": block}
        )
        assert ("keep fp32 state, as weight does" in str(optimizer.plan)) == ("state" in block)
        for _ in range(3):
            table(torch.tensor([rank(), 40])).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(bits(table))
    assert results[0] == results[1]


@on_ranks(2)
@pytest.mark.parametrize("state", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("by_argument", [False, True])
def test_the_sum_of_a_sparse_bf16_table_is_fp32_and_keeps_growing(state, by_argument):
    table, given = nn.Embedding(4, 3, sparse=True).bfloat16(), {"state": state}
    optimizer = distopt.wrap(
        table,
        optim.Adagrad(table.parameters(), initial_accumulator_value=256, **given if by_argument else {}),
        {} if by_argument else {"precision": given},
    )
    assert ("keep fp32 state, as weight does" in str(optimizer.plan)) == (state != "fp32")
    for _ in range(3):
        table(torch.tensor([1])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.state[table.weight]["sum"][:, 0].tolist() == [256, 259, 256, 256]


@on_ranks(2)
def test_the_classes_argument_is_named_in_the_plan_or_refused():
    make = functools.partial(optim.Adam, state="bf16")
    assert "stored as bf16, which changes the result" in str(Run({}, optimizer=make).optimizer.plan)
    with pytest.raises(distopt.StrategyError, match=r"is float64.*Leave that argument out"):
        Run({}, torch.float64, make)


@on_ranks(2)
@pytest.mark.parametrize("state", ["bf16", "int8"])
def test_complex_parameters_resume_and_export_with_their_step_count(state, tmp_path):
    def start():
        model = nn.ParameterList([torch.full((9, 11), 1 + 2j)])
        plain = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
        return model, distopt.wrap(model, plain, STAGE_2 | {"precision": {"state": state}})

    def train(model, optimizer):
        for _ in range(2):
            (model[0] * torch.arange(11)).abs().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model[0].tolist()

    first, second, third = start(), start(), start()
    train(*first)
    distopt.load(path := distopt.save(tmp_path, *first), *second)
    command("export", path, out := tmp_path / f"out{rank()}")
    for part, file in zip(third, ("model.pt", "optimizer.pt"), strict=True):
        part.load_state_dict(torch.load(out / file))
    assert train(*first) == train(*second) == train(*third)


@on_ranks(1)
def test_one_operator_may_write_to_two_views_of_a_state():
    each = Run({"precision": INT8}).train(0, 2)
    mean = each.optimizer.state[each.model["wide"]]["exp_avg"]
    torch._foreach_zero_([mean[0], mean[5]])
    assert (mean.count_nonzero(1) == 0).nonzero().flatten().tolist() == [0, 5]


class Codes(torch.Tensor):
    """State that looks like fp32 and holds bytes, as torchao's does."""

    def __new__(cls, codes):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes = codes
        return self

    def __tensor_flatten__(self):
        return ["codes"], None

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        assert func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default)
        return cls(args[0].codes.clone())


class EightBit(torch.optim.Optimizer):
    """Like those of torchao and bitsandbytes, it keeps fp32 state for small tensors."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            large, state = param.numel() >= 4096, self.state[param]
            if not state:
                zeros = torch.zeros_like(param)
                state["seen"] = Codes(zeros.byte()) if large else zeros
            param -= (state["seen"].codes if large else state["seen"]).add_(1)


@on_ranks(2)
def test_an_optimizers_own_8_bit_state_carries_over():
    model = nn.Linear(128, 64)
    plain = EightBit(model.parameters())
    plain.step()
    saved = copy.deepcopy(plain.state_dict()["param_groups"]), plain.state[model.bias]["seen"] + 4
    optimizer = distopt.wrap(model, plain, {})
    assert optimizer.state[model.weight]["seen"].codes.eq(1).all()
    as_bitsandbytes_saves = {1: {"__bnb_optimizer_quant_state__": {"seen": saved[1]}}}
    optimizer.load_state_dict({"state": as_bitsandbytes_saves, "param_groups": saved[0]})
    assert optimizer.state[model.bias]["seen"].eq(5).all()


@on_ranks(2)
def test_the_plan_says_that_it_leaves_out_the_state_of_an_unknown_optimizer():
    model = nn.Sequential(nn.Conv2d(6, 20, 3), nn.Linear(50, 30), nn.Linear(40, 20))
    plan = distopt.wrap(model, torch.optim.RMSprop(model.parameters()), STAGE_2).plan
    assert plan.state_bytes == (0, 0) and "Its own state is not in the figures above" in str(plan)
