"""The daemons' health checks over gRPC and HTTP, and the master's gRPC reflection."""

import contextlib
import http.client
import queue
import socket
import struct
import threading

import grpc
import pytest
from google.protobuf import descriptor_pool
from support.etcd import EtcdServer
from support.pool import free_port, run_kvpool, wait_until

from kvpool_client import PoolUnavailable
from kvpool_client._common.config.tls import Tls
from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._common.rpc.master_client import open_channel
from kvpool_server.pages import OK, serve_pages

health_pb2 = pytest.importorskip("grpc_health.v1.health_pb2")
health_pb2_grpc = pytest.importorskip("grpc_health.v1.health_pb2_grpc")
reflection = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")
Status = health_pb2.HealthCheckResponse


def check(master, service):
    with open_channel(master.address, Tls()) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=10).status


def probe(address, path):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


def test_a_master_without_etcd_is_serving(pool):
    assert [check(pool, ""), check(pool, SERVICE)] == [Status.SERVING] * 2
    with pytest.raises(grpc.RpcError) as raised:
        check(pool, "no.such.Service")
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND

    address = pool.metrics_url.split("/")[2]
    assert [probe(address, path) for path in ("/healthz", "/readyz", "/")] == [200, 200, 404]


def test_reflection_describes_every_service(pool):
    with open_channel(pool.address, Tls()) as channel:
        database = reflection.ProtoReflectionDescriptorDatabase(channel)
        assert database.FindFileContainingSymbol(f"{SERVICE}.Status").package == "kvpool.v1"
        described = descriptor_pool.DescriptorPool(database)
        services = {name: described.FindServiceByName(name) for name in database.get_services()}
        with pytest.raises(KeyError):
            database.FindFileContainingSymbol("no.such.Message")
    assert "Status" in services[SERVICE].methods_by_name
    assert "Check" in services["grpc.health.v1.Health"].methods_by_name


@pytest.mark.parametrize(
    "method",
    [
        "grpc.health.v1.Health/Check",
        "grpc.health.v1.Health/Watch",
        "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    ],
)
def test_a_message_that_does_not_decode_is_refused(pool, method):
    with open_channel(pool.address, Tls()) as channel, pytest.raises(grpc.RpcError) as raised:
        next(channel.stream_stream(f"/{method}")(iter([b"\xff\xff"]), timeout=10))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.slow
def test_a_standby_is_alive_and_ready_but_serves_only_once_it_leads(cluster, tmp_path, request):
    etcd = EtcdServer(tmp_path / "etcd")
    request.addfinalizer(etcd.kill)
    leader = cluster.master("--etcd", etcd.address)
    wait_until(lambda: check(leader, SERVICE) == Status.SERVING)
    standby = cluster.master("--etcd", etcd.address)
    assert "every master of the pool" in standby.banner
    assert check(standby, "") == Status.SERVING
    assert probe(standby.metrics_url.split("/")[2], "/readyz") == 200
    with pytest.raises(PoolUnavailable, match=r"on standby\. List every master"):
        standby.status()

    with open_channel(standby.address, Tls()) as channel:
        asked = health_pb2.HealthCheckRequest(service=SERVICE)
        changes = health_pb2_grpc.HealthStub(channel).Watch(asked, timeout=120)
        assert next(changes).status == Status.NOT_SERVING
        leader.stop()
        assert next(changes).status == Status.SERVING
        etcd.kill()
        assert next(changes).status == Status.NOT_SERVING
        standby.stop()  # An open stream of health changes does not delay its exit.


@pytest.mark.slow
def test_a_node_is_ready_only_while_it_is_registered_with_a_master(cluster):
    master, address = cluster.master(), f"127.0.0.1:{free_port()}"
    node = cluster.node(master, "1MB", "--health-listen", address)
    wait_until(lambda: probe(address, "/readyz") == 200)
    assert master.status()["capacity_bytes"] == 1 << 20

    master.kill()
    wait_until(lambda: probe(address, "/readyz") == 503)
    assert probe(address, "/healthz") == 200
    master.start()
    wait_until(lambda: probe(address, "/readyz") == 200)

    second = run_kvpool("node", "--master", master.address, "--health-listen", address)
    assert second.returncode == 2
    assert "--health-listen" in second.stderr and "already in use" in second.stderr

    master.freeze()  # So that the node has to wait for permission to leave.
    node.process.terminate()
    wait_until(lambda: probe(address, "/readyz") == 503)
    master.thaw()
    assert node.process.wait(30) == 0


def test_a_probe_that_hangs_up_leaves_no_traceback(capsys):
    handlers, has_left = queue.SimpleQueue(), threading.Event()

    def page(_accept):
        handlers.put(threading.current_thread())
        has_left.wait(20)
        return OK

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = serve_pages(listener, {"/healthz": page})
        with socket.create_connection(listener.getsockname()) as caller:
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            caller.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
            handler = handlers.get(timeout=20)
        has_left.set()
        handler.join()
        server.shutdown()
    assert capsys.readouterr().err == ""
