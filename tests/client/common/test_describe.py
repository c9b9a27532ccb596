"""A client's namespaces reach the master, whenever it describes them."""

import contextlib

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.protocol.keys import make_namespace
from kvpool_client._common.rpc import master_client
from kvpool_client._proto import kvpool_pb2 as pb


def test_namespaces_that_are_described_during_a_hello_go_with_the_next_call(pool, namespace):
    """An engine learns its namespaces just as its first request makes it connect."""
    late = [make_namespace({"name": namespace})]

    class Overtaken(master_client._GrpcConnection):
        def call(self, method, request, deadline):
            if isinstance(request, pb.HelloRequest) and not request.namespaces:
                client.describe(late)
            return super().call(method, request, deadline)

    client = master_client.MasterClient(Settings(pool.address, timeout_s=20), connect=Overtaken)
    with contextlib.closing(client):
        client.exchange([])
        client.exchange([])
    assert {"name": namespace} in [each["fields"] for each in pool.status()["namespaces"]]
