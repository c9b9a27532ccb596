"""Tests who may use a pool and how much: TLS, admins, the node socket's users, and caps."""

import concurrent.futures
import datetime
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import grpc
import pytest
import trustme
from support.blocks import count_hits, names, put_all
from support.core import BLOCK_BYTES, Master, chain, tickets_of
from support.pool import KVPOOL, free_port, run_kvpool, wait_until

from kvpool_client import Agent, ConfigError, PoolUnavailable
from kvpool_client._common.system import numa
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.master.admin.caps import Caps
from kvpool_server.master.api.access import NotAdmin, check_admin
from kvpool_server.master.cluster.namespaces import Namespaces

pytestmark = pytest.mark.usefixtures("wait_out_a_slow_host")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """TLS settings by the certificate's name. That of "stranger" is from another authority."""
    folder = tmp_path_factory.mktemp("tls")
    ours = trustme.CA()
    settings = {}
    ours.cert_pem.write_to_path(folder / "ca.pem")
    for name in ("127.0.0.1", "engine", "ops", "stranger"):
        issued = (trustme.CA() if name == "stranger" else ours).issue_cert(name)
        cert, key = folder / f"{name}.pem", folder / f"{name}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        settings[name] = {"tls_ca": folder / "ca.pem", "tls_cert": cert, "tls_key": key}
    return settings


def flags(settings):
    return [f"--{name.replace('_', '-')}={file}" for name, file in settings.items()]


@slow
def test_one_way_tls_serves_any_client_that_trusts_the_master(cluster, tls):
    own, ca = dict(tls["127.0.0.1"]), tls["ops"]["tls_ca"]
    del own["tls_ca"]
    pool = cluster.serve("1MB", *flags(own))
    with Agent(pool.address, tls_ca=ca) as agent:
        put_all(agent, ["a"])
    with pytest.raises(PoolUnavailable, match="TLS"):
        pool.status()


@pytest.mark.parametrize(
    ("certificate", "trusted", "words"),
    [
        ({"common_name": "pool"}, True, "does not name that host.*subjectAltName"),
        ({"not_after": datetime.datetime(2020, 1, 1)}, True, "out of date. Renew"),
        ({}, False, "not trusted here.*tls_ca"),
        (None, True, "without TLS.*--tls-cert"),
    ],
)
def test_a_failed_handshake_names_its_cause_and_fix(tmp_path, certificate, trusted, words):
    ca, server = trustme.CA(), grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    (ca if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    if certificate is None:
        port = server.add_insecure_port("127.0.0.1:0")
    else:
        issued = ca.issue_cert(certificate.get("common_name", "127.0.0.1"), **certificate)
        pair = issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        with (
            Agent(f"127.0.0.1:{port}", tls_ca=tmp_path / "ca.pem") as agent,
            pytest.raises(PoolUnavailable, match=words) as raised,
        ):
            agent.exists(["key"])
    finally:
        server.stop(None)
    assert "kvpool serve" not in str(raised.value)


@slow
def test_mutual_tls_admits_only_known_clients_and_only_admins_purge_drain_and_pause(cluster, tls):
    ca = tls["ops"]["tls_ca"]
    master = cluster.master(*flags(tls["127.0.0.1"]), "--tls-client-ca", ca, "--admin", "ops, x")
    assert all(setting in master.banner for setting in tls["engine"])
    node = cluster.node(master, "1MB", *flags(tls["engine"]))
    for settings in ({}, {"tls_ca": ca}, tls["stranger"]):
        with pytest.raises(PoolUnavailable):
            master.status(**settings)
    lending = {"global_segment_size": "1MB", "socket_dir": cluster.socket_dir}
    with Agent(master.address, **lending, **tls["engine"]) as agent:
        wait_until(lambda: len(master.status(**tls["engine"])["nodes"]) == 2)
        put_all(agent, ["a"])
        capture = ["capture", "--seconds", "0.1", "/dev/null"]
        for command in (capture, ["pause", "saves"], ["drain", node.name], ["purge", "default"]):
            refused = run_kvpool(*command, "--master", master.address, *flags(tls["engine"]))
            assert (refused.returncode, "--admin" in refused.stderr) == (2, True)
            assert count_hits(agent, ["a"]) == 1
            assert not run_kvpool(
                *command, "--master", master.address, *flags(tls["ops"])
            ).returncode
        assert count_hits(agent, ["a"]) == 0


@slow
@pytest.mark.parametrize("emptied", ["tls_ca", "tls_cert", "tls_key"])
def test_a_file_that_is_empty_while_it_is_renewed_is_only_a_failure_to_connect(
    tls, tmp_path, emptied
):
    files = {name: str(shutil.copy(path, tmp_path)) for name, path in tls["engine"].items()}
    script = f"""
import kvpool_client
agent = kvpool_client.Agent("127.0.0.1:{free_port()}", **{files!r})
open({files[emptied]!r}, "w").close()
try:
    agent.exists(["a"])
except kvpool_client.PoolUnavailable:
    print("unavailable")
"""
    assert subprocess.check_output([sys.executable, "-c", script]) == b"unavailable\n"


def test_a_file_that_is_not_a_certificate_is_named(tls):
    with pytest.raises(ConfigError, match=r"ops\.key"):
        Agent(tls_ca=tls["ops"]["tls_key"])
    with pytest.raises(ConfigError, match="go together"):
        Agent(tls_cert=tls["ops"]["tls_cert"])


def test_without_named_admins_only_loopback_callers_are_admins():
    for peer in ("ipv4:127.0.0.1:9", "ipv6:%5B::1%5D:9"):
        check_admin(SimpleNamespace(peer=lambda peer=peer: peer), set())
    remote = SimpleNamespace(peer=lambda: "ipv4:192.0.2.1:9")
    check_admin(remote, {"*"})
    with pytest.raises(NotAdmin, match="--admin"):
        check_admin(remote, set())


@slow
@pytest.mark.parametrize(("host", "warns"), [("0.0.0.0", True), ("127.0.0.1", False)])
def test_listening_beyond_loopback_without_tls_warns(host, warns):
    isolated = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("making a network namespace needs root")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*isolated, *KVPOOL, "master", f"--listen={host}:0"], **pipes) as master:
        assert "listens" in master.stdout.readline()
        master.terminate()
        assert ("without TLS" in master.stderr.read()) == warns


@slow
@pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users needs root")
def test_the_socket_admits_only_its_user_and_group(cluster):
    script = """
import os, socket, sys
os.setgroups([]), os.setgid(int(sys.argv[3])), os.setuid(int(sys.argv[2]))
sys.exit(socket.socket(socket.AF_UNIX).connect_ex(sys.argv[1]))
"""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)

        def admitted(*flags):
            sockets = Path(folder, str(len(flags)))
            cluster.serve("1MB", "--socket-dir", sockets, *flags)
            command = [sys.executable, "-c", script, *sockets.iterdir()]
            callers = [("4001", "4000"), ("4000", "4002"), ("4000", "4000")]
            return [not subprocess.run([*command, *ids]).returncode for ids in callers]

        assert admitted() == [False, False, False]
        assert admitted("--socket-user", "4001") == [True, False, False]
        assert admitted("--socket-user", "4001", "--socket-group", "4002") == [True, True, False]


def test_a_client_that_never_commits_cannot_starve_another():
    master = Master(64 * BLOCK_BYTES, caps=Caps(client_bytes=16 * BLOCK_BYTES))
    outcomes = master.reserve(chain("runaway", 64), writer=1)[1].outcomes
    assert outcomes == bytes([pb.GRANTED] * 16 + [pb.THROTTLED] * 48)
    master.core.table.abandon_writer(1)  # Its places are in quarantine, and still count.
    assert set(master.reserve(chain("again", 4), writer=1)[1].outcomes) == {pb.THROTTLED}
    assert master.put(chain("other", 16), writer=2) == [pb.STORED] * 16
    master.wait(3)
    assert master.put(chain("again", 4), writer=1) == [pb.STORED] * 4


@slow
def test_a_put_past_the_client_cap_goes_in_rounds_and_a_namespace_stays_in_its_cap(cluster):
    pool = cluster.serve("2MB", "--client-cap", "64KB", "--namespace-cap", "name=trial:500KB")
    with Agent(pool.address, "paying") as paying, Agent(pool.address, "trial") as trial:
        put_all(paying, names("key", 100))
        for number in range(30):
            put_all(trial, names(number, 10))
        assert count_hits(paying, names("key", 100)) == 100
        assert count_hits(trial, names(29, 10)) == 10
        assert trial.put(["large"], [bytes(600_000)])[0].name == "OVER_CAP"
    used = {row["fields"]["name"]: row["used_bytes"] for row in pool.status()["namespaces"]}
    assert 450 << 10 < used["trial"] <= 500 << 10


def test_caps_are_parsed_and_a_mistyped_field_is_refused():
    caps = Caps.parse("1 GB", "2GB, tenant_id = a:b : 1MB,name=free:0")
    assert caps.client_bytes == 1 << 30
    fields = [{}, {"tenant_id": "a:b"}, {"name": "free"}]
    assert [caps.of_namespace(f) for f in fields] == [2 << 30, 1 << 20, 0]
    with pytest.raises(ConfigError, match="FIELD=VALUE:SIZE"):
        Caps.parse(None, "trial:1GB")
    for typed in ("tenant", "tenant-id", "TENANT_ID"):
        with pytest.raises(ConfigError, match="Did you mean tenant_id"):
            Caps.parse(None, f"{typed}=trial:1GB")
    assert Caps.parse(None, "cache_group=encoder:1GB,model_config=ab:1GB").by_field


def test_a_cap_can_name_an_engines_model():
    table, quotas = mock.Mock(), mock.Mock(number_of=lambda tenant: 0)
    namespaces = Namespaces(table, Caps.parse(None, "2GB,model=org/small:1GB"), quotas)
    for model in ("org/small", "org/large"):  # The second has the default.
        namespaces.describe(pb.Namespace(id=model.encode(), fields={"dtype": "x"}, model=model))
    table.set_namespace.assert_called_once_with(b"org/small", 1 << 30, 0)


@pytest.mark.parametrize("here", [0, 1])
def test_reservations_prefer_the_callers_numa_node(here):
    master = Master(8 * BLOCK_BYTES, 16 * BLOCK_BYTES, 64 * BLOCK_BYTES)
    local = [pb.Node(segment_id=1 + number, numa_node=number) for number in (0, 1)]
    with mock.patch.object(numa, "current_numa_node", return_value=here):
        prefer = numa.nearest_first(local)()
    slots = tickets_of(master.reserve(chain("a", 25), prefer=prefer)[1])["node"].tolist()
    assert slots == ([0] * 8 + [1] * 16 if here == 0 else [1] * 16 + [0] * 8) + [2]
