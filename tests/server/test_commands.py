"""Tests of the command line: help, exit codes, logs, and errors in place of tracebacks."""

import concurrent.futures
import contextlib
import http.server
import importlib.util
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import grpc
import pytest
from support.pool import KVPOOL, free_port, run_kvpool

from kvpool_client import Agent, PoolUnavailable
from kvpool_server.cli import main

LISTEN = ("--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0")
pytestmark = pytest.mark.usefixtures("wait_out_a_slow_host")


def exit_of(capsys, *arguments):
    """Run a command that argparse ends, and return its exit code and output."""
    with pytest.raises(SystemExit) as exit_:
        main(arguments)
    return exit_.value.code, "".join(capsys.readouterr())


def test_every_command_and_each_of_its_arguments_has_help(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("KVPOOL_CONFIG", "/no/such/file")
    code, text = exit_of(capsys)
    commands = re.findall(r"^    (\w+)  +\w", text, re.M)
    assert code == 2 and {"serve", "doctor", "config"} <= {*commands}
    for command in (*commands, "config check"):
        code, text = exit_of(capsys, *command.split(), "--help")
        assert code == 0
        assert re.findall(r"^  (?!COMMAND)\S+(?: \S+)*\n(?!    )", text, re.M) == [], command


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["master", "--listen", "7451"], "--listen='7451' is not an address"),
        (["master", "--log-format", "xml"], "not one of text, json"),
        (["node", "--numa-node", "first"], "whole number"),
        (["node", "--stop-timeout", "nan"], "seconds"),
        (["node", "--advertise", "host:80"], "host alone"),
        (["node", "--advertise", "192.0.2.99"], "--advertise 192.0.2.99 is not an address of"),
        (["node", "--segment-size", "0"], "lends nothing"),
        (["node", "--config", "/"], "Is a directory"),
        (["purge", "demo", "--key", "k" * 5000], "4096"),
        (["purge", "demo", "--hash", "xyz"], "hexadecimal"),
        (["drain", "node", "--timeout", "soon"], "seconds"),
        (["doctor", "--master", "http://pool:7451"], "HOST:PORT"),
    ],
)
def test_a_mistake_exits_with_2_and_says_why(refusal, monkeypatch, arguments, words):
    monkeypatch.setenv("KVPOOL_MASTER", f"127.0.0.1:{free_port()}")
    assert words in refusal(*arguments)


def test_an_unknown_flag_shows_those_of_its_command(capsys):
    code, text = exit_of(capsys, "status", "--mastr", "a:1")
    assert code == 2 and "usage: kvpool status" in text and "--master" in text


def test_a_command_needs_no_standard_output():
    with contextlib.redirect_stdout(None):
        assert main(["config", "check"]) == 0


def test_a_tenants_namespace_is_not_called_unknown(pool, namespace, refusal, capsys):
    with Agent(pool.address, namespace, 20, tenant_id="trial", shared_memory=False) as agent:
        assert agent.put(["key"], [b"value"])[0].name == "STORED"
    flags = ("--master", pool.address, "--key", "key")
    assert f"or name={namespace} for" in refusal("explain", namespace, *flags)
    assert main(["explain", f"name={namespace}", *flags]) == 0
    assert "'key': present" in capsys.readouterr().out


def test_an_argument_that_is_not_text_is_refused(capsys):
    code, text = exit_of(capsys, "drain", os.fsdecode(b"\xff"))
    assert code == 2 and "is not UTF-8" in text


@pytest.mark.slow
def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    ran = subprocess.run([*KVPOOL, "config", "check"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (141, b"")


@pytest.mark.slow
def test_output_to_a_full_disk_is_one_line_of_error():
    with open("/dev/full", "w") as full:
        ran = subprocess.run([*KVPOOL, "config", "check"], stdout=full, stderr=subprocess.PIPE)
    assert (ran.returncode, ran.stderr.count(b"\n")) == (1, 1)
    assert b"No space left" in ran.stderr


@contextlib.contextmanager
def running(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*KVPOOL, *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_with_json_logs_every_line_of_a_daemon_is_an_object(tmp_path):
    file = tmp_path / "pool.json"
    file.write_text(json.dumps({"log_format": "json", 'a"\nb': 1}))
    flags = ("--config", file, "--socket-dir", tmp_path, "--segment-size", "1MB")
    with running("serve", *LISTEN, *flags) as process:
        lines = [process.stdout.readline()]
        while "--kv-transfer-config" not in json.loads(lines[-1])["message"]:
            lines.append(process.stdout.readline())
        process.terminate()
        records = [json.loads(line) for line in (*lines, *process.stdout)]
        assert process.wait() == 0
    assert {tuple(record) for record in records} == {("time", "level", "logger", "message")}
    assert records[0]["level"] == "warning" and "no use for" in records[0]["message"]
    assert any("master listens on" in record["message"] for record in records)

    ran = run_kvpool("master", *LISTEN, "--config", tmp_path / "missing", KVPOOL_LOG_FORMAT="json")
    assert (ran.returncode, json.loads(ran.stderr)["level"]) == (2, "error")


@pytest.fixture(params=["http", "metrics", "grpc"])
def other_server(request):
    """An address where something else listens, and how an error describes that."""
    if request.param == "metrics":
        yield request.getfixturevalue("pool").metrics_url.split("/")[2], "an HTTP server"
    elif request.param == "http":
        with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            yield f"127.0.0.1:{server.server_port}", "an HTTP server"
            server.shutdown()
    else:
        server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}", "another gRPC"
        server.stop(None)


def test_a_command_and_an_agent_say_that_another_server_is_not_a_master(other_server, capsys):
    address, words = other_server
    assert main(["status", "--master", address]) == 1
    assert f"{address} is not a kvpool master, but {words}" in capsys.readouterr().err
    with (
        Agent(f"{address},127.0.0.1:{free_port()}") as agent,
        pytest.raises(PoolUnavailable, match=f"{address} is not a kvpool master"),
    ):
        agent.exists(["key"])


@pytest.mark.slow
def test_a_node_says_that_another_server_is_not_a_master(other_server, tmp_path):
    address, words = other_server
    with running(
        "node", "--master", address, "--segment-size=1MB", "--socket-dir", tmp_path
    ) as node:
        line = next(line for line in node.stdout if "waiting for a master" in line)
    assert f"not a kvpool master, but {words}" in line


def test_a_port_where_nothing_listens_is_not_reported_as_another_server(capsys):
    assert main(["status", "--master", f"127.0.0.1:{free_port()}"]) == 1
    error = capsys.readouterr().err
    assert "no kvpool master answers" in error and "What listens" not in error


_BESIDE_MOONCAKE = """
import socket, subprocess, sys
from support.pool import run_kvpool, wait_until

subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
with subprocess.Popen([sys.argv[1], "--rpc_port=50051"], stderr=subprocess.DEVNULL) as master:
    try:
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", 50051)) == 0)
        ran = run_kvpool("status", MOONCAKE_CONFIG_PATH="client/common/settings/mooncake.json")
        print(ran.returncode, ran.stderr)
    finally:
        master.kill()
"""


@pytest.mark.slow
def test_mooncakes_own_master_is_named_as_a_likely_cause():
    package = importlib.util.find_spec("mooncake")
    if not package:
        pytest.skip("Mooncake is not installed")
    if subprocess.run("unshare --net ip link set lo up", shell=True).returncode:
        pytest.skip("it listens on every interface, and no network namespace can be made")
    program = Path(package.origin).with_name("mooncake_master")
    command = ["unshare", "--net", sys.executable, "-c", _BESIDE_MOONCAKE, program]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert re.search(r"^1 .*50051 is not a kvpool master.*Mooncake's master", output, re.M | re.S)


@pytest.mark.slow
def test_a_node_without_a_master_does_not_claim_to_lend(tmp_path):
    flags = ("--master", f"127.0.0.1:{free_port()}", "--segment-size=1MB", "--socket-dir", tmp_path)
    with running("node", *flags) as node:
        banner = next(line for line in node.stdout if line.startswith("kvpool node"))
    assert "is waiting for a master, to lend 1.0 MiB" in banner
