"""Hosts with several NICs, names that resolve late or move, and addresses that cannot work."""

import json

import pytest
from support.daemon_logs import LoggedDaemons
from support.sandbox import GATEWAY, Host, output, round_trip

pytestmark = pytest.mark.slow

MASTER = f"{GATEWAY}:7451"
NODE = ("node", "--segment-size=1MB", "--socket-dir=/run/kvpool")
WARNING = "other hosts will not reach"


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A host on which a master listens everywhere, and a second host with more addresses."""
    folder = tmp_path_factory.mktemp("network")
    host = Host(folder)
    try:
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        host.shell(f"mount --bind {folder}/resolv.conf /etc/resolv.conf")
        host.hosts_file = folder / "hosts"
        other = host.pod()
        other.shell("""
            ip address add 192.0.2.50/24 dev eth0
            ip address add 192.0.2.51/24 dev eth0
            ip address add 169.254.3.3/16 dev eth0
            ip link add name docker0 up type bridge
            ip address add 172.20.0.1/16 dev docker0
        """)
        with LoggedDaemons(folder) as daemons:
            daemons.start("master", "--listen=0.0.0.0:7451", inside=host).wait_for("listens on")
            yield host, other
    finally:
        host.close()


@pytest.fixture
def daemons(tmp_path):
    with LoggedDaemons(tmp_path) as daemons:
        yield daemons


def test_a_node_waits_for_its_names_and_follows_its_own_when_it_moves(network, daemons):
    host, other = network
    late = daemons.start(*NODE, "--master=late.test:7451", "--advertise=node.test", inside=other)
    late.wait_for("--advertise node.test does not resolve")
    host.name("192.0.2.50", "node.test")
    late.wait_for("late.test:7451: its name does not resolve")
    host.name(GATEWAY, "late.test")
    late.wait_for("lending memory")
    use = host.command(round_trip(master="never.test:7451,late.test:7451", shared_memory=False))
    assert output(*use).split() == ["STORED", "tcp"]

    host.hosts_file.write_text(host.hosts_file.read_text().replace("192.0.2.50", "192.0.2.51"))
    late.wait_for("node.test has moved to 192.0.2.51")
    assert output(*use).split() == ["PRESENT", "tcp"]
    assert WARNING not in late.log()


def test_a_node_finds_its_address_from_any_master_that_resolves(network, daemons):
    host, other = network
    early = daemons.start(*NODE, "--master=soon.test:7451", inside=other)
    listed = daemons.start(*NODE, f"--master=never.test:7451,{MASTER}", inside=other)
    assert f"kvpool node {other.address}:node-" in listed.wait_for(" lends ")
    early.wait_for("no route to a master at soon.test:7451")
    host.name(GATEWAY, "soon.test")
    assert WARNING not in early.wait_for("lending memory") + listed.log()


def test_an_engine_lends_on_the_nic_that_mooncakes_file_names(network, tmp_path):
    _, other = network
    settings = {"local_hostname": "192.0.2.51:12300", "master_server_address": MASTER}
    (file := tmp_path / "mooncake.json").write_text(json.dumps(settings))
    program = f"""
from kvpool_client import Agent
with Agent(config="{file}", global_segment_size="3MB", socket_dir="/run/kvpool") as agent:
    print(*(n.host for n in agent._master.list_nodes() if n.capacity_bytes == 3 << 20))
"""
    assert output(*other.command(["python3", "-c", program])).split() == ["192.0.2.51"]


def test_an_address_that_other_hosts_cannot_use_is_named_at_the_start(network, daemons):
    host, other = network
    host.name("127.0.1.1", "debian.test")
    node = (*NODE, f"--master={MASTER}")
    master = ("master", "--metrics-listen=127.0.0.1:0")
    cases = [
        (host, (*NODE, "--master=debian.test:7451"), "127.0.0.1, which is a loopback address"),
        (other, (*node, "--advertise=debian.test"), "resolves here to 127.0.1.1, a loopback"),
        (other, (*node, "--advertise=169.254.3.3"), "link-local"),
        (other, (*node, "--advertise=172.20.0.1"), "container bridge"),
        (other, (*node, "--advertise=no.test", "--data-listen=0.0.0.0:0"), "does not resolve"),
        (other, (*node, "--advertise=192.0.2.50", "--data-listen=127.0.0.1:0"), "listens only on"),
        (other, (*master, f"--etcd={GATEWAY}:2379"), "Give --listen"),
    ]
    started = [daemons.start(*words, inside=where) for where, words, _ in cases]
    for daemon, (*_, cause) in zip(started, cases, strict=True):
        assert cause in daemon.wait_for(WARNING)


def test_a_node_on_loopback_is_warned_when_its_master_turns_out_to_be_public(network, daemons):
    _, other = network
    node = daemons.start(*NODE, "--master=127.0.0.1:7461", inside=other)
    assert WARNING not in node.wait_for("waiting for a master")
    daemons.start("master", "--listen=0.0.0.0:7461", "--metrics-listen=127.0.0.1:0", inside=other)
    assert "a loopback address" in node.wait_for(WARNING)


def test_a_pool_on_loopback_gets_no_warning(network, daemons):
    _, other = network
    serve = daemons.start("serve", *NODE[1:], inside=other)
    assert "WARNING" not in serve.wait_for("kv-transfer-config")
