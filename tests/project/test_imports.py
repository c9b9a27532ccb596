"""Imports go one way, between small folders of modules that each say what they are."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = [
    path
    for package in ("kvpool_client", "kvpool_server")
    for path in (ROOT / package).rglob("*")
    if path.is_file() and path.suffix not in (".pyc", ".so")
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in SOURCES if path.suffix in (".py", ".pyi")}
TREES = {name: ast.parse(path.read_text()) for name, path in FILES.items() if "_pb2" not in name}

# Each package's layers, from the bottom up. A member may import only members of lower layers.
LAYERS = {
    "kvpool_client": [
        "_native _proto",
        "_common",
        "_memory",
        "_transfer",
        "_agent",
        "_engine",
        "_vllm_compat",
        "_plugin",
        "ascend lmcache sglang vllm",
    ],
    "kvpool_client._common": ["errors", "protocol system", "config transfer_engine", "rpc"],
    "kvpool_client._transfer": [
        "threads traffic troubles",
        "transports",
        "handle",
        "device",
        "manager",
    ],
    "kvpool_client.sglang": [
        "_hit_rule _options _pages _patches _settings _version",
        "_model",
        "_namespaces",
        "_store",
        "_requests _retention",
        "_storage",
    ],
    "kvpool_client.vllm": [
        "_logs _metadata _options _parallel _requests _stats",
        "_cache_groups",
        "_namespace",
        "_encoder _events _worker",
        "_scheduler",
        "_connector",
        "_recompute",
        "_fallback",
    ],
    "kvpool_server": [
        "listening logs pages process reachability sizes validation",
        "demo master node route",
        "doctor replay",
        "capture plan",
        "commands",
        "cli",
        "__main__",
    ],
    "kvpool_server.master": [
        "_table",
        "checks",
        "admin",
        "cluster",
        "observe",
        "control",
        "requests",
        "core",
        "status",
        "leader",
        "api",
        "daemon",
    ],
    "kvpool_server.route": [
        "apis errors hashes pool_client prefixes",
        "policy resumable",
        "bodies",
        "engines",
        "metrics tokenizer",
        "locality",
        "selector",
        "relay",
        "server",
    ],
    "kvpool_server.node": [
        "naming numa probes storage",
        "serving",
        "endpoints name_follower session",
        "daemon",
    ],
}
NATIVE_MASTER_LAYERS = ["index", "space", "eviction", "tier", "observe", "policy", "table.h"]
NATIVE_MASTER_LAYERS += ["policy_bindings.h", "module.cpp"]

ENGINE_SIDE = ("kvpool_client.vllm", "kvpool_client.ascend", "kvpool_client.sglang")
DEVICE_SIDE = ("kvpool_client._transfer.device", "kvpool_server.doctor.gpu")
BACKPORTS = "kvpool_client._vllm_compat.backports"
VLLM_SIDE = ("kvpool_client.vllm", "kvpool_client._vllm_compat", "kvpool_client._plugin")


def imports_of(module):
    """Those inside functions count too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else node.module


IMPORTS = {module: set(imports_of(module)) for module in TREES}
EDGES = [(module, name) for module, names in IMPORTS.items() for name in names]


def is_in(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def member_of(package, module):
    """The name of the package's module or folder that holds this module, if any does."""
    if module.startswith(f"{package}."):
        return module.removeprefix(f"{package}.").partition(".")[0]
    return None


@pytest.mark.parametrize("package", LAYERS)
def test_a_layer_imports_only_the_layers_below_it(package):
    height = {
        name: number for number, layer in enumerate(LAYERS[package]) for name in layer.split()
    }
    assert {member_of(package, module) for module in FILES} - {None} == height.keys()
    upward = []
    for importer, imported in EDGES:
        source, target = member_of(package, importer), member_of(package, imported)
        if source and target and source != target and height[target] >= height[source]:
            upward.append((importer, imported))
    assert upward == []


def test_the_masters_native_code_includes_only_the_layers_below_it():
    folder, upward = ROOT / "kvpool_server/master/native", []
    for path in (path for path in SOURCES if path.is_relative_to(folder)):
        own = NATIVE_MASTER_LAYERS.index(path.relative_to(folder).parts[0])
        for name in re.findall(r'#include "(.*)"', path.read_text()):
            header = ROOT / name if (ROOT / name).exists() else (path.parent / name).resolve()
            if header.is_relative_to(folder):
                layer = NATIVE_MASTER_LAYERS.index(header.relative_to(folder).parts[0])
                upward += [(path.name, name)] if layer > own else []
    assert upward == []


@pytest.mark.parametrize(
    ("package", "importers"),
    [
        ("kvpool_server", ["kvpool_server"]),
        ("kvpool_client.vllm", ["kvpool_client.vllm"]),
        ("kvpool_client.ascend", []),
        ("kvpool_client.sglang", ["kvpool_client.sglang"]),
        ("sglang", ["kvpool_client.sglang"]),
        (DEVICE_SIDE[0], ["kvpool_client._transfer.manager", *DEVICE_SIDE, *ENGINE_SIDE]),
        ("torch", [*DEVICE_SIDE, *ENGINE_SIDE, "kvpool_client._engine.fingerprint", BACKPORTS]),
        ("vllm", [*VLLM_SIDE, "kvpool_server.demo.engine"]),
    ],
)
def test_a_package_has_only_its_own_importers(package, importers):
    assert [(a, b) for a, b in EDGES if is_in(b, package) and not is_in(a, *importers)] == []


def test_the_server_imports_only_the_clients_shared_layer():
    """The doctor is the exception, since it checks a pool by acting as a client."""
    shared = ("kvpool_client._common", "kvpool_client._proto")
    assert [
        (a, b)
        for a, b in EDGES
        if is_in(a, "kvpool_server") and not is_in(a, "kvpool_server.doctor")
        if is_in(b, "kvpool_client") and not is_in(b, *shared)
    ] == []


def test_the_doctor_and_replay_each_use_only_their_own_daemon():
    daemons = [f"kvpool_server.{name}" for name in ("demo", "master", "node", "route")]
    for user, own in (("doctor", "node"), ("replay", "master"), ("plan", "master")):
        used = {b for a, b in EDGES if is_in(a, f"kvpool_server.{user}") and is_in(b, *daemons)}
        assert {member_of("kvpool_server", module) for module in used} == {own}


def test_there_is_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_the_agent_and_every_command_load_without_an_extra():
    script = "import sys, kvpool_server.cli as cli; cli.make_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"kvpool_client._agent.agent", "kvpool_server.master.daemon"}.issubset(loaded)
    assert not {"torch", "vllm", "mooncake", "aiohttp", "matplotlib"}.intersection(loaded)


def test_the_plugin_loads_without_torch_or_vllm():
    script = "import sys, kvpool_client._plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "vllm", "kvpool_client.vllm"}.intersection(loaded)


def test_no_folder_has_more_than_15_files():
    sizes = Counter(os.path.relpath(path.parent, ROOT) for path in SOURCES)
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def classes():
    for module, tree in TREES.items():
        yield from ((module, node) for node in ast.walk(tree) if isinstance(node, ast.ClassDef))


def test_no_class_name_is_used_twice():
    counts = Counter(node.name.lstrip("_") for _, node in classes())
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_module_and_class_says_what_it_is():
    nodes = [*TREES.items(), *((f"{module}.{node.name}", node) for module, node in classes())]
    assert [name for name, node in nodes if not ast.get_docstring(node)] == []
