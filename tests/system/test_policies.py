"""Tests expiry, purges, wipes, pins, quotas and `kvpool ls` with real daemons and commands."""

import json
import shutil
import time
from pathlib import Path

import pytest
from support.blocks import count_hits, names, put_all, value_of
from support.pool import read_samples, run_kvpool, wait_until

from kvpool_client import Agent

pytestmark = pytest.mark.slow

FIXTURE = Path(__file__).parents[1] / "fixtures/disk-v1-labels"
MARKER = b"a marker that only the deleted blocks have"
A, B = names("a", 8), names("b", 8)


def run(master, *arguments, code=0):
    ran = run_kvpool(*arguments, "--master", master.address)
    assert ran.returncode == code, ran.stderr
    return json.loads(ran.stdout) if "--json" in arguments else ran.stdout + ran.stderr


def put(agent, keys, **policy):
    agent.put(keys, [value_of(key, 10_000) for key in keys], **policy)


def files_with_the_marker(folder, *nodes):
    paths = [
        *(path for path in folder.rglob("*") if path.is_file()),
        *(Path(n.segment()) for n in nodes),
    ]
    return {
        path.name if path.is_relative_to(folder) else "memory"
        for path in paths
        if MARKER in path.read_bytes()
    }


def durable_flags(folder):
    return "--segment-dir", folder / "memory", "--disk", folder / "disk", "--disk-size", "8MB"


def test_a_wipe_leaves_no_copy_of_the_bytes_even_of_one_that_had_moved(cluster, tmp_path):
    master = cluster.master()
    plain = cluster.node(master, "4MB")
    with Agent(master.address, timeout_s=10) as agent:
        agent.put(A, [MARKER * 500] * 8, tags=["a"])
        durable = cluster.node(master, "4MB", *durable_flags(tmp_path))
        run(master, "drain", plain.name)
        wait_until(lambda: master.status()["disk_blocks"] == 8)
        # These reach the disk through the same buffer, and do not fill their last pages.
        agent.put(B, [value_of(key, 100) for key in B], tags=["b"])
        wait_until(lambda: master.status()["disk_blocks"] == 16)
        assert len(files_with_the_marker(tmp_path, plain)) == 3
        result = run(master, "purge", "--tag", "a", "--wipe", "--json")
        assert (result["blocks"], result["durable"], result["wiped"]) == (8, True, True)
        assert not files_with_the_marker(tmp_path, plain)

        for daemon in (durable, master):
            daemon.kill()
        for daemon in (master, durable):
            daemon.start()
        wait_until(lambda: count_hits(agent, B, 100) == 8)
        assert not any(agent.exists(A))


@pytest.mark.parametrize("is_away", [False, True])
def test_a_node_that_is_told_to_wipes_what_expires(cluster, tmp_path, is_away):
    master = cluster.master()
    node = cluster.node(master, "4MB", *durable_flags(tmp_path), "--wipe-expired")
    with Agent(master.address, timeout_s=10) as agent:
        put_all(agent, B)
        agent.put(A, [MARKER * 500] * 8, ttl_s=3)
        wait_until(lambda: len(files_with_the_marker(tmp_path)) == 2)
        if is_away:
            node.stop()
            time.sleep(3)
            node.start()
        wait_until(lambda: not files_with_the_marker(tmp_path))
        wait_until(lambda: count_hits(agent, B) == 8)


def test_a_purge_that_an_absent_disk_could_undo_names_it_and_fails(cluster, tmp_path):
    master = cluster.master()
    cluster.node(master)
    node = cluster.node(master, "1MB", "--disk", tmp_path / "disk", "--disk-size", "8MB")
    with Agent(master.address, "demo", timeout_s=10) as agent:
        put_all(agent, A)
        wait_until(lambda: master.status()["disk_blocks"] == 8)
        node.stop()
        assert node.name in run(master, "purge", "demo", code=1)
        assert run(master, "purge", "--tag", "x", "--json", code=1)["durable"] is False
        node.start()
        run(master, "purge", "demo")
        node.stop()
        run(master, "forget", node.name)
        run(master, "purge", "demo")


def test_pins_quotas_and_the_listing_from_the_command_line(cluster, tmp_path):
    pool = cluster.serve("2MB", *durable_flags(tmp_path))
    tag, tenant = "-chat\x1b[2J é", 'a "team"\n'
    assert "is empty" in run(pool, "ls")
    run(pool, "quota", "set", f"tenant_id={tenant}", "1MB", "--default-ttl", "1000")
    with Agent(pool.address, timeout_s=10, tenant_id=tenant) as agent:
        put(agent, A, tags=[tag])
        put(agent, names("large", 30), tags=["large"])
        assert "Pinned 8 blocks" in run(pool, "pin", f"--tag={tag}", "--for", "600")
        assert "not retained" in run(pool, "pin", "--tag", "large", code=1)
        assert "Released 18 blocks" in run(pool, "pin", "--tag", "large", "--undo")
        assert "no such block" in run(pool, "pin", "--tag", "mistyped", code=1)
        assert "knows no request" in run(pool, "purge", "--request", "forgotten", code=1)
        pool.stop()
        pool.start()
        pool.wait_until_rebuilt()
        for number in range(30):
            put_all(agent, names(number, 70))
        assert count_hits(agent, A) == 8
        assert "Prefetching 8 blocks" in run(pool, "prefetch", f"--tag={tag}")

    (quota,) = run(pool, "quota", "list", "--json")["quotas"]
    assert quota["used_bytes"] <= quota["quota_bytes"] == 1 << 20 and quota["default_ttl_s"] == 1000
    samples = read_samples(pool.metrics_text())
    assert samples["kvpool_tenant_hits_total", tenant] == 8
    assert samples["kvpool_tenant_evictions_total", tenant] > 1900
    assert run(pool, "ls", "--json")["hottest_prefixes"][0]["tags"] == [tag]
    text = run(pool, "ls") + run(pool, "quota", "list")
    assert "\x1b" not in text and r"-chat\x1b[2J" in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["purge"], "give either"),
        (["purge", "demo", "--tag", "x"], "give either"),
        (["purge", "--tag", ""], "1 to 128 bytes"),
        (["purge", "--cache-salt", ""], "is empty"),
        (["pin", "--tag", "x", "--for", "soon"], "number of seconds"),
        (["quota", "set", "team", "1GB"], "tenant_id=NAME"),
        (["quota", "set", "tenant_id=a"], "give a SIZE"),
        (["quota", "set", "tenant_id=a", "16"], "Did you mean 16GB"),
        (["master", "--retain-share", "25"], "from 0 to 0.9"),
        (["master", "--default-ttl", "-1"], "366 days"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(refusal, arguments, words):
    assert words in refusal(*arguments)


def test_a_stored_disk_with_labels_opens_whole(cluster, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "disk")
    pool = cluster.serve("1MB", "--disk", tmp_path / "disk", "--disk-size", "256KB")
    pool.wait_until_rebuilt()
    with Agent(pool.address, "fixture", timeout_s=10, tenant_id="team") as agent:
        assert [
            count_hits(agent, names(n, 2)) for n in ("plain", "tagged", "shared", "expired")
        ] == [2, 2, 2, 0]
    result = run(pool, "purge", "--tag", "chat-17", "--json", code=1)  # Its node's name is another.
    assert (result["blocks"], result["spared_blocks"], result["complete"]) == (2, 2, True)
    assert run(pool, "quota", "list", "--json")["quotas"][0]["quota_bytes"] == 1 << 30
