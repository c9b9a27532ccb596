"""The hit rate, its upper bound and the prefill time saved, in a core on a moved clock."""

import pytest
from support.core import BLOCK_BYTES, Master, chain

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.status import _describe
from kvpool_server.master.observe import prompts

A, B = chain("a", 4), chain("b", 4)


@pytest.fixture
def master():
    master = Master(4 * BLOCK_BYTES)
    master.core.namespaces.describe(pb.Namespace(id=bytes(16), fields={"a": "b"}, model="llama"))
    return master


def admit(master, id_="r", keys=(), **fields):
    fields = {"prompt_tokens": 100, "block_tokens": 16, **fields}
    master.ask(keys, admit=pb.Admit(request_id=id_, **fields))


def report(master, id_="r", **fields):
    fields = {"finished": True, "namespace_id": bytes(16), **fields}
    master.send(dump_reports=[pb.DumpReport(request_id=id_, hash_bytes=1, **fields)])


def figures(master, *names):
    return tuple(master.status()["prompts"][name] for name in names)


@pytest.mark.parametrize(("loaded", "supplied"), [(64, 64), (16, 16), (0, 0), (128, 64)])
def test_only_loaded_tokens_count_and_only_once(master, loaded, supplied):
    admit(master, held_tokens=16, hit_tokens=64)
    report(master, finished=False)
    assert figures(master, "tokens", "hit_rate") == (0, None)
    for _ in range(2):
        report(master, loaded_tokens=loaded)
        assert figures(master, "tokens", "held_tokens", "supplied_tokens") == (100, 16, supplied)
    assert figures(master, "hit_rate", "best_hit_rate") == (supplied / 100, 0.64)


def test_a_request_counts_while_it_still_runs(master):
    admit(master, "miss")
    admit(master, hit_tokens=64)
    report(master, finished=False, loaded_tokens=64)
    assert figures(master, "hit_rate") == (0.32,)


@pytest.mark.parametrize(("held", "barred", "counted"), [(0, 99, 0), (32, 67, 0), (0, 50, 100)])
def test_a_request_that_may_load_nothing_is_left_out_of_the_new_figure_only(
    master, held, barred, counted
):
    admit(master, held_tokens=held, barred_tokens=barred)
    assert figures(master, "tokens") == (counted,)
    assert master.status()["models"][0]["lookup_tokens"] == 100 - held


def test_a_prompt_that_the_engine_holds_whole_counts(master):
    admit(master, held_tokens=99)
    assert figures(master, "tokens", "held_tokens") == (100, 99)


def test_the_best_rate_has_evicted_and_skipped_blocks_but_no_new_text(master):
    master.put(A)
    master.put(B)
    admit(master, keys=[*A[:2], *chain("new", 2)], skipped_tokens=16)
    assert figures(master, "hit_rate", "best_hit_rate") == (0, 0.48)


def test_the_time_saved_follows_long_prefills_and_waits_for_the_first(master):
    admit(master, prompt_tokens=2001, hit_tokens=2000)
    report(master, loaded_tokens=2000)
    assert "prefill saved unknown" in next(_describe(master.status()))
    report(master, "long", timeline=pb.Timeline(prefill_tokens=10_000, prefill_us=10**7))
    assert figures(master, "saved_seconds") == (pytest.approx(2),)
    for _ in range(20):  # These take 20 times as long for each token.
        report(master, "short", timeline=pb.Timeline(prefill_tokens=16, prefill_us=320_000))
    admit(master, prompt_tokens=2001, hit_tokens=2000)
    report(master, loaded_tokens=2000)
    assert figures(master, "saved_seconds") == (pytest.approx(4, rel=0.01),)


def test_the_loads_of_dead_engines_are_forgotten(master, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_AWAITED_LOADS", 2)
    for id_ in "abc":
        admit(master, id_, hit_tokens=16)
    for id_ in "abc":
        report(master, id_, loaded_tokens=16)
    assert figures(master, "tokens", "supplied_tokens") == (200, 32)


def test_status_leads_with_the_one_rate_and_counts_only_bytes_that_moved(master):
    master.put(A)
    for _ in range(5):
        master.locate(A)
    admit(master, held_tokens=16, hit_tokens=64)
    report(master, loaded_tokens=48)
    status = master.status()
    status["transfers"] = [
        {"direction": "get", "path": "shm", "moved_bytes": 3 * BLOCK_BYTES, "staged_bytes": 0}
        | {"seconds": {"count": 0, "sum": 0, "buckets": {"1": 0}}}
    ]
    lines = [*_describe(status)]
    assert lines[0].startswith("Hit rate   48.0% of prompt tokens came from the pool")
    assert lines[1].endswith("48 from the pool, 16 from engines' own caches, 36 computed")
    assert "Lookups    20 keys, 20 hits" in lines
    assert "Bytes      16.0 KiB put, 12.0 KiB got, 0 B spared" in lines

    del status["prompts"]  # As from an older master.
    text = "\n".join(_describe(status))
    assert "too old" in text and "Tokens looked up" in text and "76.2%" in text
