"""Tests the master's Score RPC and the router's use of it. Two nodes stand for two hosts."""

import contextlib
import random

import pytest
from support.pool import Cluster, wait_until
from support.router import ask

from kvpool_client import Agent, ConfigError
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_client._common.protocol.keys import make_namespace, pack_keys
from kvpool_client._common.protocol.messages import commit_request
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.route.hashes import TokenizedPrompt, block_hashes

pytestmark = pytest.mark.slow

FIELDS = {"hash_algorithm": "sha256", "hash_root": "00", "hash_span": "16+0", "block_size": "16"}


class Host:
    """One host: a node, and a client that makes the calls of an engine on that host."""

    def __init__(self, pool, cluster):
        self.node = cluster.node(pool)
        settings = Settings(master=pool.address, socket_dir=str(cluster.socket_dir))
        self.master = MasterClient(settings, [make_namespace(FIELDS)])
        wait_until(lambda: self.store(make_namespace({}), random.randbytes(32)))
        self.segments = [node.segment_id for node in self.master.local_nodes]

    def store(self, namespace, keys):
        count = len(keys) // 32
        reserve = pb.Reserve(sizes=(64).to_bytes(4, "little") * count, lease_ms=10_000)
        request = pb.Request(namespace_id=namespace.id, keys=keys, reserve=reserve)
        (reply,) = self.master.exchange([request])
        rows = b"\1" * count
        (commit,) = self.master.exchange([commit_request(request, reply, rows, rows)])
        return commit.outcomes == bytes([pb.STORED]) * count

    def report(self, response_id, _):
        origin = {"namespace_id": make_namespace(FIELDS).id, "local_segments": self.segments}
        report = pb.DumpReport(request_id=response_id, finished=True, hash_bytes=32, **origin)
        self.master.exchange([], [report])

    def score(self, **fields):
        return self.master.score(pb.ScoreRequest(**fields))


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """The master and two hosts."""
    with contextlib.ExitStack() as stack:
        folders = [tmp_path_factory.mktemp("host") for _ in range(2)]
        clusters = [stack.enter_context(contextlib.closing(Cluster(f))) for f in folders]
        pool = clusters[0].master()
        hosts = [Host(pool, cluster) for cluster in clusters]
        yield pool, *hosts
        for host in hosts:
            host.master.close()


@pytest.mark.parametrize("seed", range(20))
def test_a_host_scores_what_it_holds_before_the_first_gap(deployment, seed):
    _, *hosts = deployment
    rng = random.Random(seed)
    namespace = make_namespace({"seed": str(seed)})
    holders = {rng.randbytes(32): rng.choices([0, 1, None], [8, 8, 1])[0] for _ in range(30)}
    for key, holder in holders.items():
        assert holder is None or hosts[holder].store(namespace, key)
    groups = [{0}, {1}, {0, 1}, set()]
    named = [pb.Host(segments=[7, *(s for h in g for s in 2 * hosts[h].segments)]) for g in groups]
    keys = b"".join(holders)
    places = [*holders.values()]
    reply = hosts[0].score(
        namespace_id=namespace.id,
        keys=keys,
        item_namespace_id=namespace.id,
        item_keys=keys,
        hosts=named,
    )
    prefix = places[: [*places, None].index(None)]
    assert reply.prefix_blocks == len(prefix)
    for group, score in zip(groups, reply.scores, strict=True):
        assert score.prefix_blocks == sum(place in group for place in prefix)
        assert [*score.items] == [place in group for place in places]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"keys": bytes(31)}, "keys of 32 bytes"),
        ({"keys": bytes(32)}, "namespace id"),
        ({"item_keys": bytes(32 * 4097)}, "at most 4096"),
        ({"hosts": [pb.Host()] * 1025}, "at most 1024 hosts"),
    ],
    ids=["key", "namespace", "items", "hosts"],
)
def test_a_malformed_request_is_refused(deployment, fields, message):
    with pytest.raises(ConfigError, match=message):
        deployment[1].score(**fields)


def let_router_learn_hosts(router, engines):
    for number in range(4):
        ask(router.client, f"so that it learns the hosts {number}")
    wait_until(lambda: all(engine.has_listed_models for engine in engines))  # It does that last.


def test_the_router_sends_a_prefix_or_an_image_to_the_host_that_holds_it(
    deployment, scripted, route
):
    pool, *hosts = deployment
    engines = [scripted(), scripted()]
    router = route(pool, engines)
    for engine, host in zip(engines, hosts, strict=True):
        engine.on_answer = host.report
    let_router_learn_hosts(router, engines)
    for number, holder in enumerate([1, 1, 0, 0]):
        text = f"{number} " * 100
        hashes = block_hashes(FIELDS, TokenizedPrompt([*text.encode()]))
        assert hosts[holder].store(make_namespace(FIELDS), pack_keys(hashes))
        assert ask(router.client, text + "and more")[1] == engines[holder].url
    for number, holder in enumerate([0, 0, 1, 1]):
        places = {"image": [{"offset": 10, "length": 80}]}
        features = {"mm_hashes": {"image": [f"hash {number}"]}, "mm_placeholders": places}
        for engine in engines:
            engine.rendered = {"token_ids": [*range(100)], "features": features}
        assert hosts[holder].store(*encoder_keys(FIELDS, [f"hash {number}"]))
        image = {"type": "image_url", "image_url": {"url": f"data:,{number}"}}
        assert ask(router.client, [{"role": "user", "content": [image]}])[1] == engines[holder].url


def test_the_base_models_blocks_do_not_draw_a_lora_request(deployment, scripted, route):
    pool, *hosts = deployment
    engines = [scripted(), scripted()]
    router = route(pool, engines)
    for engine, host in zip(engines, hosts, strict=True):
        engine.on_answer, engine.adapters = host.report, ["tuned"]
    let_router_learn_hosts(router, engines)
    texts = [f"base {number} " * 30 for number in range(4)]
    for text in texts:
        hashes = block_hashes(FIELDS, TokenizedPrompt([*text.encode()]))
        assert hosts[1].store(make_namespace(FIELDS), pack_keys(hashes))
    assert {ask(router.client, text)[1] for text in texts[:2]} == {engines[1].url}
    assert len({ask(router.client, text, model="tuned")[1] for text in texts[2:]}) == 2


def test_what_cannot_be_loaded_scores_nothing(deployment):
    host, key = deployment[1], bytes(32)
    blocks, items = (make_namespace({"paused": name}) for name in ("blocks", "items"))
    assert host.store(blocks, key) and host.store(items, key)

    def score_after(namespace, **pause):
        host.master.pause(pb.PauseRequest(namespace_ids=[namespace.id], **pause))
        fields = {"namespace_id": blocks.id, "item_namespace_id": items.id}
        reply = host.score(**fields, keys=key, item_keys=key, hosts=[{"segments": host.segments}])
        return reply.prefix_blocks, reply.scores[0].prefix_blocks, *reply.scores[0].items

    assert score_after(blocks, saves=True) == (1, 1, 1)
    assert score_after(blocks, loads=True) == (0, 0, 1)
    assert score_after(items, loads=True) == (0, 0, 0)
    assert score_after(blocks, loads=True, undo=True) == (1, 1, 0)


def test_a_silent_node_holds_nothing(deployment):
    _, host, other = deployment
    namespace, key = make_namespace({"case": "silent"}), bytes(32)
    assert other.store(namespace, key)
    fields = {
        "namespace_id": namespace.id,
        "keys": key,
        "hosts": [pb.Host(segments=other.segments)],
    }
    assert host.score(**fields).scores[0].prefix_blocks == 1
    other.node.freeze()
    wait_until(lambda: host.score(**fields).scores[0].prefix_blocks == 0)
    other.node.thaw()
    wait_until(lambda: host.score(**fields).scores[0].prefix_blocks == 1)


def test_a_host_also_holds_what_is_only_on_its_disk(cluster, tmp_path):
    pool = cluster.serve("4MB", "--disk", tmp_path / "disk", "--disk-size", "64MB")
    keys, block = [str(number) for number in range(12)], bytes(1 << 20)
    master = MasterClient(Settings(master=pool.address))
    with Agent(pool.address, "disk") as agent, contextlib.closing(master):
        for key in keys:
            agent.put([key], [block])
            wait_until(lambda key=key: pool.status()["disk_blocks"] > int(key))
        (namespace,) = pool.status()["namespaces"]
        master.exchange([])
        (memory,) = master.local_nodes
        request = pb.ScoreRequest(
            namespace_id=bytes.fromhex(namespace["id"]),
            keys=pack_keys(keys),
            hosts=[pb.Host(segments=[memory.segment_id])],
        )
        assert master.score(request).scores[0].prefix_blocks == 12
