"""`kvpool replay`: how it reads traces, what it prints, and the hit rates that it measures."""

import bz2
import functools
import gzip
import json
import lzma
import sys
from pathlib import Path

import pytest

from kvpool_server.cli import main
from kvpool_server.replay.player import Player, replay
from kvpool_server.replay.trace import read_trace

TRACES = Path(__file__).resolve().parents[3] / "shared" / "traces"
# Capacity: the hit rates of independent simulations of prefix LRU and of hit density, in percent.
REFERENCE = {
    "conversation": {
        1708: (5.44, 10.94),
        3417: (8.01, 15.24),
        8544: (20.22, 22.86),
        17089: (28.82, 30.23),
    },
    "coding_agent": {
        3101: (42.52, 51.66),
        7754: (74.16, 76.69),
        15508: (90.67, 90.66),
        38770: (95.48, 95.49),
    },
}


def line(*ids, tokens=None):
    """One request of a trace, with these hash ids."""
    tokens = 512 * len(ids) if tokens is None else tokens
    return json.dumps({"timestamp": 0, "input_length": tokens, "hash_ids": ids}).encode() + b"\n"


# Of 10 blocks, a pool of 3 hits 4 and a large one 5.
SMALL = line(1, 2, 3) + line(4) + line(1, 2, 3) + line(5, 6, tokens=1023) + line(1, 2)


@pytest.fixture
def run(tmp_path, capsys):
    """A function that replays a trace's bytes, and returns the exit code, stdout and stderr."""

    def run(content, *flags, capacity="100"):
        trace = tmp_path / "trace"
        if content is not None:
            trace.write_bytes(content)
        code = main(["replay", str(trace), "--capacity-blocks", capacity, *map(str, flags)])
        return code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "encode",
    [
        bytes,
        gzip.compress,
        lzma.compress,
        lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n \r\n"),
    ],
    ids=["plain", "gzip", "xz", "bom_crlf_blank"],
)
def test_a_traces_compression_and_encoding_are_detected_from_its_content(run, encode):
    code, out, err = run(encode(SMALL), "--json")
    result = json.loads(out)
    assert (code, result["hit_rate"], result["requests"], result["eviction"]) == (0, 0.5, 5, "lru")
    assert "100%" in err


def test_several_capacities_give_a_curve(run):
    curve = json.loads(run(SMALL, "3", "--json", capacity="100,1")[1])["curve"]
    assert [(row["capacity_blocks"], row["hit_blocks"]) for row in curve] == [
        (1, 0),
        (3, 4),
        (100, 5),
    ]
    assert "40.00%" in run(SMALL, capacity="100,3")[1]


def test_prompts_shorter_than_a_block_hit_nothing(run):
    assert json.loads(run(line(1, tokens=9) * 2, "--json")[1])["hit_rate"] == 0


def test_a_trace_of_smaller_blocks_is_refused_and_not_misread(run):
    code, _, err = run(line(*range(64), tokens=1024))
    assert code == 2 and "--block-tokens" in err


def test_the_block_size_can_be_set(run):
    out = run(line(-1, 2**70, tokens=32) * 2, "--block-tokens", 16, "--json")[1]
    assert json.loads(out)["hit_blocks"] == 2


@pytest.mark.parametrize(
    ("prompts", "hit_blocks"),
    [
        ([(1, 2, 3), (1, 3, 2), (1, 3, 2)], 4),
        ([(1, 2), (2, 1)], 0),
        ([(1, 2), (2,)], 0),
        ([(7, 7), (7, 7, 7)], 2),
    ],
)
def test_ids_that_are_not_prefix_chained_hit_only_after_the_same_prefix(run, prompts, hit_blocks):
    code, out, err = run(b"".join(line(*ids) for ids in prompts), "--json")
    assert (code, json.loads(out)["hit_blocks"]) == (0, hit_blocks)
    assert "not prefix-chained" in err


def test_chained_ids_give_no_warning_whatever_stands_for_a_partial_block(run):
    assert "kvpool:" not in run(SMALL + line(1, 4, tokens=600) + line(tokens=0))[2]


@pytest.mark.parametrize(
    ("content", "name"),
    [(SMALL.decode().encode("utf-16"), "UTF-16"), (bz2.compress(SMALL), "bzip2")],
)
def test_a_trace_in_another_format_is_refused_by_that_formats_name(run, content, name):
    code, _, err = run(content)
    assert code == 2 and name in err


@pytest.mark.parametrize(
    "bad",
    [
        b"{",
        b"[1]",
        b"\xff\xfe",
        pytest.param(b"[" * 100_000, id="deep"),
        b'{"hash_ids": [1]}',
        b'{"input_length": 512}',
        b'{"input_length": -1, "hash_ids": []}',
        b'{"input_length": 512, "hash_ids": [[1]]}',
        b'{"input_length": 1024, "hash_ids": [1]}',
    ],
)
def test_a_bad_line_is_reported_by_its_number(run, bad):
    code, out, err = run(line(1) + b"\n" + bad + b"\n" + line(1))
    assert (code, out) == (2, "")
    assert "line 3:" in err


@pytest.mark.parametrize(
    "content",
    [None, b"\n", gzip.compress(SMALL)[:-12], lzma.compress(SMALL)[:-30], b"\x1f\x8b" + SMALL],
    ids=["missing", "empty", "cut_gzip", "cut_xz", "not_gzip"],
)
def test_an_unreadable_trace_is_named(run, content, tmp_path):
    code, _, err = run(content)
    assert code == 2 and str(tmp_path / "trace") in err


@pytest.mark.parametrize("capacity", ["0", "-1", "many", "1,", "1,708", "9" * 30])
def test_a_bad_capacity_is_refused(run, capacity):
    code, _, err = run(SMALL, capacity=capacity)
    assert code == 2 and "--capacity-blocks" in err


def test_the_policy_can_come_from_the_environment(run, monkeypatch):
    monkeypatch.setenv("KVPOOL_EVICTION", "adaptive")
    assert json.loads(run(SMALL, "--json")[1])["eviction"] == "adaptive"
    monkeypatch.setenv("KVPOOL_EVICTION", "fifo")
    code, _, err = run(SMALL)
    assert code == 2 and "lru, adaptive" in err


def test_the_curve_can_be_plotted(run, tmp_path):
    pytest.importorskip("matplotlib")
    assert run(SMALL, "--plot", tmp_path / "curve.png", capacity="100,3")[0] == 0
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_without_matplotlib_names_the_extra(run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, out, err = run(SMALL, "--plot", tmp_path / "curve.png")
    assert (code, out) == (2, "") and "'.[plot]'" in err


@functools.cache
def prompts_of(name):
    if not (path := TRACES / f"{name}.jsonl.xz").exists():
        pytest.skip(f"needs the public trace ../shared/traces/{path.name}")
    return read_trace(path).prompts


@functools.cache
def hit_percent(name, capacity, eviction, requests):
    return 100 * replay(prompts_of(name)[:requests], capacity, eviction).hit_rate


@pytest.mark.slow
@pytest.mark.parametrize(("name", "capacity"), [(n, c) for n in REFERENCE for c in REFERENCE[n]])
def test_both_policies_reach_their_reference(name, capacity):
    lru, density = REFERENCE[name][capacity]
    assert hit_percent(name, capacity, "lru", None) == pytest.approx(lru, abs=0.2)
    assert hit_percent(name, capacity, "adaptive", None) >= density - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("eviction", ["lru", "adaptive"])
@pytest.mark.parametrize(
    ("name", "capacity", "requests"), [("conversation", 3417, None), ("coding_agent", 7754, 3000)]
)
def test_the_estimate_is_near_a_full_replay(name, capacity, requests, eviction):
    """`benchmarks/hit_rate.py estimate` takes the longer trace whole."""
    player = Player(capacity, eviction, seed=7)
    for prompt in prompts_of(name)[:requests]:
        player.play(prompt)
    estimate = dict(player.core.table.estimated_hit_rates)
    for factor in (0.5, 2, 4, 8):
        full = hit_percent(name, int(factor * capacity), eviction, requests)
        assert 100 * estimate[factor] == pytest.approx(full, abs=2)
