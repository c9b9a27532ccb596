"""Starts Mooncake Store for comparison, with the fastest settings that are known for it."""

import contextlib
import importlib.util
import os
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from support.waiting import free_port, wait_until

from benchmarks.harness import MIB

HOST = "127.0.0.1"
SETTINGS = {
    "MC_STORE_MEMCPY": "1",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(MIB),
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
}


@contextlib.contextmanager
def master(host: str = HOST, **more_flags: object) -> Iterator[tuple[str, int]]:
    """Runs Mooncake's master, and yields its address and process id."""
    port = free_port()
    flags = {"rpc_address": host, "rpc_port": port, "rpc_thread_num": min(16, os.cpu_count() or 1)}
    with _program(
        "mooncake_master", (host, port), **flags, **more_flags, metrics_port=free_port()
    ) as pid:
        yield f"{host}:{port}", pid


@contextlib.contextmanager
def segment_daemon(master_address: str, segment_bytes: int) -> Iterator[str]:
    """Runs a daemon that owns a segment and maps its callers' buffers, and yields its address."""
    flags = {
        "host": HOST,
        "master_server_address": master_address,
        "metadata_server": "P2PHANDSHAKE",
        "global_segment_size": segment_bytes,
        "protocol": "tcp",
        "threads": 2,
    }
    port = free_port()
    with _program("mooncake_client", (HOST, port), port=port, **flags):
        yield f"{HOST}:{port}"


def new_store() -> Any:
    os.environ.update(SETTINGS)
    return importlib.import_module("mooncake.store").MooncakeDistributedStore()


def connect(master_address: str, segment_bytes: int, host: str = HOST) -> Any:
    store = new_store()
    code = store.setup(host, "P2PHANDSHAKE", segment_bytes, 16 * MIB, "tcp", "", master_address)
    assert code == 0, f"Mooncake's setup returned {code}"
    return store


@contextlib.contextmanager
def _program(name: str, awaited: tuple[str, int], **flags: object) -> Iterator[int]:
    package = importlib.util.find_spec("mooncake")
    if not package or not package.origin:
        raise SystemExit("Mooncake is missing. Install kvpool's extra te-cpu.")

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(awaited) == 0

    command = [Path(package.origin).with_name(name), *(f"--{k}={v}" for k, v in flags.items())]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | SETTINGS, **quiet) as process:
        try:
            wait_until(is_listening)
            yield process.pid
        finally:
            process.kill()
