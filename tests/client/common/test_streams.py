"""Tests both kinds of `Exchange` stream against a real master, and the fallback between them.

A process chooses its kind of stream once, so each test runs its client in a subprocess.
"""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

FALLBACK_WARNING = "use grpcio's public API"
# The first keeps the private stream, and the second forces the public one.
both_streams = pytest.mark.parametrize("change", ["unchanged", "module_is_gone"])

PRELUDE = """
import gc, itertools, os, signal, sys, threading, time, uuid
from concurrent.futures import ThreadPoolExecutor

from client.common import grpcio_changes
getattr(grpcio_changes, sys.argv[1])()

from kvpool_client import Agent, PoolUnavailable
from kvpool_client._common.config.settings import Settings
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from support.pool import wait_until

address, master_pid = sys.argv[2], int(sys.argv[3])

def put_and_get(agent, key):
    assert [outcome.name for outcome in agent.put([key], [key.encode()])] == ["STORED"]
    into = bytearray(len(key))
    assert agent.get([key], [into]) == [True] and into == key.encode()

def uses_public_streams():
    return any(thread.name == "kvpool-stream" for thread in threading.enumerate())

def only_the_main_thread_is_left():
    gc.collect()
    return threading.active_count() == 1

def freeze_master():
    os.kill(master_pid, signal.SIGSTOP)
    wait_until(lambda: "T (stopped)" in open(f"/proc/{master_pid}/status").read())

def raises(error_type, function, *arguments):
    try:
        function(*arguments)
    except error_type as error:
        return str(error)
    raise AssertionError(f"it did not raise {error_type.__name__}")
"""


def start_client(change, master, script):
    program = PRELUDE + textwrap.dedent(script)
    command = [sys.executable, "-c", program, change, master.address, str(master.process.pid)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True
    )


def finish_client(client, change):
    """Check that the client succeeds, and warns once if and only if it had to fall back."""
    try:
        _, errors = client.communicate(timeout=90)
    finally:
        client.kill()
    assert client.returncode == 0, errors
    assert errors.count(FALLBACK_WARNING) == (0 if change == "unchanged" else 1), errors
    return errors


def run_client(change, master, script):
    return finish_client(start_client(change, master, script), change)


@pytest.mark.parametrize(
    "change",
    [
        "unchanged",
        "module_is_gone",
        "operation_is_gone",
        "channel_has_no_segregated_call",
        "segregated_call_needs_more_arguments",
        "cancel_takes_fewer_arguments",
        "events_are_tuples",
        "tags_are_wrapped",
        "status_codes_are_names",
        "messages_are_lists_of_slices",
    ],
)
def test_puts_and_gets_work_whatever_changed_in_the_private_layer(pool, change):
    script = """
        for _ in range(2):
            with Agent(address, uuid.uuid4().hex, 20) as agent, ThreadPoolExecutor(4) as threads:
                assert agent.get(["absent"], [bytearray(1)]) == [False]
                list(threads.map(lambda number: put_and_get(agent, str(number)), range(40)))
                assert uses_public_streams() == (sys.argv[1] != "unchanged")
        wait_until(only_the_main_thread_is_left)
    """
    assert "Traceback" not in run_client(change, pool, script)


@both_streams
def test_a_frozen_master_times_out_and_leaves_no_thread_behind(cluster, change):
    script = """
        client = MasterClient(Settings(address, timeout_s=1.5))
        lookup = pb.Request(namespace_id=bytes(16), keys=bytes(32), lookup=pb.Empty())
        for requests in ([], [lookup]):
            client.exchange([])
            freeze_master()
            started_at = time.monotonic()
            assert "no answer within 1.5 s" in raises(PoolUnavailable, client.exchange, requests)
            assert time.monotonic() - started_at < 5
            wait_until(only_the_main_thread_is_left)
            os.kill(master_pid, signal.SIGCONT)
        client.exchange([])
    """
    run_client(change, cluster.master(), script)


@both_streams
def test_a_message_too_large_for_the_socket_does_not_wait_for_a_frozen_master(cluster, change):
    """The master is never thawed during a call, so a send that waited for it would never end."""
    script = """
        keys = bytes(8 << 20)
        lookup = pb.Request(namespace_id=bytes(16), keys=keys, lookup=pb.Empty())
        client = MasterClient(Settings(address, timeout_s=3))
        explain = pb.ExplainRequest(keys=keys)
        for call, request in [(client.exchange, [lookup]), (client.explain, explain)]:
            for _ in range(3):
                client.exchange([lookup])  # This widens gRPC's flow-control window.
            freeze_master()
            raises(PoolUnavailable, call, request)
            wait_until(only_the_main_thread_is_left)
            os.kill(master_pid, signal.SIGCONT)
    """
    run_client(change, cluster.master(), script)


@both_streams
def test_the_first_call_after_a_masters_restart_succeeds(cluster, change):
    script = """
        client = MasterClient(Settings(address, timeout_s=20))
        client.exchange([])
        print("connected", flush=True)
        sys.stdin.read()
        client.exchange([])
        client.close()
        wait_until(only_the_main_thread_is_left)
    """
    master = cluster.master()
    client = start_client(change, master, script)
    try:
        client.stdout.readline()
        master.kill()
        master.start()
    finally:
        finish_client(client, change)


@both_streams
def test_ctrl_c_and_close_each_end_a_wait_for_a_frozen_master(cluster, change):
    script = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = MasterClient(Settings(address, timeout_s=600))
        main_thread = threading.get_ident()
        for error_type, end_the_wait in [
            (KeyboardInterrupt, lambda: signal.pthread_kill(main_thread, signal.SIGINT)),
            (PoolUnavailable, client.close),
        ]:
            client.exchange([])
            freeze_master()
            threading.Timer(0.3, end_the_wait).start()
            raises(error_type, client.exchange, [])
            os.kill(master_pid, signal.SIGCONT)
        wait_until(only_the_main_thread_is_left)
    """
    run_client(change, cluster.master(), script)


@both_streams
def test_a_client_survives_a_keyboard_interrupt_at_every_moment_of_a_call(pool, change):
    """Python looks for signals as its functions start, and as those of C return."""
    script = """
        def interrupt(frame, event, _):
            if event in ("call", "c_return") and next(moments) == chosen:
                raise KeyboardInterrupt

        client = MasterClient(Settings(address, timeout_s=20))
        client.exchange([])
        with ThreadPoolExecutor(1) as other_thread:
            for chosen in itertools.count():
                moments = itertools.count()
                try:
                    sys.setprofile(interrupt)
                    client.exchange([])
                    sys.setprofile(None)
                except KeyboardInterrupt:
                    pass
                if next(moments) <= chosen:
                    break
                assert not other_thread.submit(client.exchange, []).result(20)
        assert chosen > 10
        client.close()
        wait_until(only_the_main_thread_is_left)
    """
    run_client(change, pool, script)
