"""Tests agents and commands against real nodes that are unreachable, slow or lost."""

import itertools
import json
import threading
import time
from unittest import mock

import pytest
from support.blocks import count_hits, names, put_all
from support.node_link import NodeLink
from support.pool import read_samples, run_kvpool, wait_until

from kvpool_client import Agent, PutOutcome
from kvpool_client._agent import agent as agent_module

pytestmark = pytest.mark.slow

MIB = 1 << 20
_numbers = itertools.count()


@pytest.fixture
def link():
    link = NodeLink()
    yield link
    link.close()


def row_of(master, node):
    return next(row for row in master.status()["nodes"] if row["name"] == node.name)


def stores(agent, size=10_000, count=4):
    outcomes = agent.put(names(next(_numbers), count), [bytes(size)] * count)
    return set(outcomes) == {PutOutcome.STORED}


def test_puts_avoid_an_unreachable_node_until_a_probe_reaches_it(cluster, link):
    master = cluster.master()
    cluster.node(master, "16MB")
    sick = cluster.node(master, "64MB", *link.flags)  # It is the emptiest.
    with Agent(master.address, timeout_s=0.5, shared_memory=False) as agent:
        put_all(agent, ["earlier"])
        link.is_passing.clear()
        assert not stores(agent)
        assert all(stores(agent) for _ in range(20))
        request = agent._request(["earlier"])
        request.locate.SetInParent()
        assert not agent._ask(request).nodes  # So a get misses without waiting.

        wait_until(lambda: row_of(master, sick)["state"] == "unreachable")
        assert read_samples(master.metrics_text())["kvpool_node_state", sick.name, "unreachable"]
        assert "unreachable for 1 client" in run_kvpool("status", "--master", master.address).stdout

        link.is_passing.set()
        wait_until(lambda: count_hits(agent, ["earlier"]) == 1)
        wait_until(lambda: row_of(master, sick)["state"] == "up")
        blocks = row_of(master, sick)["blocks"]
        wait_until(lambda: stores(agent) and row_of(master, sick)["blocks"] > blocks)


def test_puts_avoid_a_slow_node_whose_blocks_still_hit(cluster, link):
    master = cluster.master()
    cluster.node(master, "64MB")
    sick = cluster.node(master, "1GB", *link.flags)
    link.bytes_per_s = 4e6
    with Agent(master.address, shared_memory=False) as agent:
        put_all(agent, ["earlier"])
        wait_until(lambda: stores(agent, MIB) and row_of(master, sick)["state"] == "slow")
        blocks = row_of(master, sick)["blocks"]
        assert all(stores(agent, MIB) for _ in range(20))
        assert row_of(master, sick)["blocks"] == blocks
        assert count_hits(agent, ["earlier"]) == 1

        link.bytes_per_s = None
        wait_until(lambda: row_of(master, sick)["state"] == "up", 60)


def test_a_put_that_makes_progress_outlasts_its_reservation_and_the_timeout(cluster, link):
    master = cluster.master()
    cluster.node(master, "64MB", *link.flags)
    link.bytes_per_s = 6e6
    with (
        mock.patch.object(agent_module, "SLOWEST_BYTES_PER_S", 1e12),  # So it lasts for 3 s.
        Agent(master.address, timeout_s=1, shared_memory=False) as agent,
    ):
        assert stores(agent, 2 * MIB, count=12)


def test_a_small_get_does_not_wait_for_a_large_one(cluster, link):
    master, large = cluster.master(), names("large", 40)
    cluster.node(master, "64MB", *link.flags)
    with Agent(master.address, timeout_s=20, shared_memory=False) as agent:
        put_all(agent, large, MIB)
        put_all(agent, ["small"])
        link.bytes_per_s = 1e6  # Each task of the large get now takes seconds.
        reader = threading.Thread(target=count_hits, args=(agent, large, MIB))
        reader.start()
        time.sleep(0.3)
        (route,) = agent._transfers.transports.routes()
        route.link.take_usage(False, 0)
        with mock.patch.object(agent._upkeep._prober, "tick"):
            assert count_hits(agent, ["small"]) == 1
            _, moved_bytes, _ = route.link.take_usage(False, 0)
        assert moved_bytes < MIB  # No task of the large get has ended meanwhile.
        link.bytes_per_s = None
        reader.join()


def test_a_killed_node_stays_lost_through_a_new_master_until_it_is_back_or_forgotten(
    cluster, tmp_path
):
    master = cluster.master()
    cluster.node(master)
    stopped = cluster.node(master, "1MB", "--node-name", "stopped")
    disk_flags = ("--disk", tmp_path / "disk", "--disk-size", "1MB")
    killed = cluster.node(master, "1MB", *disk_flags)

    def lost_names():
        status = master.status()
        return [row["name"] for row in status["nodes"] + status["disks"] if row["state"] == "lost"]

    def run(*arguments):
        return run_kvpool(*arguments, "--master", master.address)

    stopped.stop()
    killed.kill()
    wait_until(lambda: lost_names() == [killed.name] * 2)
    samples = read_samples(master.metrics_text())
    assert (
        samples["kvpool_node_up", killed.name] == samples["kvpool_node_disk_up", killed.name] == 0
    )
    assert samples["kvpool_node_disk_state", killed.name, "lost"] == 1
    assert ("kvpool_node_up", "stopped") not in samples
    doctor = run("doctor", "--json")
    assert doctor.returncode == 1
    assert json.dumps(json.loads(doctor.stdout)).count("it is lost") == 2
    assert "is lost" in run("drain", killed.name).stderr

    master.kill()
    master.start()
    wait_until(lambda: lost_names() == [killed.name] * 2)
    killed.start()
    wait_until(lambda: not lost_names())

    killed.kill()
    wait_until(lost_names)
    assert run("forget", killed.name).returncode == 0
    assert not lost_names()
    assert run("forget", killed.name).returncode == 2
