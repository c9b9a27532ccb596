"""Runs the sections of the benchmark that are named on the command line."""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

SECTIONS = {
    "transfers": "put and get beside Mooncake Store, memcpy and a bare socket",
    "index": "lookups, small puts and master memory beside Mooncake Store",
    "scale": "a master with 10 million blocks beside one with 100,000",
    "deletions": "a master's memory through a million deletions by tag",
    "load": "one master under 256 engines",
    "overload": "one master under three times its capacity",
    "sick": "puts while one node of four is unreachable or slow",
    "recovery": "the time to get over a lost master or node, and memory over restarts",
    "disk": "gets from the disk tier beside fio",
    "busy": "the connector's transfers and lookups beside a busy Python thread",
    "chat": "time to first token in real vLLM, beside MooncakeStoreConnector and no pool",
    "connector": "the connector's cost to an engine",
    "gpu": "the device path beside a plain pinned copy and a busy Python thread",
}
_ISOLATED = "BENCHMARK_IS_ISOLATED"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="\n".join(f"{name:10} {text}" for name, text in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="+", choices=SECTIONS, metavar="SECTION")
    sections = parser.parse_args().sections
    # The pool's daemons and the simulated engine are those of the tests.
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    os.environ.update(GRPC_VERBOSITY="NONE", VLLM_LOGGING_LEVEL="ERROR", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    if {*sections} != {"gpu"}:  # That section starts no Mooncake.
        _isolate(needs_model=bool({"chat", "connector"} & {*sections}))
    for name in sections:
        print(f"\n## {name}: {SECTIONS[name]}", flush=True)
        importlib.import_module(f"benchmarks.{name}").run()


def _isolate(needs_model: bool) -> None:
    """Starts this run again in a network namespace, since Mooncake listens on every interface."""
    if _ISOLATED in os.environ:
        return
    if needs_model:
        from huggingface_hub import snapshot_download
        from support.vllm.engine import MODEL

        snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
        os.environ["HF_HUB_OFFLINE"] = "1"
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run(["sh", "-c", '"$@" ip link set lo up', "-", *unshare]).returncode:
        sys.exit("The benchmarks need unshare, iproute2 and the right to make a network namespace.")
    os.environ[_ISOLATED] = "1"
    script = 'ip link set lo up && exec "$@"'
    command = [sys.executable, "-m", "benchmarks", *sys.argv[1:]]
    os.execvp("unshare", [*unshare, "sh", "-c", script, "-", *command])


if __name__ == "__main__":
    main()
