"""Tests of the settings' schema, their order of precedence, and files as people save them."""

import dataclasses
import inspect
import json
import logging
import random
import re
import socket
from pathlib import Path

import pytest
from support.pool import Daemon, free_port, wait_until

from kvpool_client import Agent, ConfigError
from kvpool_client._common.config import mooncake
from kvpool_client._common.config.settings import (
    SCHEMA,
    AgentNamespace,
    ConnectorSettings,
    LogSettings,
    MasterSettings,
    NodeSettings,
    Settings,
    names_of,
)
from kvpool_client._common.config.sources import Config, flag_of
from kvpool_server.cli import main
from kvpool_server.master._table import EvictionPolicy

SAMPLES, DOCS = Path(__file__).parent / "settings", Path(__file__).parents[3] / "docs"
SAMPLE_VALUES = {
    "mooncake.json": {
        "master": "127.0.0.1:50051",
        "protocol": "tcp",
        "device_name": "",
        "global_segment_size": 3 << 29,
        "local_buffer_size": 1 << 30,
        "tenant_id": "équipe 007",
    },
    "kvpool.yaml": {
        "master": "pool.example:7451,[::1]:7451",
        "segment_size": 200 << 30,
        "timeout_s": 2.5,
        "shared_memory": False,
        "numa_node": 1,
        "tenant_id": "équipe 007",
    },
}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
HARMLESS_EDITS = [
    lambda text: re.sub(r": (false|[\d.]+)(,?)$", r': " \1 "\2', text, flags=re.M),
    lambda text: text.replace(": ", ":\t"),
    lambda text: text.replace(": ", ":\N{NO-BREAK SPACE}"),
    lambda text: text.replace("tenant_id", "Tenant-ID"),
    lambda text: text.replace("\n}", ", /* the last */\n} // the end"),
    lambda text: text.replace("\n", " \t\n\n"),
    lambda text: "# Written by hand.\n" + text,
    lambda text: text.replace("\n", "\r\n"),
]


@pytest.fixture
def write(tmp_path):
    def write(content, name="settings.conf"):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


@pytest.mark.parametrize("name", SAMPLE_VALUES)
def test_the_samples_read_as_written(config_check, name):
    shown = config_check(SAMPLES / name)
    assert {key: shown[key] for key in SAMPLE_VALUES[name]} == SAMPLE_VALUES[name]
    assert {shown["sources"][key] for key in SAMPLE_VALUES[name]} == {str(SAMPLES / name)}


@pytest.mark.parametrize("name", SAMPLE_VALUES)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, name):
    def read(path):
        config = Config({"config": path})
        return {name: config.get(name).value for name in SCHEMA}

    clean = read(SAMPLES / name)
    for seed in range(40):
        rng, text = random.Random(seed), (SAMPLES / name).read_text()
        for edit in HARMLESS_EDITS:
            text = edit(text) if rng.random() < 0.4 else text
        assert read(write(text.encode(rng.choice(ENCODINGS)))) == clean, seed


@pytest.mark.slow
def test_a_damaged_file_is_read_or_refused_and_never_crashes(write):
    outcomes = set()
    for seed in range(150):
        rng = random.Random(seed)
        data = bytearray((SAMPLES / rng.choice([*SAMPLE_VALUES])).read_bytes())
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice(b'\0\xff\\"{}[]:,&*!#-\n 0')
        try:
            config = Config({"config": write(data)})
            outcomes.add(len([config.get(name) for name in SCHEMA]))
        except ConfigError as error:
            outcomes.add("settings.conf" in str(error))
    assert outcomes == {len(SCHEMA), True}


@pytest.mark.parametrize("text", ["007", "no", "1.10", "1e3", "12:30", "2026-01-02", "a//b#c"])
def test_a_name_stays_the_text_that_was_typed(write, text):
    for content in (f"tenant_id: {text}", {"tenant_id": text}):
        assert Config({"config": write(content)}).get("tenant_id").value == text


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"timeout_s": 2,5}', "line 1, column 17 is not JSON"),
        ('{"master": "a:1"', "is not JSON"),
        ("master: [::1]:7451", "quotes around"),
        (b"\xef\xbb\xbf\r\n", "it is empty"),
        ('{"timeout_s": NaN}', "timeout_s=nan must be a number"),
        ("master = a:1", "not JSON or YAML"),
        ("master: a:1\n---\nmaster: b:1", "several YAML documents"),
        ('{"master": "a:1", "master": "b:1"}', "master is given twice"),
        ("kvpool:\n  master: a:1", "under 'kvpool'"),
        (b"tenant_id: \xe9quipe", "Save the file as UTF-8"),
        pytest.param("#" * 70000, "past the limit", id="long"),
        pytest.param('{"a":' * 9000, "nested too deeply", id="deep"),
        ({"master_server_address": "etcd://a:2379"}, "List the masters"),
        ({"shared_memory": "maybe"}, "shared_memory='maybe' must be true or false"),
        ({"tenant_id": ["a"]}, "must be a string"),
        ({"device_name": {}}, "must be a string"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(refusal, write, content, words):
    path = write(content)
    error = refusal("config", "check", path)
    assert words in error and path in error


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"disk": "/var/kv"}, "go together"),
        ({"namespace_cap": "trial:5GB"}, "FIELD=VALUE:SIZE"),
        ({"tls_ca": "missing.pem"}, "missing.pem"),
        ({"device_name": "a", "device_name_per_gpu": ["b"]}, "only one"),
    ],
)
def test_config_check_refuses_what_a_daemon_or_engine_would(refusal, write, content, words):
    assert words in refusal("config", "check", write(content))


@pytest.mark.parametrize("variable", ["KVPOOL_CONFIG", "MOONCAKE_CONFIG_PATH"])
def test_a_missing_file_is_an_error_even_if_nothing_is_needed_from_it(
    refusal, monkeypatch, tmp_path, variable
):
    monkeypatch.setenv(variable, str(tmp_path / "missing.json"))
    address = f"127.0.0.1:{free_port()}"
    assert f"cannot use {variable}=" in refusal("status", "--master", address)
    with pytest.raises(ConfigError, match="No such file"):
        Agent(address)
    assert Config({"config": ""}).notices() == []


def test_each_source_overrides_the_one_before(config_check, write, monkeypatch):
    def master(*flags):
        shown = config_check(*flags)
        return shown["master"], shown["sources"]["master"]

    monkeypatch.setenv("KVPOOL_MASTER", "")
    assert master() == ("127.0.0.1:7451", "default")
    path = write({"master_server_address": "a:1"}, "a")
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", path)
    assert master() == ("a:1", path)
    path = write("master: b:1", "b")
    monkeypatch.setenv("KVPOOL_CONFIG", path)
    assert master() == ("b:1", path)
    path = write({"master": "c:1", "master_server_address": "theirs:1"}, "c")
    assert master("--config", path) == master(path) == ("c:1", path)
    monkeypatch.setenv("MOONCAKE_MASTER", "d:1")
    assert master(path) == ("d:1", "MOONCAKE_MASTER")
    monkeypatch.setenv("KVPOOL_MASTER", '"e:1"\r')
    assert master(path) == ("e:1", "KVPOOL_MASTER")
    assert master(path, "--master", "f:1") == ("f:1", "flag")
    assert Config({"master": "g:1"}).build(Settings).master == "g:1"


def test_unused_keys_get_one_notice_and_misspelt_ones_a_suggestion(write, monkeypatch):
    monkeypatch.setenv("KVPOOL_SEGMNT_SIZE", "1GB")
    monkeypatch.setenv("KVPOOL_MASTER_ADDRESS", "a:1")
    monkeypatch.setenv("KVPOOL_MASTER_PORT", "tcp://10.0.0.1:7451")  # From Kubernetes.
    keys = ["metadata_server", "global_segmnet_size", "mode", "colour", "listen"]
    path = write(dict.fromkeys(keys, "x"))
    assert Config({"config": path}, names_of(Settings)).notices() == [
        "kvpool ignores 'KVPOOL_MASTER_ADDRESS'. 'kvpool config check' lists the settings.",
        "kvpool ignores 'KVPOOL_SEGMNT_SIZE'. Did you mean KVPOOL_SEGMENT_SIZE?",
        f"kvpool ignores 'global_segmnet_size' in {path}. Did you mean 'global_segment_size'?",
        f"kvpool has no use for these keys in {path}: 'metadata_server', 'mode', 'colour'.",
    ]


def test_a_key_with_no_value_gets_a_notice_if_a_default_takes_its_place(write):
    path = write("segment_size:\ntenant_id: null")
    assert Config({"config": path}).notices() == [
        f"kvpool ignores segment_size in {path}: it has no value."
    ]


def test_a_path_in_a_file_starts_at_the_files_folder(config_check, write, tmp_path):
    shown = config_check(write("socket_dir: sockets"), "--segment-dir", "segments")
    assert (shown["socket_dir"], shown["segment_dir"]) == (str(tmp_path / "sockets"), "segments")


def test_tenant_and_prefix_enter_an_agents_namespace(pool, namespace, write, monkeypatch, caplog):
    # A connector in an earlier test may have handed this logger to vLLM.
    monkeypatch.setattr(logging.getLogger("kvpool_client"), "parent", logging.root)
    content = {"master_server_address": pool.address, "tenant_id": "a", "mode": "embedded"}
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", write(content))

    def has_key(**settings):
        with Agent(namespace=namespace, timeout_s=10, shared_memory=False, **settings) as agent:
            return agent.put(["key"], [b"value"])[0].name == "PRESENT"

    assert [has_key(), has_key(tenant_id="a")] == [False, True]
    assert [has_key(cache_prefix="p"), has_key(tenant_id="b")] == [False, False]
    assert [has_key(tenant_id=""), has_key(tenant_id="default")] == [False, True]
    assert caplog.text.count("no use for") == 1


@pytest.mark.slow
def test_one_file_serves_the_daemons_and_an_agent_whose_child_takes_only_its_own(
    cluster, write, tmp_path, monkeypatch
):
    shared = {"socket_dir": str(cluster.socket_dir), "global_segment_size": "2MB"}
    own = {"eviction": "adaptive", "disk": "disk", "disk_size": "8MB", "segment_size": "3MB"}
    master = cluster.master("--config", write(own))
    path = write({"master_server_address": master.address, **shared, **own})
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", path)
    monkeypatch.setenv("KVPOOL_CONFIG", path)
    nodes = [
        Daemon("node"),
        Daemon("node", "--config", write({"master": master.address, **shared}, "b")),
    ]
    try:
        monkeypatch.setenv("KVPOOL_LOG_FORMAT", "json")
        with Agent(timeout_s=20):
            wait_until(lambda: [len(master.status()[x]) for x in ("nodes", "disks")] == [3, 1])
            status = master.status()
    finally:
        for node in nodes:
            node.kill()
    assert sorted(row["capacity_bytes"] >> 20 for row in status["nodes"]) == [2, 2, 3]
    assert (status["eviction"], len(status["disks"])) == ("adaptive", 1)
    assert (tmp_path / "disk").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_an_address_may_be_a_name_or_ipv6(cluster, write, host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    pool = cluster.serve("4MB", listen=f"{host}:0")
    file = write({"master": pool.address, "shared_memory": "false", "timeout_s": 20})
    with Agent(config=file) as agent:
        agent.put(["key"], [b"value"])
        assert agent.get(["key"], [bytearray(5)]) == [True]
        assert [*agent.paths.values()] == ["tcp"]


def test_the_schema_matches_the_agent_and_the_master():
    arguments = inspect.signature(Agent).parameters.keys()
    assert arguments == {"config", *names_of(Settings, AgentNamespace)}
    assert SCHEMA["eviction"].metadata["kind"].metavar == "|".join(EvictionPolicy.__members__)


def documented():
    """Return the settings and defaults that docs/settings.md lists, by heading."""
    sections = (DOCS / "settings.md").read_text().split("\n## ")
    row = re.compile(r"^\| `(\w+)` \| `?([^`|]+)`? \|", re.M)
    return {text.partition("\n")[0]: dict(row.findall(text)) for text in sections[1:]}


def test_the_manual_has_each_setting_once_with_its_default():
    def show(default):
        if default in (None, ""):
            return "none"
        return default if isinstance(default, str) else json.dumps(default)

    rows = [row for section in documented().values() for row in section.items()]
    assert sorted(rows) == sorted((name, show(field.default)) for name, field in SCHEMA.items())


def test_the_manual_says_who_takes_each_setting(capsys):
    def flags(command):
        with pytest.raises(SystemExit):
            main([command, "--help"])
        return set(re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.M)) - {"--config"}

    rows = {heading: {*section} for heading, section in documented().items()}
    shared = rows["Agents and daemons"]
    assert shared | rows["Agents"] == {*names_of(Settings, AgentNamespace)}
    assert rows["The vLLM connector"] == {*names_of(ConnectorSettings)} - rows["Agents"]
    for heading, group in (
        ("Masters", MasterSettings),
        ("Nodes", NodeSettings),
        ("Every daemon", LogSettings),
    ):
        assert rows[heading] == {field.name for field in dataclasses.fields(group)}
    assert flags("node") == {*map(flag_of, shared | rows["Nodes"] | rows["Every daemon"])}
    assert flags("serve") == flags("node") | {*map(flag_of, rows["Masters"] - {"etcd_password"})}


def test_the_manuals_example_and_its_mooncake_keys_are_true(write):
    example = re.search(r"```yaml\n(.*?)```", (DOCS / "settings.md").read_text(), re.S)[1]
    config = Config({"config": write(example)})
    assert config.notices() == [] and config.build(Settings).master == "pool.example:7451"
    unused = (DOCS / "mooncake.md").read_text().partition("## What does not")[2]
    cells = "".join(re.findall(r"^\| (`.*?) \|", unused, re.M))
    assert set(re.findall(r"`(\w+)`", cells)) == mooncake.UNUSED_KEYS
