"""The layers that docs/architecture.md describes are those of the code."""

import ast
import dataclasses
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import distopt.runtime
from distopt.meta import STAGES
from distopt.plan import Policy
from tests.launch.commands import ROOT

SOURCE = ROOT / "distopt"
RUNTIME = ["core", "shard", "buckets", "grads", "setup", "step", "backward", "state", "engine"]


def nodes(folder, *kinds):
    for path in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, kinds):
                yield path.relative_to(folder), node


def imports(folder):
    """Each importing file, with the full name of what it imports."""
    for path, node in nodes(folder, ast.Import, ast.ImportFrom):
        for alias in node.names:
            yield path, f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name


def test_the_rest_of_distopt_uses_only_the_names_that_the_runtime_exports():
    used = {
        name.removeprefix("distopt.runtime.")
        for path, name in imports(SOURCE)
        if path.parts[0] != "runtime"
        and path.parent != Path("meta/buckets")
        and name.startswith("distopt.runtime")
    }
    assert used == set(distopt.runtime.__all__)


def test_the_buckets_of_stages_build_on_the_first_packages_of_the_runtime():
    names = [name for _, name in imports(SOURCE / "meta/buckets") if name.startswith("distopt.runtime")]
    assert {name.split(".")[2] for name in names} == {"core", "buckets"}


def test_a_package_of_the_runtime_imports_only_those_before_it():
    for path, name in imports(SOURCE / "runtime"):
        if name.startswith("distopt.runtime.") and str(path) != "__init__.py":
            importer = path.parts[0].removesuffix(".py")
            assert RUNTIME.index(name.split(".")[2]) <= RUNTIME.index(importer), f"{path} imports {name}"


@pytest.mark.parametrize("package", ["runtime", "transport", "plan", "checkpoint"])
def test_it_names_no_stage(package):
    modules = tuple(f"{stage.__module__}." for stage in STAGES)
    assert [(path, name) for path, name in imports(SOURCE / package) if name.startswith(modules)] == []
    keys = {stage.key for stage in STAGES}
    for path, comparison in nodes(SOURCE / package, ast.Compare):
        texts = {node.value for node in ast.walk(comparison) if isinstance(node, ast.Constant)}
        assert not texts & keys, f"{path}:{comparison.lineno} asks for a stage"


def flags_in(policy):
    """Whatever is a bare value, and not an object with behaviour."""
    values = {field.name: getattr(policy, field.name) for field in dataclasses.fields(policy)}
    parts = {name: value if type(value) is tuple else (value,) for name, value in values.items()}
    return [name for name, own in parts.items() if any(type(one).__module__ == "builtins" for one in own)]


def test_the_policy_is_frozen_and_has_no_flag():
    policy = Policy.plain(2)
    assert flags_in(policy) == []
    assert flags_in(dataclasses.replace(policy, weights=True, residences=(0, 1))) == ["residences", "weights"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.weights = None


# The parts of the policy that each package may read. What one step needs beyond those is in its buckets.
READS = {
    "core": {"ownership", "split", "schedule", "accumulations"},
    "buckets": set(),
    "grads": {"accumulations", "consumed_by"},
    "setup": {"ownership", "split", "schedule", "columns", "in_parts"},
    "step": set(),
    "backward": {"gradients"},
    "state": set(),
}


@pytest.mark.parametrize("package", READS)
def test_a_package_reads_only_its_parts_of_the_policy(package):
    attributes = (node for _, node in nodes(SOURCE / "runtime" / package, ast.Attribute))
    assert {node.attr for node in attributes if ast.unparse(node.value).endswith("policy")} == READS[package]


# Words that only a flag for a stage would bring into a name. `clip` and `sharded` are also the runtime's own.
STAGE_WORDS = re.compile(
    r"monitor|offload|compress\w|coded_|expert|local_sgd|(^|_)ema|lars|spike|nonfinite_|loss_scaled|max_value_"
)


def names_in(source):
    fields = {
        ast.Name: "id",
        ast.Attribute: "attr",
        ast.arg: "arg",
        ast.FunctionDef: "name",
        ast.ClassDef: "name",
    }
    tree = ast.parse(source)
    return {getattr(node, fields[type(node)]).lower() for node in ast.walk(tree) if type(node) in fields}


@pytest.mark.parametrize("package", ["runtime", "plan"])
def test_no_name_in_it_stands_for_a_stage(package):
    assert STAGE_WORDS.search(*names_in("context.policy.monitored") - {"context", "policy"})
    for path in (SOURCE / package).rglob("*.py"):
        found = set(filter(STAGE_WORDS.search, names_in(path.read_text(encoding="utf-8"))))
        # That is how a spread is explained to users.
        assert found <= ({"experts"} if path.name == "spread.py" else set()), path


def test_a_stage_can_be_one_file():
    knowing = [path for path in SOURCE.rglob("*.py") if "spike" in path.read_text(encoding="utf-8").lower()]
    assert knowing == [SOURCE / "meta/skip_spikes.py"]


def test_one_place_reads_the_stack():
    reads = re.compile(r"currentframe|_getframe|f_back|inspect\.stack|extract_stack")
    found = [path for path in SOURCE.rglob("*.py") if reads.search(path.read_text(encoding="utf-8"))]
    assert found == [SOURCE / "_compat/checkpoint.py"]


ASKS = re.compile(
    r"\.is_c(pu|uda)\b|device\.type (==|!=|in) |\.threaded|has_thread\(|hardware\.on_cpu|backend [=!]= "
    r"|fresh_is_cheap|over_a_link"
)


def test_the_map_lists_every_branch_on_the_device_or_the_back_end():
    files = {path.relative_to(SOURCE).as_posix(): path.read_text("utf-8") for path in SOURCE.rglob("*.py")}
    own = ("transport/", "kernels/", "runtime/core/worker.py", "cli/", "demo/")
    found = {name for name, text in files.items() if ASKS.search(text) and not name.startswith(own)}
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = re.search(r"\| What differs .*?\n\n", text, re.DOTALL)[0]
    assert found == set(re.findall(r"`([\w/]+\.py)`", table))


def test_the_map_names_real_classes_and_methods():
    members = {
        node.name: {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
        for _, node in nodes(SOURCE, ast.ClassDef)
    }
    members["Bits"] = members["Steps"] = set()  # Aliases of types.
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"`((?:[A-Z]+[a-z]+)+)(?:\.([a-z_]+))?`", text)
    assert len(named) > 20
    for cls, method in named:
        assert cls in members and method in {"", *members[cls]}, f"{cls}.{method}"


def test_no_modules_import_each_other_in_a_circle():
    """That includes the imports in functions, those by `import_module`, and those for types."""

    def is_module(name):
        path = ROOT / name.replace(".", "/")
        return path.is_dir() or path.with_suffix(".py").exists()

    graph = {}
    for path in SOURCE.rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        names = graph[module.removesuffix(".__init__")] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                files = {f"{node.module}.{alias.name}" for alias in node.names}
                files = {name for name in files if is_module(name)}
                names |= files or {node.module}
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "import_module":
                names.add(getattr(node.args[0], "value", None))
    TopologicalSorter(graph).prepare()
