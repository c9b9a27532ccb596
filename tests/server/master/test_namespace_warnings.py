"""What the master tells an engine whose namespaces almost equal another engine's."""

from support.core import Master

from kvpool_client._common.protocol.keys import make_namespace
from kvpool_client._proto import kvpool_pb2 as pb


def hello(master, formats=("a", "b", "c"), **fields):
    """Describes an engine with a cache group of each format, and returns the warnings."""
    shared = {"weights": "w", "dtype": "float16"} | fields
    namespaces = [
        make_namespace(shared | {"cache_group": f"{number} full", "block_format": block_format})
        for number, block_format in enumerate(formats)
    ]
    reply = master.core.hello(pb.HelloRequest(protocol_version=1, namespaces=namespaces))
    return [warning.partition("with this one")[2] for warning in reply.warnings]


def test_each_cache_group_that_differs_is_named():
    master = Master()
    assert hello(master) == hello(master) == hello(master, "xyz", weights="other") == []
    assert hello(master, "ayz") == [
        " in cache group '1 full': block_format is 'y' here and 'b' there.",
        " in cache group '2 full': block_format is 'z' here and 'c' there.",
    ]


def test_a_difference_that_every_group_has_is_given_once():
    master = Master()
    hello(master)
    assert hello(master, dtype="bfloat16") == [
        " in cache group '0 full': dtype is 'bfloat16' here and 'float16' there."
    ]


def test_a_field_that_only_the_other_engine_has_is_a_difference():
    master = Master()
    hello(master, "a", settings="x=1")
    assert hello(master, "a") == [": settings is None here and 'x=1' there."]
