"""Runs the first release's agents, nodes and master beside today's, as in a rolling upgrade."""

import subprocess
import time

import pytest
from support.blocks import count_hits, names, put_all, value_of
from support.commits import FIRST_RELEASE, daemon_options, python_of
from support.pool import free_port, run_kvpool, wait_until

from kvpool_client import Agent, PutOutcome

pytestmark = pytest.mark.slow

OLD_AGENT = """import sys
from kvpool_client import Agent
with Agent(sys.argv[1], "demo", 10) as agent:
    into = [bytearray(3)]
    agent.put([sys.argv[2]], [b"old"])
    assert agent.get([sys.argv[2]], into) == [True] and into == [b"old"]
"""


@pytest.fixture(scope="module")
def old_python():
    try:
        return python_of(FIRST_RELEASE)
    except KeyError:
        pytest.skip("the first release is built from the git history, which is not here")


@pytest.fixture
def as_old(old_python):
    return daemon_options(old_python)


def put(agent, keys, **policy):
    return set(agent.put(keys, [value_of(key, 10_000) for key in keys], **policy))


def purge(master, *arguments):
    return run_kvpool("purge", *arguments, "--master", master.address)


@pytest.mark.parametrize("node_is", ["old", "new"])
def test_no_policy_is_dropped_and_no_plain_block_is_lost(
    cluster, tmp_path, old_python, as_old, node_is
):
    plain, brief, tagged, kept, gone = (names(name, 3) for name in "abcde")
    master = cluster.master()
    flags = (
        "--disk",
        tmp_path / "disk",
        "--disk-size",
        "8MB",
        "--data-listen",
        f"127.0.0.1:{free_port()}",
    )
    node = cluster.node(master, "4MB", *flags, **as_old if node_is == "old" else {})

    def run_an_old_agent(key):
        subprocess.run([old_python, "-c", OLD_AGENT, master.address, key], cwd="/", check=True)

    with Agent(master.address, "demo", 10) as agent:
        put_all(agent, plain + gone)
        put(agent, brief, ttl_s=8)
        expires_at = time.monotonic() + 8
        put(agent, tagged, tags=["x"])
        put(agent, kept, tags=["y"], ttl_s=1000)
        wait_until(lambda: master.status()["disk_blocks"] == 15)
        master.wait_until_logged()

        # A node of either release keeps the labels.
        for daemon in (node, master):
            daemon.kill()
        for daemon in (master, node):
            daemon.start()
        wait_until(lambda: count_hits(agent, plain + tagged + kept) == 9)
        assert "Purged 3 blocks" in purge(master, "--tag", "x").stdout
        assert purge(master, "demo", "--key", *gone).returncode == 0
        assert ("too old to wipe" in purge(master, "--tag", "x", "--wipe").stderr) == (
            node_is == "old"
        )
        run_an_old_agent("on a new master")
        assert "came from older agents" in purge(master, "--tag", "x").stderr

        master.kill()
        master = cluster.master(listen=master.address, **as_old)
        wait_until(lambda: count_hits(agent, plain) == 3)
        time.sleep(max(0, expires_at - time.monotonic()))
        assert count_hits(agent, brief + tagged + gone) == 0
        assert put(agent, tagged, tags=["x"]) == {PutOutcome.POLICY_UNSUPPORTED}
        assert count_hits(agent, tagged) == agent.retain(plain, 60) == 0
        assert agent.sizes([plain[0], tagged[0]]) == [10_000, None]
        put_all(agent, gone)
        run_an_old_agent("on an old master")
        refused = purge(master, "--tag", "y")
        assert refused.returncode == 1 and "too old" in refused.stderr

        master.wait_until_logged()
        master.kill()
        cluster.master(listen=master.address)
        wait_until(lambda: count_hits(agent, plain + gone) == 6)
        assert count_hits(agent, brief + tagged) == 0
