"""The command `kvpool doctor`, which runs the checks in kvpool_server.doctor and prints them."""

import argparse
import dataclasses
import json
import logging
from collections.abc import Collection, Iterator

from kvpool_client._common.config.settings import DEFAULT_STAGING_BYTES, Settings
from kvpool_client._common.errors import PoolUnavailable
from kvpool_server.commands.support.connection import connect, read_status
from kvpool_server.commands.support.daemon_settings import segment_size_of
from kvpool_server.commands.support.flags import (
    Commands,
    add_client_flags,
    add_transport_flags,
    value_of,
)
from kvpool_server.commands.support.terminal import printable
from kvpool_server.doctor import host
from kvpool_server.doctor.finding import Finding
from kvpool_server.doctor.pool import check_pool


def add_to(commands: Commands) -> None:
    text = "Check the pool and this host, and say how to fix what fails."
    more = "Run it where an engine runs, with the engine's settings. It is safe on a busy pool."
    parser = commands.add_parser("doctor", help=text, description=f"{text} {more}")
    add_client_flags(parser)
    add_transport_flags(parser)
    parser.add_argument(
        "--gpu",
        action="store_true",
        help="also test and time the path to each GPU or NPU, and check GPUDirect (needs torch)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    # The client's warnings would only repeat the findings.
    logging.getLogger("kvpool_client").setLevel(logging.CRITICAL)
    findings = []
    for finding in _examine(options):
        findings.append(finding)
        if not options.json:
            print(*_describe(finding), sep="\n", flush=True)
    is_ok = all(finding.state != "fail" for finding in findings)
    if options.json:
        checks = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"ok": is_ok, "checks": checks}, indent=2))
    return 0 if is_ok else 1


def _examine(options: argparse.Namespace) -> Iterator[Finding]:
    """Run the checks of the pool and then those of this host, yielding each result at once."""
    config = options.sources
    settings = config.build(Settings)
    staging_bytes = value_of(config, "local_buffer_size") or DEFAULT_STAGING_BYTES
    lent_bytes = value_of(config, "global_segment_size")
    segment_bytes, _ = segment_size_of(config)
    protocols = {settings.protocol} if settings.protocol else set()
    try:
        with connect(options) as master:
            status = read_status(master)
            protocols = protocols or {node["protocol"] for node in status["nodes"]}
            yield from check_pool(master, status, settings, staging_bytes)
    except PoolUnavailable as error:
        detail = f"cannot reach {settings.master} (from {config.get('master').source})"
        yield Finding("fail", "master", detail, str(error))
    yield host.check_locked_memory(protocols)
    yield from host.check_shared_memory(lent_bytes, value_of(config, "segment_dir"), segment_bytes)
    yield from host.check_libraries(protocols)
    yield host.check_vllm()
    if options.gpu:
        yield from _examine_gpus(settings, protocols)


def _examine_gpus(settings: Settings, protocols: Collection[str]) -> Iterator[Finding]:
    try:
        from kvpool_server.doctor.gpu import check_gpus
    except Exception as error:  # A torch that lacks a library raises errors of several kinds.
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        detail = "torch is not installed" if is_absent else f"torch does not load: {error}"
        fix = "Run this with the engine's Python, or install a build of torch for this host's GPU."
        yield Finding("fail", "GPU", detail, fix)
        return
    yield from check_gpus(settings, protocols)


def _describe(finding: Finding) -> Iterator[str]:
    lines = [f"{finding.state.upper():4}  {finding.check}: {finding.detail}"]
    if finding.fix:
        lines.append(f"      {finding.fix}")
    return map(printable, lines)
