"""The fixtures that all tests share, and the rules for which tests run and in what order."""

import json
import os
import re
import sys
import uuid
from pathlib import Path

import pytest

# The tests start Python hundreds of times. Some hosts turn the bytecode cache off, and each start
# would then compile kvpool again, and often an unpacked vLLM too.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

pytest.register_assert_rewrite("support")

from support.pool import Cluster

from kvpool_client import Agent
from kvpool_client._common.config.sources import environment_without_settings
from kvpool_server.cli import main

os.environ.update(
    GRPC_VERBOSITY="NONE",
    MC_LOG_LEVEL="WARNING",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
for name in os.environ.keys() - environment_without_settings().keys():
    del os.environ[name]

TESTS = Path(__file__).parent
# Every test in these folders counts as slow, since it takes half a minute to import vLLM and torch.
SLOW_FOLDERS = (TESTS / "client/vllm", TESTS / "client/transfer/device", TESTS / "client/sglang")
# A parallel run starts these first, so that it does not end with one of them running by itself.
LONGEST_FIRST = (
    TESTS / "system/test_official_vllm.py",
    TESTS / "system/test_real_sglang.py",
    TESTS / "system/test_sglang_backend.py",
    TESTS / "client/transfer/test_device_native.py",
    TESTS / "native/test_native.py",
    TESTS / "project/test_install.py",
    TESTS / "client/transfer/device",
    TESTS / "client/transfer/ascend",
    TESTS / "client/vllm",
    TESTS / "deploy",
    TESTS / "system",
)
_MARKS_THE_MODULE_SLOW = re.compile(r"^pytestmark = .*\bpytest\.mark\.slow\b", re.MULTILINE)


def _is_in_slow_folder(path):
    return any(path.is_relative_to(folder) for folder in SLOW_FOLDERS)


def _start_order(item):
    for position, path in enumerate(LONGEST_FIRST):
        if item.path.is_relative_to(path):
            return position
    return len(LONGEST_FIRST)


def pytest_ignore_collect(collection_path, config):
    """Keeps the quick run from importing the folders and modules that hold only slow tests."""
    if config.getoption("markexpr") != "not slow":
        return None
    if _is_in_slow_folder(collection_path):
        return True
    is_test_module = collection_path.match("test_*.py")
    if is_test_module and _MARKS_THE_MODULE_SLOW.search(collection_path.read_text("utf-8")):
        return True
    return None  # False would overrule --ignore.


@pytest.hookimpl(tryfirst=True)  # Before -m selects by marker.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if _is_in_slow_folder(item.path):
            item.add_marker(pytest.mark.slow)
    if hasattr(config, "workerinput"):  # This is a worker of pytest-xdist.
        items.sort(key=_start_order)


@pytest.fixture
def cluster(tmp_path):
    """Starts daemons for one test, and kills them afterwards."""
    cluster = Cluster(tmp_path / "sockets")
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    """A shared master and node, for tests that use their own namespace and inject no fault."""
    cluster = Cluster(tmp_path_factory.mktemp("sockets"))
    yield cluster.serve("1GB")
    cluster.close()


@pytest.fixture
def config_check(capsys):
    """Runs `kvpool config check --json` with more arguments, and returns its document."""

    def check(*arguments):
        assert main(["config", "check", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return check


@pytest.fixture
def refusal(capsys):
    """Runs a command that must be refused as a user's mistake, and returns its error message."""

    def run(*arguments):
        assert main([*map(str, arguments)]) == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def wait_out_a_slow_host(monkeypatch):
    """Gives clients a long timeout, so that a busy host does not fail the test."""
    monkeypatch.setenv("KVPOOL_TIMEOUT_S", "20")


@pytest.fixture
def namespace():
    """A namespace name that no other test uses."""
    return uuid.uuid4().hex


@pytest.fixture(params=["shm", "tcp"])
def agent(request, pool, namespace):
    """An agent of the shared pool. The test runs once over shared memory and once over TCP."""
    with Agent(pool.address, namespace, 10, shared_memory=request.param == "shm") as agent:
        yield agent
