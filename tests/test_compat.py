"""On a torch that lacks a private name, `wrap` says so before it changes anything."""

import ast
import pkgutil
import re

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt._compat import names
from tests.launch.commands import ROOT, python
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import bits, build
from tests.split import layouts

# distopt tries these before it relies on them, or has another way without them.
PROBED = {"_ExcludeDispatchKeyGuard", "_dispatch_get_all_op_names", "_dispatch_keys", "_swap_data_ptr_"}
PROBED |= {"_opname", "_register_atexit", "_shutdown", "_timeout", "_fsdp_param_groups"}
# Only an instance has these, and wrap() fails on them while it still only looks, or does not use them.
OF_INSTANCES = {"_buffers", "_modules", "_c", "_type", "_scale", "_schema", "_op_dk", "_StorageInfo"}
OF_INSTANCES |= {"_parameters", "_opt_called", "_wrapped_by_lr_sched", "_mark_step_if_lazy"}
OF_INSTANCES |= {"_spec", "_stages"}


def test_each_private_name_in_use_is_checked():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "distopt/_compat").glob("*.py")]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    used = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and re.match("_[^_]", node.attr)
        and ast.unparse(node.value) != "self"
    }
    inline = [ast.unparse(n) for n in nodes if isinstance(n, ast.Call) and "require_" in ast.unparse(n.func)]
    checked = set(re.findall(r"\w+", " ".join([*names.AT_IMPORT, *names.IN_USE, *inline])))
    assert used - checked == PROBED | OF_INSTANCES


def refused(model, name):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(distopt.DistoptError, match=rf"needs .*{name}.*Install a torch from 2\.9"):
        distopt.wrap(model, optimizer, "fast")
    assert type(optimizer.step).__name__ == "method"


@on_ranks(2)
@pytest.mark.parametrize(
    "name", [name for name in names.IN_USE if "c10d:_" in name and "." not in name[-15:]]
)
def test_the_model_stays_as_it_was(name):
    owner, _, member = name.partition(":")
    model = build(seed=rank())
    before = bits(model), [param.data_ptr() for param in model.parameters()]
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(pkgutil.resolve_name(owner), member)
        refused(model, member)
    assert (bits(model), [param.data_ptr() for param in model.parameters()]) == before


@on_ranks(2)
def test_so_are_the_members_of_ddp_and_fsdp():
    ddp, sharded = DistributedDataParallel(build()), build(layouts.Model)
    del ddp._has_rebuilt_buckets
    refused(ddp, "DistributedDataParallel._has_rebuilt_buckets")
    layouts.fsdp(sharded, layouts.mesh(world()))
    del sharded._get_fsdp_state()._fsdp_param_group.all_reduce_grads
    refused(sharded, "FSDPParamGroup.all_reduce_grads")


@pytest.mark.slow
def test_so_are_those_that_the_import_needs():
    script = "import torch, distopt; del torch._C._storage_Use_Count, torch._foreach_neg; distopt.wrap"
    assert "needs torch._foreach_neg, torch._C._storage_Use_Count, which" in python("-c", script, expect=1)


def test_the_workflow_runs_the_oldest_and_the_newest_torch():
    workflow = (ROOT / ".github/workflows/ci.yml").read_text(encoding="utf-8")
    assert re.findall(r'"(2\.\d+)\.\d+"', workflow) == [names.OLDEST, names.NEWEST]
    assert f'"torch>={names.OLDEST}"' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")
