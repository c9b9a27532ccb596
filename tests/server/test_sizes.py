"""Tests that a size gives the same number of bytes from a flag, a variable, a file or an agent."""

import contextlib
import json
import re

import pytest
import yaml
from support.pool import Daemon, run_kvpool

from kvpool_client import Agent, ConfigError
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_server.sizes import parse_size

GB = 1 << 30
SPELLINGS = {
    32212254720: 30 * GB,
    "3355443200": 3200 << 20,
    "1GB": GB,
    "20 GB": 20 * GB,
    "1024MB": GB,
    "1073741824B": GB,
    "1.5gb": 3 * GB // 2,
    "1tb": 1 << 40,
    "1e9": 10**9,
    5e9: 5 * 10**9,
    "1G": GB,
    "4GiB": 4 * GB,
    " 8 kib\n": 8192,
    "2\N{NO-BREAK SPACE}MiB": 2 << 20,
    "0.5 TiB": 1 << 39,
    "64kb": 65536,
    "0": 0,
}
NOT_SIZES = [
    "",
    "GB",
    "-1GB",
    "1 PB",
    "1,5GB",
    "nan",
    "inf",
    "1GB 2MB",
    "0x10",
    True,
    "1e99",
    "٤GB",
]


@pytest.mark.parametrize(("typed", "size_bytes"), SPELLINGS.items())
def test_every_spelling_reads_the_same_locally_and_through_an_agent(pool, typed, size_bytes):
    assert parse_size("setting", typed) == size_bytes
    with Agent(pool.address, local_buffer_size=typed) as agent:
        assert agent._transfers.transports.nics.staging_bytes.result() == (size_bytes or 64 << 20)


@pytest.mark.slow
@pytest.mark.parametrize(("typed", "size_bytes"), SPELLINGS.items())
def test_every_spelling_reads_the_same_from_a_file_a_variable_and_a_flag(
    config_check, tmp_path, monkeypatch, typed, size_bytes
):
    for name, dump in (("sizes.json", json.dumps), ("sizes.yaml", yaml.safe_dump)):
        (tmp_path / name).write_text(dump({"global_segment_size": typed}))
        assert config_check(tmp_path / name)["global_segment_size"] == size_bytes
    monkeypatch.setenv("KVPOOL_LOCAL_BUFFER_SIZE", str(typed))
    monkeypatch.setenv("MOONCAKE_GLOBAL_SEGMENT_SIZE", str(typed))
    shown = config_check(f"--client-cap={typed}")
    names = ("local_buffer_size", "global_segment_size", "client_cap")
    assert [shown[name] for name in names] == [size_bytes] * 3


@pytest.mark.slow
def test_every_spelling_reads_the_same_from_the_connectors_config(pool):
    pytest.importorskip("vllm")
    from kvpool_client.vllm._options import Options

    for typed, size_bytes in SPELLINGS.items():
        extra = {"master": pool.address, "global_segment_size": typed}
        settings = Options.read(extra, "kv_both").settings
        with contextlib.closing(MasterClient(settings)) as master:
            assert master.parse_sizes(settings.typed_sizes())["global_segment_size"] == size_bytes


def test_an_error_names_the_file_or_variable_too(refusal, tmp_path, monkeypatch):
    file = tmp_path / "sizes.json"
    file.write_text('{"local_buffer_size": 5.0}')
    error = refusal("config", "check", file)
    assert f"{file}: local_buffer_size='5.0'" in error and "Did you mean 5.0GB?" in error
    monkeypatch.setenv("KVPOOL_DISK_SIZE", "4 gigs")
    assert "KVPOOL_DISK_SIZE='4 gigs' is not a size" in refusal("config", "check")


@pytest.mark.parametrize("typed", NOT_SIZES)
def test_an_error_names_the_setting_and_the_value(pool, typed):
    with pytest.raises(ConfigError, match=re.escape(f"global_segment_size={str(typed)!r}")):
        Agent(pool.address, global_segment_size=typed)


def test_a_bare_small_number_gets_a_hint():
    with pytest.raises(ConfigError, match=r"Did you mean 5\.0GB"):
        parse_size("setting", 5.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "typed", ["1572864", "1.5mb", "1536 KiB", "1.5M", "1572864B", "1.572864e6"]
)
def test_a_flag_a_variable_and_an_agent_lend_the_same(cluster, typed):
    pool = cluster.serve(typed)
    flags = ("--master", pool.address, "--socket-dir", cluster.socket_dir)
    node = Daemon("node", *flags, env={"KVPOOL_SEGMENT_SIZE": typed})
    try:
        with Agent(pool.address, global_segment_size=typed, socket_dir=cluster.socket_dir):
            assert [row["capacity_bytes"] for row in pool.status()["nodes"]] == [1572864] * 3
    finally:
        node.kill()


def test_a_bad_flag_names_itself_without_a_traceback():
    ran = run_kvpool("serve", "--segment-size", "4 gigs")
    assert ran.returncode == 2
    assert ran.stderr.startswith("kvpool: --segment-size='4 gigs' is not a size")
