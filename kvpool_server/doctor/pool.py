"""Checks the master and the nodes, as an agent on this host sees them."""

import contextlib
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_client._common.system.address import Address, local_host_towards
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.manager import TransferManager
from kvpool_server.doctor.finding import Finding
from kvpool_server.doctor.probe import measure_node
from kvpool_server.doctor.put_and_get import check_put_and_get
from kvpool_server.sizes import format_size


def check_pool(
    master: MasterClient, status: dict[str, Any], settings: Settings, staging_bytes: int
) -> Iterator[Finding]:
    """Yields findings for the master, each node and disk, and then a test put and get.

    `status` is the master's status document, as `kvpool status --json` prints it.
    """
    started = time.perf_counter()
    nodes = {node.name: node for node in master.list_nodes() if not node.is_disk}
    took_ms = 1e3 * (time.perf_counter() - started)
    yield Finding("ok", "master", f"{settings.master} answers in {took_ms:.2f} ms")
    if not nodes:
        for row in status["nodes"]:
            yield _lost(f"node {row['name']}", row)
        fix = "Start one with 'kvpool node', or give the engines a global_segment_size."
        yield Finding("fail", "nodes", "no node lends memory", fix)
        return
    with contextlib.closing(TransferManager(settings)) as transfers:
        transfers.transports.nics.staging_bytes.set_result(staging_bytes)
        readable = []
        for row in status["nodes"]:
            finding = _check_node(row, nodes.get(row["name"]), transfers, settings)
            if finding.state != "fail":
                readable.append(nodes[row["name"]])
            yield finding
        yield from _check_names_and_disks(status)
        # A node that has failed already would only cost another timeout, unless all have.
        up = [nodes[row["name"]] for row in status["nodes"] if row["up"] and row["name"] in nodes]
        yield check_put_and_get(master, transfers, readable or up[:1], status, settings)


def _check_names_and_disks(status: dict[str, Any]) -> Iterator[Finding]:
    for name, count in Counter(row["name"] for row in status["nodes"] if row["up"]).items():
        if count > 1:
            detail = f"{count} nodes are named {name}, so the loss of one would not show"
            yield Finding("warn", "node names", detail, "Give each its own --node-name.")
    for row in status["disks"]:
        check = f"disk {row['name']}"
        if row.get("state") == "lost":
            yield _lost(check, row)
        elif row.get("state") == "unreachable":
            yield _troubled(check, row, _usage(row))
        elif row["up"]:
            yield Finding("ok", check, _usage(row))
        else:
            yield Finding("fail", check, "it is silent", "See the node's log, and its disk.")


def _usage(row: dict[str, Any]) -> str:
    return f"{format_size(row['used_bytes'])} used of {format_size(row['capacity_bytes'])}"


def _lost(check: str, row: dict[str, Any]) -> Finding:
    command = shlex.join(["kvpool", "forget", row["name"]])
    fix = f"See its log, and start it again. If it is gone for good, run: {command}"
    return Finding("fail", check, "it is lost: it left the pool without warning", fix)


def _troubled(check: str, row: dict[str, Any], detail: str) -> Finding:
    """For a segment that most of its clients find slow or unreachable."""
    fix = f"Check the network between the engines' hosts and {row['address']}. Their logs say more."
    detail = f"its clients find it {row['state']}; {detail}"
    return Finding("warn" if row["state"] == "slow" else "fail", check, detail, fix)


def _check_node(
    row: dict[str, Any], node: pb.Node | None, transfers: TransferManager, settings: Settings
) -> Finding:
    """Times reads from a node. `row` is its entry in the status, and `node` its memory segment."""
    check = f"node {row['name']}"
    if row.get("state") == "lost":
        return _lost(check, row)
    if not (node and row["up"]):
        fix = "See whether its process is running, and whether it can reach the master."
        return Finding("fail", check, "the master does not hear from it", fix)
    address = Address(node.host, node.port)
    try:
        speed = measure_node(transfers, node)
        is_on_this_host = local_host_towards(address) == node.host
    except ConfigError as error:
        return Finding("fail", check, "this host cannot use its protocol", str(error))
    except OSError as error:
        ports = f" and port {node.engine_port}" if node.engine_port else ""
        fix = f"Open {address}{ports} to this host, or correct the node's --advertise."
        return Finding("fail", check, f"it is up, but unreachable from here: {error}", fix)
    detail = (
        f"by {speed.path}, {1e3 * speed.round_trip_s:.2f} ms a round trip and "
        f"{format_size(int(speed.bytes_per_s))}/s; {_usage(row)}"
    )
    if row.get("state") in ("slow", "unreachable"):
        return _troubled(check, row, f"from here it is {detail}")
    if row["draining"]:
        fix = f"'kvpool drain --undo {node.name}' lets it take blocks again."
        return Finding("warn", check, f"draining; {detail}", fix)
    if is_on_this_host and speed.path != "shm" and settings.shared_memory:
        fix = (
            f"Mount the folder of {node.socket_path} here and name it in socket_dir, and run as "
            "the node's --socket-user or in its --socket-group."
        )
        return Finding("warn", check, f"on this host, but {detail}", fix)
    return Finding("ok", check, detail)
