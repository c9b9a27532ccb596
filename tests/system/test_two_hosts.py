"""Tests transfers between two hosts, which are network namespaces joined by a veth pair."""

import json
import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

CLIENT = """
import json, sys
import numpy as np
from kvpool_client import Agent

master, socket_dir, put_name, get_name = sys.argv[1:]

def layers(name):
    return np.random.default_rng([*name.encode()]).integers(0, 256, (8, 12, 40_001), np.uint8)

with Agent(master, timeout_s=10, socket_dir=socket_dir) as agent:
    keys = lambda name: [f"{name} {i}" for i in range(12)]
    agent.put(keys(put_name), agent.register_cache(layers(put_name))[:])
    into = np.zeros_like(layers(get_name))
    found = agent.get(keys(get_name), agent.register_cache(into)[:])
    same = all(found) and np.array_equal(into, layers(get_name))
    print(json.dumps({"same": bool(same), "paths": [*agent.paths.values()]}))
"""


@pytest.fixture
def hosts():
    """Two command prefixes, each of which runs a command on one of the hosts."""
    names = [f"kvpool-test-{os.getpid()}-{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("network namespaces need iproute2 and root")
    try:
        commands = [
            f"netns add {names[1]}",
            f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}",
        ]
        for number, name in enumerate(names, 1):
            commands += [f"-n {name} address add 192.0.2.{number}/24 dev cable"]
            commands += [f"-n {name} link set {link} up" for link in ("lo", "cable")]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [("ip", "netns", "exec", name) for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def received_bytes(host):
    path = "/sys/class/net/cable/statistics/rx_bytes"
    return int(subprocess.check_output([*host, "cat", path]))


@pytest.mark.parametrize("path", ["tcp", "engine-tcp", "shm"])
def test_two_hosts_exchange_blocks_byte_for_byte(hosts, cluster, tmp_path, path):
    if path == "engine-tcp":
        pytest.importorskip("mooncake.engine", exc_type=ImportError)
    protocol = "tcp" if path == "shm" else path
    pool = cluster.serve("64MB", "--protocol", protocol, listen="192.0.2.1:0", prefix=hosts[0])
    # The second host mounts the socket folder at a path of its own, or not at all.
    mount = tmp_path / "mount"
    if path == "shm":
        mount.symlink_to(cluster.socket_dir)
    else:
        mount.mkdir()

    def run(host, *arguments):
        command = [*host, sys.executable, "-c", CLIENT, pool.address, *arguments]
        return json.loads(subprocess.check_output(command, timeout=60).splitlines()[-1])

    assert run(hosts[0], cluster.socket_dir, "from a", "from b")["same"] is False
    assert run(hosts[1], mount, "from b", "from a") == {"same": True, "paths": [path]}
    assert run(hosts[0], cluster.socket_dir, "from a", "from b") == {"same": True, "paths": ["shm"]}
    payload_bytes = 8 * 12 * 40_001
    assert [received_bytes(host) > payload_bytes for host in hosts] == [path != "shm"] * 2
