"""Imports go one way. Those inside functions count too."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("kvpool_client", "kvpool_server")
    for path in (ROOT / package).rglob("*.py")
}
# Each part of the server, and the others that it may import. All may import the shared modules.
SERVER_PARTS = {
    "__main__": {"cli"},
    "cli": {"commands"},
    "commands": {"demo", "doctor", "master", "node", "replay", "route"},
    "demo": set(),
    "doctor": {"node"},
    "master": set(),
    "node": set(),
    "replay": {"master"},
    "route": set(),
}
ENGINE_SIDE = ("kvpool_client.vllm", "kvpool_client.ascend")
DEVICE_SIDE = ("kvpool_client._transfer.device", "kvpool_server.doctor.gpu")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                is_native = name == "kvpool_client._native"
                yield name if name in FILES or is_native else node.module


IMPORTS = {module: set(imports_of(path)) for module, path in FILES.items()}
EDGES = [(module, name) for module, names in IMPORTS.items() for name in names]


def is_in(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def server_part(module):
    package, part, *_ = [*module.split("."), ""]
    return part if package == "kvpool_server" and part in SERVER_PARTS else None


@pytest.mark.parametrize(
    ("package", "importers"),
    [
        ("kvpool_server", ["kvpool_server"]),
        ("kvpool_client.vllm", ["kvpool_client.vllm"]),
        ("kvpool_client.ascend", []),
        (DEVICE_SIDE[0], ["kvpool_client._transfer.manager", *DEVICE_SIDE, *ENGINE_SIDE]),
        ("torch", [*DEVICE_SIDE, *ENGINE_SIDE]),
        ("vllm", ["kvpool_client.vllm", "kvpool_client._plugin", "kvpool_server.demo.engine"]),
    ],
)
def test_a_package_has_only_its_own_importers(package, importers):
    assert [(a, b) for a, b in EDGES if is_in(b, package) and not is_in(a, *importers)] == []


def test_the_servers_parts_import_only_those_below_them():
    folders = {path.parent.name for path in ROOT.glob("kvpool_server/*/__init__.py")}
    assert folders <= SERVER_PARTS.keys()
    assert [
        (a, b)
        for a, b in EDGES
        if server_part(b) not in {None, server_part(a), *SERVER_PARTS.get(server_part(a), ())}
    ] == []


def test_there_is_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_the_agent_and_every_command_load_without_an_extra():
    script = "import sys, kvpool_server.cli as cli; cli.make_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"kvpool_client._agent.agent", "kvpool_server.master.daemon"}.issubset(loaded)
    assert not {"torch", "vllm", "mooncake", "aiohttp", "matplotlib"}.intersection(loaded)
