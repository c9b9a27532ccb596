"""`kvpool capture`: the master's log of calls, the requests in it, and a live pool's trace."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from support.core import BLOCK_BYTES, Master, chain
from support.pool import read_samples, run_kvpool, wait_until
from support.sizing import DENSE, capturing, chat_prompts, plan, write_model

from kvpool_client import Agent
from kvpool_client._common.protocol.constants import SERVICE
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.capture.requests import RequestAssembler
from kvpool_server.master.observe import capture

VALUE = bytes(16 << 10)


def read(master, cursor=b""):
    return pb.CaptureReply.FromString(master.core.call_log.read(cursor))


def test_the_master_records_only_while_someone_reads():
    master = Master(100 * BLOCK_BYTES)
    master.put(chain("before", 2))
    assert master.core.call_log.size_bytes == 0
    cursor = read(master).cursor
    master.locate(chain("before", 3))
    reply = read(master, cursor)
    (call,) = reply.calls
    assert (call.found_keys, call.block_bytes, reply.has_gap) == (2, BLOCK_BYTES, False)
    assert read(master, cursor) == reply and not read(master, reply.cursor).calls

    master.tick(capture.IDLE_S + 1)
    master.locate(chain("before", 3))
    assert master.core.call_log.size_bytes == 0
    assert read(master, reply.cursor).has_gap


def test_a_reader_that_falls_behind_loses_calls_and_is_told():
    master, keys = Master(BLOCK_BYTES), chain("long", 10_000)
    cursor = read(master).cursor
    for _ in range(150):
        master.locate(keys)
        assert master.core.call_log.size_bytes <= capture.MAX_BYTES
    replies = [read(master, cursor)]
    while replies[-1].has_more:
        replies.append(read(master, replies[-1].cursor))
    assert [reply.has_gap for reply in replies] == [True] + [False] * (len(replies) - 1)
    assert 95 < sum(len(reply.calls) for reply in replies) < 110
    assert max(reply.ByteSize() for reply in replies) < 2 << 20


@pytest.mark.parametrize("cursor", [b"?", bytes(16), b"\xff" * 16])
def test_an_unknown_cursor_is_a_gap(cursor):
    assert read(Master(BLOCK_BYTES), cursor).has_gap


def test_no_text_leaves_the_master():
    master = Master(100 * BLOCK_BYTES)
    cursor = read(master).cursor
    master.put(chain("a", 1), policy=pb.Policy(tags=["secret"], request_id="secret"))
    master.ask([], admit=pb.Admit(request_id="secret", sequence_id="secret", prompt_tokens=5))
    reply = read(master, cursor)
    assert len(reply.calls) == 2 and b"secret" not in reply.SerializeToString()


def test_an_engines_calls_become_one_request_each():
    master = Master(100 * BLOCK_BYTES)
    for number in (0, 1):
        master.core.namespaces.describe(pb.Namespace(id=bytes([number]) * 16, model="m"))
    cursor = read(master).cursor
    first, answer = chain("system", 2) + chain("first", 2), chain("answer", 2)
    second = chain("system", 2) + chain("second", 2)
    for _ in range(2):  # Both wait, and locate in two cache groups.
        for namespace in (0, 1):
            master.locate(first, namespace=namespace)
            master.locate(second, namespace=namespace)
        master.wait(1.5)
    master.ask(second, admit=pb.Admit(prompt_tokens=70, block_tokens=16))
    master.ask(first, admit=pb.Admit(prompt_tokens=75, held_tokens=32, block_tokens=16))
    master.put(first[:2])
    master.put(second[:2])
    master.put(first[2:], after=first[1])
    master.put(second[2:3], after=second[1])  # It is aborted before its last block.
    master.put(first[3:], namespace=1)
    master.put(answer, after=first[-1])
    master.ask([], admit=pb.Admit(prompt_tokens=9, block_tokens=16))
    master.locate(chain("aborted", 3))

    assembler = RequestAssembler()
    for call in read(master, cursor).calls:
        assembler.add(call)
    assert not [*assembler.take_closed()]
    assert [
        (r.keys, r.prompt_blocks, r.stored_blocks, r.prompt_tokens, r.held_tokens)
        for r in assembler.take_closed(closes_all=True)
    ] == [(second, 4, 3, 70, 0), (first + answer, 4, 6, 75, 32), ([], 0, 0, 9, 0)]


def get_all(agent, keys):
    return sum(agent.get(keys, [bytearray(VALUE) for _ in keys]))


def get_and_put_all(agent, keys):
    hits = get_all(agent, keys)
    agent.put(keys, [VALUE] * len(keys))
    return hits


def get_the_hit_and_put_the_rest(agent, keys):
    hits = agent.match_prefix(keys)
    hits = get_all(agent, keys[:hits]) if hits else 0
    if rest := keys[hits:]:
        agent.put(rest, [VALUE] * len(rest), after=keys[hits - 1] if hits else None)
    return hits


def serve(pool, prompts, way):
    """Returns the hit rate."""
    hits = blocks = 0
    with Agent(pool.address, "secret name", 10) as agent:
        for number, prompt in enumerate(prompts):
            hits += way(agent, [f"secret {block}" for block in prompt])
            blocks += len(prompt)
            if number % 10 == 9:  # Or a busy host's disk would fall behind.
                wait_until(lambda: has_saved_all(pool.status()))
    return hits / blocks


def has_saved_all(status):
    return (
        status["copied_bytes"]["save"] >= status["put_bytes"] or status["failures"]["disk_behind"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "eviction", "earlier"),
    [(get_and_put_all, "adaptive", 0), (get_the_hit_and_put_the_rest, "lru", 300)],
)
def test_a_plan_and_the_estimate_predict_a_live_pool(cluster, tmp_path, way, eviction, earlier):
    """With `earlier` requests, the capture begins on a full pool and the master is new."""
    flags = ("--disk", tmp_path / "disk", "--disk-size", "10MB")
    pool = cluster.master("--eviction", eviction)
    cluster.node(pool, "2MB", *flags)
    prompts = [*chat_prompts(earlier + 400, 80)]
    if earlier:
        serve(pool, prompts[:earlier], way)
        pool.wait_until_logged()
        pool.kill()
        pool.start()
        wait_until(lambda: pool.status()["disk_blocks"] and pool.status()["blocks"])
        pool.wait_until_rebuilt()
    with capturing(pool, trace := tmp_path / "trace.jsonl.gz"):
        actual = serve(pool, prompts[earlier:], way)

    model = write_model(tmp_path / "model", DENSE)
    document = plan(
        model, trace, "--memory", "2MB", "--disk", "0,10MB,20MB", "--eviction", eviction
    )
    alone, both, larger = document["curve"]
    status = pool.status()
    assert document["requests"] == 400 and status["disk_evictions"] > 0
    assert both["hit_rate"] == pytest.approx(actual, abs=0.02)
    assert status["estimated_hit_rate"]["1"] == pytest.approx(actual, abs=0.02)
    assert alone["hit_rate"] < actual - 0.2
    by_disk = read_samples(pool.metrics_text())["kvpool_estimated_hit_rate_by_disk", "2"]
    assert by_disk == pytest.approx(larger["hit_rate"], abs=0.02) and by_disk > actual
    assert "8x the disk" in run_kvpool("status", "--master", pool.address).stdout
    assert b"secret" not in gzip.decompress(trace.read_bytes())
    assert run_kvpool("replay", trace, "--capacity-blocks", "100").returncode == 0


def test_two_captures_of_the_same_traffic_share_no_id(pool, namespace, tmp_path):
    paths = [tmp_path / "one", tmp_path / "two"]
    with capturing(pool, paths[0]), capturing(pool, paths[1]):
        for name in (namespace, namespace, f"{namespace}2"):
            with Agent(pool.address, name, 10) as agent:
                get_and_put_all(agent, ["a", "b"])
    one, two = (
        [json.loads(line)["hash_ids"] for line in p.read_text().splitlines()] for p in paths
    )
    for ids in (one, two):
        assert len(ids) == 3 and ids[0] == ids[1] != ids[2]
    assert not {*one[0], *one[2]} & {*two[0], *two[2]}


def test_a_capture_keeps_its_file_and_fails_when_the_master_dies(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("KVPOOL_TIMEOUT_S", "1")
    pool = cluster.serve("1MB")
    with capturing(pool, tmp_path / "trace", exit_code=1) as process:
        pool.kill()
    assert "lacks some requests" in process.errors and (tmp_path / "trace").exists()


def test_a_capture_of_an_idle_pool_ends_by_itself_and_says_so(pool, tmp_path):
    result = run_kvpool("capture", "--seconds", "0.2", tmp_path / "t", "--master", pool.address)
    assert result.returncode == 0 and "no traffic" in result.stderr


def test_a_bad_file_or_time_is_refused_and_no_file_is_overwritten(pool, tmp_path, refusal):
    command = ("capture", "--master", pool.address, "--seconds")
    (old := tmp_path / "old").write_text("kept")
    assert "exists already" in refusal(*command, "1", old) and old.read_text() == "kept"
    assert "cannot write" in refusal(*command, "1", tmp_path / "no folder" / "trace")
    assert "cannot write" in refusal(*command, "1", tmp_path)
    for seconds in ("0", "soon", "nan"):
        assert "--seconds" in refusal(*command, seconds, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_an_old_master_is_named_as_the_cause(tmp_path, refusal):
    server = grpc.server(ThreadPoolExecutor(1))
    hello = {"Hello": grpc.unary_unary_rpc_method_handler(lambda *_: b"")}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, hello)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        error = refusal(
            "capture", "--seconds", "1", tmp_path / "t", "--master", f"127.0.0.1:{port}"
        )
    finally:
        server.stop(0)
    assert "too old" in error and not (tmp_path / "t").exists()
