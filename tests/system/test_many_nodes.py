"""Tests that an agent's threads and descriptors do not grow with the number of nodes."""

import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from support import many_nodes
from support.blocks import count_hits, names, put_all
from support.pool import Cluster, wait_until

from kvpool_client import Agent

pytestmark = [pytest.mark.slow, pytest.mark.alone]

NODES = 100
BLOCK_BYTES = 300_000


@pytest.fixture(scope="module")
def master(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("sockets"))) as cluster:
        master = cluster.master()
        flags = ["--master", master.address, "--segment-size", "1MB"]
        command = [sys.executable, many_nodes.__file__, str(NODES), *flags]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        with subprocess.Popen([*command, "--socket-dir", cluster.socket_dir], **options):
            wait_until(lambda: sum(node["up"] for node in master.status()["nodes"]) == NODES, 120)
            yield master


def thread_ids():
    return set(os.listdir("/proc/self/task"))


def belongs_to_grpc(thread_id):
    with contextlib.suppress(OSError):
        name = Path(f"/proc/self/task/{thread_id}/comm").read_text()
        return name.startswith(("grpc", "event_engine", "lifeguard"))
    return True  # It has ended.


def descriptor_count():
    return len(os.listdir("/proc/self/fd"))


@contextlib.contextmanager
def descriptor_limit(count):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def fill(agent):
    """Three blocks fill a node, so nearly every node gets some."""
    keys = names("block", 3 * NODES - 6)
    put_all(agent, keys, BLOCK_BYTES)
    assert count_hits(agent, keys, BLOCK_BYTES) == len(keys)


@pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "tcp"])
def test_an_agent_of_100_nodes_has_few_threads_and_descriptors(master, namespace, shared_memory):
    threads_before, descriptors_before = thread_ids(), descriptor_count()
    limit = max(128, 2 * descriptors_before)
    with (
        descriptor_limit(limit),
        Agent(master.address, namespace, 20, shared_memory=shared_memory) as agent,
    ):
        fill(agent)
        assert len(agent.paths) >= NODES - 2
        own_threads = [x for x in thread_ids() - threads_before if not belongs_to_grpc(x)]
        assert 0 < len(own_threads) <= 16
        assert descriptor_count() - descriptors_before <= limit // 4 + 16
    wait_until(lambda: not thread_ids().intersection(own_threads))


def test_idle_connections_are_closed_and_opened_again_when_needed(master, namespace):
    with Agent(master.address, namespace, 20, shared_memory=False) as agent:
        agent.exists(["a"])
        unused = descriptor_count()
        fill(agent)
        assert unused + NODES <= descriptor_count() <= unused + 256
        wait_until(lambda: agent._transfers.prune(idle_s=0.1) or not agent.paths)
        assert descriptor_count() <= unused + 2
        assert count_hits(agent, names("block", 10), BLOCK_BYTES) == 10
