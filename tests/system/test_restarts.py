"""Tests that cached blocks survive restarts of masters and nodes, and that purged ones do not."""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.blocks import count_hits, names, put_all
from support.etcd import EtcdServer
from support.pool import read_samples, run_kvpool, wait_until

from kvpool_client import Agent, PoolUnavailable

pytestmark = pytest.mark.slow


@pytest.fixture
def tmpfs():
    folder = tempfile.mkdtemp(dir="/dev/shm")
    yield Path(folder)
    shutil.rmtree(folder)


def wait_until_all_hit(agent, keys):
    def all_hit():
        with contextlib.suppress(PoolUnavailable):
            return count_hits(agent, keys) == len(keys)

    wait_until(all_hit)


def test_a_restarted_master_has_every_block_and_counts_each_once(cluster):
    master, old_keys, new_keys = cluster.master(), names("old", 1000), names("new", 200)
    for _ in range(2):
        cluster.node(master, "8MB")
    with Agent(master.address) as old:
        put_all(old, old_keys)
        master.wait_until_logged()
        before = master.status()
        master.kill()
        time.sleep(2.5)  # Longer than a lease.
        master.start()
        with Agent(master.address) as new:
            put_all(new, new_keys)
            for agent in (old, new):
                wait_until_all_hit(agent, old_keys + new_keys)
    samples = read_samples(master.metrics_text())
    assert samples["kvpool_blocks",] == 1200
    assert samples["kvpool_recovered_blocks_total",] == 1000
    assert samples["kvpool_used_bytes",] == before["used_bytes"] * 1.2
    assert samples["kvpool_capacity_bytes",] == before["capacity_bytes"]


def test_a_purge_holds_though_its_node_was_frozen_at_the_time(cluster):
    master, keys = cluster.master(), names("key", 20)
    frozen = cluster.node(master)
    with Agent(master.address, "gone") as gone, Agent(master.address, "some") as some:
        for agent in (gone, some):
            put_all(agent, keys)
        cluster.node(master)
        frozen.freeze()
        for what in (["gone"], ["some", "--key", *keys[:5]]):
            ran = run_kvpool("purge", *what, "--master", master.address)
            assert ran.returncode == 1
            assert frozen.name in ran.stderr
        master.kill()
        frozen.thaw()
        master.start()
        wait_until_all_hit(some, keys[5:])
        assert count_hits(gone, keys) == count_hits(some, keys[:5]) == 0
        assert master.status()["blocks"] == 15
        put_all(gone, keys)


def test_a_tenant_that_has_left_can_be_purged_after_everything_has_restarted(cluster, tmpfs):
    pool, keys = cluster.serve("1MB", "--segment-dir", tmpfs), names("key", 3)
    with Agent(pool.address, tenant_id="trial") as agent:
        put_all(agent, keys)
    pool.stop()
    pool.start()
    assert pool.status()["blocks"] == 3
    assert run_kvpool("purge", "tenant_id=trial", "--master", pool.address).returncode == 0
    assert pool.status()["blocks"] == 0


def test_purge_names_a_namespace_in_three_ways(cluster):
    pool, keys = cluster.serve(), names("key", 3)
    with Agent(pool.address, "a=b") as agent:
        (namespace,) = pool.status()["namespaces"]
        for name in ("a=b", "name=a=b", namespace["id"][:8]):
            put_all(agent, keys)
            assert run_kvpool("purge", name, "--master", pool.address).returncode == 0
            assert count_hits(agent, keys) == 0
    ran = run_kvpool("purge", "typo", "--master", pool.address)
    assert (ran.returncode, "kvpool status" in ran.stderr) == (2, True)


def test_a_standby_takes_over_from_a_dead_leader_and_from_a_frozen_one(cluster, tmp_path):
    etcd, keys = EtcdServer(tmp_path / "etcd"), names("key", 100)
    try:
        first = cluster.master("--etcd", etcd.address)

        def leads(master):
            return read_samples(master.metrics_text())["kvpool_leader",]

        wait_until(lambda: leads(first))
        second = cluster.master("--etcd", etcd.address)
        both = SimpleNamespace(address=f"{second.address},{first.address}")
        cluster.node(both)
        with Agent(both.address) as agent:
            put_all(agent, keys)
            assert not leads(second)
            with pytest.raises(PoolUnavailable, match="standby"):
                second.status()
            first.wait_until_logged()

            first.kill()
            wait_until_all_hit(agent, keys)
            first.start()

            second.freeze()
            wait_until_all_hit(agent, keys)
            second.thaw()
            assert (leads(first), leads(second)) == (1, 0)

            etcd.kill()
            wait_until(lambda: not leads(first))
            etcd.start()
            wait_until_all_hit(agent, keys)
    finally:
        etcd.kill()


def test_five_restarts_keep_the_blocks_and_leak_no_memory(cluster, tmpfs):
    master, keys = cluster.master(), []
    node = cluster.node(master, "32MB", "--segment-dir", tmpfs)

    def mappings():
        return Path("/proc/self/maps").read_text().count(str(tmpfs))

    def held_bytes():
        return sum(512 * path.stat().st_blocks for path in tmpfs.iterdir())

    with Agent(master.address) as agent:
        for number in range(5):
            put_all(agent, names(number, 50))
            keys += names(number, 50)
            if number % 2:
                node.stop()
            else:
                master.wait_until_logged()
                node.kill()
            node.start()
            wait_until_all_hit(agent, keys)
            assert agent.paths[node.name] == "shm"
        wait_until(lambda: mappings() == 1)
    assert 32 << 20 <= held_bytes() < 33 << 20


def test_nodes_share_a_folder_and_a_larger_segment_keeps_its_blocks(cluster, tmpfs):
    master, keys = cluster.master(), names("key", 300)
    nodes = [cluster.node(master, "2MB", "--segment-dir", tmpfs) for _ in range(2)]
    with Agent(master.address) as agent:
        put_all(agent, keys)
        for size, kept in (("4MB", 300), ("3MB", 0)):
            for node in nodes:
                node.stop()
            nodes = [cluster.node(master, size, "--segment-dir", tmpfs) for _ in range(2)]
            wait_until(lambda kept=kept: count_hits(agent, keys) == kept)
            assert master.status()["blocks"] == kept


def test_a_segment_dir_on_hugetlbfs_keeps_its_blocks(cluster):
    folder = os.environ.get("TEST_HUGETLBFS")
    if not folder:
        pytest.skip("set TEST_HUGETLBFS to a hugetlbfs folder with 16 MiB of free pages")
    keys = names("key", 100)
    with tempfile.TemporaryDirectory(dir=folder) as folder:
        pool = cluster.serve("5MB", "--segment-dir", folder)
        with Agent(pool.address) as agent:
            put_all(agent, keys)
            pool.wait_until_logged()
            pool.kill()
            pool.start()
            wait_until_all_hit(agent, keys)
        assert pool.status()["failures"]["disk"] == 0


def test_a_segment_dir_that_is_too_small_is_refused_with_both_sizes(cluster, tmpfs):
    script = f'mount -t tmpfs -o size=64m none {tmpfs} && exec "$@"'
    prefix = ("unshare", "--mount", "sh", "-c", script, "-")
    if run_kvpool("--version", prefix=prefix).returncode:
        pytest.skip("mounting a tmpfs needs root")
    flags = ("--segment-dir", tmpfs, "--socket-dir", cluster.socket_dir)
    ran = run_kvpool(
        "node", "--master", "127.0.0.1:1", "--segment-size", "128MB", *flags, prefix=prefix
    )
    assert ran.returncode == 2
    assert f"needs {128 << 20} bytes" in ran.stderr
    assert f"has {64 << 20} bytes" in ran.stderr
