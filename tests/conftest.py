import json
import os
import uuid

import pytest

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


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path / "sockets")
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    """For tests that keep to a namespace of their own, and do the pool no harm."""
    cluster = Cluster(tmp_path_factory.mktemp("sockets"))
    yield cluster.serve("1GB")
    cluster.close()


@pytest.fixture
def config_check(capsys):
    def check(*arguments):
        assert main(["config", "check", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return check


@pytest.fixture
def refusal(capsys):
    """The error of a command that a user got wrong."""

    def run(*arguments):
        assert main([*map(str, arguments)]) == 2
        return capsys.readouterr().err

    return run


@pytest.fixture
def wait_out_a_slow_host(monkeypatch):
    monkeypatch.setenv("KVPOOL_TIMEOUT_S", "20")


@pytest.fixture
def namespace():
    return uuid.uuid4().hex


@pytest.fixture(params=["shm", "tcp"])
def agent(request, pool, namespace):
    with Agent(pool.address, namespace, 10, shared_memory=request.param == "shm") as agent:
        yield agent
