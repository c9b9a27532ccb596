"""The figures of a running master, in /metrics and in `kvpool status`."""

import json
import shlex
import shutil
import subprocess

import pytest
from support.pool import Cluster, free_port, read_samples, run_kvpool

from kvpool_client import Agent


@pytest.fixture(scope="module")
def used_pool(tmp_path_factory):
    """A small pool after a few puts and gets, in a namespace whose name needs escaping."""
    cluster = Cluster(tmp_path_factory.mktemp("sockets"))
    pool = cluster.serve("64KB")
    with Agent(pool.address, namespace='a "name"\n\x1b[31m') as agent:
        agent.put(["a", "b"], [bytes(20_000)] * 2)
        agent.put(["a", "huge"], [bytes(20_000), bytes(100_000)])
        agent.get(["a", "absent"], [bytearray(20_000)] * 2)
        agent.put(["c", "d"], [bytes(20_000)] * 2)
    yield pool
    cluster.close()


def test_the_metrics_count_what_happened(used_pool):
    samples = read_samples(used_pool.metrics_text())
    expected = {
        ("kvpool_blocks",): 3,
        ("kvpool_node_capacity_bytes", used_pool.name): 65536,
        ("kvpool_node_used_bytes", used_pool.name): 3 * 20_032,
        ("kvpool_lookups_total",): 2,
        ("kvpool_hits_total",): 1,
        ("kvpool_puts_total", "stored"): 4,
        ("kvpool_puts_total", "present"): 1,
        ("kvpool_failures_total", "too_large"): 1,
        ("kvpool_spared_bytes_total",): 20_008,
        ("kvpool_evictions_total",): 1,
        ("kvpool_transfer_moved_bytes_total", "put", "shm"): 80_000,
        ("kvpool_transfer_moved_bytes_total", "get", "shm"): 20_000,
        ("kvpool_transfer_seconds_count", "get", "shm"): 1,
        ("kvpool_request_seconds_count", "reserve"): 3,
    }
    assert {name: samples.get(name) for name in expected} == expected


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_prometheus_accepts_the_metrics(used_pool):
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=used_pool.metrics_text(), text=True
    )
    assert checked.returncode == 0


def test_status_shows_the_same_to_a_person_and_to_a_program(used_pool):
    document = json.loads(run_kvpool("status", "--master", used_pool.address, "--json").stdout)
    assert (document["blocks"], document["capacity_bytes"]) == (3, 65536)
    assert [node["name"] for node in document["nodes"]] == [used_pool.name]

    text = run_kvpool("status", "--master", used_pool.address).stdout
    for words in ("2 keys, 1 hits (50.0%)", "4 stored, 1 present", "1 too_large", "put by shm"):
        assert words in text
    assert "\x1b" not in text


def test_status_without_a_master_says_how_to_start_one():
    ran = run_kvpool("status", "--master", f"127.0.0.1:{free_port()}")
    assert ran.returncode == 1
    assert "kvpool serve" in ran.stderr and "Traceback" not in ran.stderr


def test_serve_prints_the_flag_for_vllm(used_pool):
    flag, config = shlex.split(used_pool.banner.splitlines()[-1])
    assert flag == "--kv-transfer-config"
    assert json.loads(config) == {
        "kv_connector": "KVPoolConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"master": used_pool.address},
    }
