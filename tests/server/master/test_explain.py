"""Finding a request by its ids, and its timeline, in a core with no network."""

import pytest
from support.core import BLOCK_BYTES, Master

from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.explain import _describe_request
from kvpool_server.master.checks import NotFound
from kvpool_server.master.observe.explain import explain
from kvpool_server.validation import BadRequest

IDS = ["cmpl-a", "chatcmpl-b", "resp_c_0", "resp_c_1", "embd-d-0", "embd-d-1", "chatcmpl-e_0"]
IDS += ["chatcmpl-f-0", "g_0", "cmpl-both", "chatcmpl-both", "cmpl-cmpl-a"]


def report(master, id_, **timeline):
    names = {"request_id": id_, "sequence_id": f"{id_}-0-0123abcd"}
    master.send(dump_reports=[pb.DumpReport(**names, hash_bytes=1, timeline=timeline)])


def explained(master, id_):
    core = master.core
    return explain(pb.ExplainRequest(request_id=id_), core.misses, core.dump_reports)


@pytest.fixture
def master():
    master = Master(BLOCK_BYTES)
    for id_ in IDS:
        master.ask([], admit=pb.Admit(request_id=id_, sequence_id=id_))
        report(master, id_)
    return master


@pytest.mark.parametrize(
    ("given", "found"),
    [
        *((given, "cmpl-a") for given in ("cmpl-a", "a", "cmpl-a-0", "cmpl-a-0-0123abcd")),
        ("b", "chatcmpl-b"),
        ("resp_c", "resp_c_0 resp_c_1"),
        *((given, "embd-d-0 embd-d-1") for given in ("embd-d", "d")),
        *((given, "chatcmpl-e_0") for given in ("chatcmpl-e", "e")),
        ("12_g", "g_0"),
        ("both", "cmpl-both chatcmpl-both"),
    ],
)
def test_a_request_is_found_by_the_id_that_was_seen_or_sent(master, given, found):
    assert [each["sequence_id"] for each in explained(master, given)["sequences"]] == found.split()


@pytest.mark.parametrize("given", ["", "f", "chatcmpl-f", "cmpl-a-1", "cmpl-b", "resp", ".*"])
def test_an_id_that_is_only_similar_finds_nothing(master, given):
    with pytest.raises(NotFound):
        explained(master, given)


def test_a_request_whose_admission_was_lost_still_has_its_timeline(master):
    report(master, "cmpl-lost", spans=[{"name": "lookup", "duration_us": 2500, "has_failed": True}])
    [lines] = map(list, _describe_request(explained(master, "lost")))
    assert "no record of its tokens" in lines[0]
    assert lines[2].endswith("2.5 ms  lookup: the master did not answer")


def test_an_older_masters_answer_is_printed(master):
    [lines] = map(list, _describe_request({"sequences": explained(master, "a")["sequences"]}))
    assert "admitted" in lines[0] and "no timeline" in lines[-1].lower()


@pytest.mark.parametrize(
    "spans", [[{}] * 33, [{"transfers": [{}] * 17}], [{"name": "x" * (64 << 10)}]], ids=range(3)
)
def test_a_timeline_has_limits(master, spans):
    with pytest.raises(BadRequest, match="at most"):
        report(master, "large", spans=spans)
