"""Tests that blocks move between real nodes, for a drain and for a hot prefix."""

import os
import threading
import time

import pytest
from support.blocks import count_hits, names, put_all
from support.pool import run_kvpool, wait_until

from kvpool_client import Agent

pytestmark = pytest.mark.slow


def blocks_by_node(master):
    return {node["name"]: node["blocks"] for node in master.status()["nodes"]}


def test_a_drained_node_can_be_killed_and_no_read_missed_meanwhile(cluster):
    master, keys = cluster.master(), names("key", 500)
    leaving = cluster.node(master)

    def drain(*flags):
        return run_kvpool("drain", leaving.name, *flags, "--master", master.address)

    with Agent(master.address, timeout_s=10) as agent:
        put_all(agent, keys)
        alone = drain()
        assert (alone.returncode, "500 blocks are left" in alone.stderr) == (1, True)
        assert drain("--undo").returncode == 0
        put_all(agent, ["after the undo"])

        staying, results = cluster.node(master), []
        draining = threading.Thread(target=lambda: results.append(drain().returncode))
        draining.start()
        while draining.is_alive():
            assert count_hits(agent, keys) == 500
        assert results == [0]
        put_all(agent, ["after the drain"])
        assert blocks_by_node(master) == {leaving.name: 0, staying.name: 502}
        assert "draining" in run_kvpool("status", "--master", master.address).stdout
        leaving.kill()
        assert count_hits(agent, keys) == 500
    assert drain().returncode == 2


def test_a_hot_prefix_is_copied_to_its_reader_and_the_copies_are_evicted_first(cluster, tmp_path):
    master, hot, cold = cluster.master(), names("hot", 40), names("cold", 40)
    far = cluster.node(master, "1MB")
    with Agent(master.address) as writer:
        put_all(writer, cold)
        put_all(writer, hot)
    near = cluster.node(master, "1MB", "--socket-dir", tmp_path / "near")
    with Agent(master.address, socket_dir=tmp_path / "near") as reader:
        assert count_hits(reader, cold) == 40
        wait_until(lambda: count_hits(reader, hot) and blocks_by_node(master)[near.name] == 40)
        far.freeze()
        assert count_hits(reader, hot) == 40
        far.thaw()

        wait_until(lambda: not master.status()["leased_blocks"])
        put_all(reader, names("new", 128))  # They fit only if the copies are evicted.
        assert reader.match_prefix(cold) == reader.match_prefix(hot) == 40
    assert master.status()["evictions"] == 0


def test_a_frozen_node_holds_up_no_call_to_another(cluster):
    master = cluster.master()
    healthy, here, there = cluster.node(master, "2MB"), names("here", 20), names("there", 20)
    with Agent(master.address, timeout_s=600, shared_memory=False) as agent:
        put_all(agent, here)
        frozen = cluster.node(master)
        put_all(agent, there)
        assert blocks_by_node(master) == {healthy.name: 20, frozen.name: 20}
        frozen.freeze()
        stuck = threading.Thread(target=count_hits, args=(agent, there))
        stuck.start()
        time.sleep(0.1)
        assert count_hits(agent, here) == 20
        wait_until(lambda: not any(agent.exists(there)))
        put_all(agent, names("more", 20))
        assert stuck.is_alive()
        frozen.thaw()
        stuck.join()
        wait_until(lambda: count_hits(agent, there) == 20)


def test_a_node_binds_to_a_numa_node(cluster):
    if not os.path.exists("/sys/devices/system/node/node0"):
        pytest.skip("this kernel has no NUMA support")
    pool = cluster.serve("4MB", "--numa-node", "0")
    with open(f"/proc/{pool.process.pid}/numa_maps") as maps:
        (segment,) = [line for line in maps if "memfd:kvpool" in line]
    assert " N0=" in segment
    with Agent(pool.address) as agent:
        assert agent._master.local_nodes[0].HasField("numa_node")
    ran = run_kvpool("node", "--master", pool.address, "--numa-node", "999")
    assert (ran.returncode, "NUMA nodes, [0" in ran.stderr) == (2, True)
