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
    "load": "one master under 256 engines, beside the first release's and Mooncake's",
    "capacity": "one master under up to 2,560 engines, with blocks of three sizes",
    "overload": "one master under three times its capacity",
    "cluster": "eight hosts that replay a --trace, beside Mooncake Store",
    "sick": "puts while one node of four is unreachable or slow",
    "recovery": "the time to get over a lost master or node, and memory over restarts",
    "disk": "gets from the disk tier beside fio",
    "busy": "the connector's transfers and lookups beside a busy Python thread",
    "chat": "time to first token in real vLLM, beside MooncakeStoreConnector and no pool",
    "first_token": "time to first token on a hit in real vLLM, beside LMCache",
    "connector": "the connector's cost to an engine",
    "sglang": "a hit in real SGLang, beside its own Mooncake backend",
    "gpu": "the device path beside a plain pinned copy and a busy Python thread",
    "compare": "the checkout beside a --commit, with a list of what got slower",
}
_OPTION_OF = {"cluster": "trace", "compare": "commit"}  # It is the argument of the section's run().
_NEED_A_MODEL = {"chat", "connector", "first_token", "sglang"}
_ISOLATED = "BENCHMARK_IS_ISOLATED"


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="\n".join(f"{name:11} {text}" for name, text in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="+", choices=SECTIONS, metavar="SECTION")
    parser.add_argument("--trace", type=Path, help="a file of requests, as `kvpool replay` reads")
    parser.add_argument("--commit", help="anything that git takes as the name of a commit")
    options = parser.parse_args()
    for name, option in _OPTION_OF.items():
        if name in options.sections and getattr(options, option) is None:
            parser.error(f"the section {name} needs --{option}")
    # The pool's daemons and the simulated engine are those of the tests.
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    os.environ.update(GRPC_VERBOSITY="NONE", VLLM_LOGGING_LEVEL="ERROR", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", LMCACHE_LOG_LEVEL="ERROR")
    # The section gpu starts no Mooncake.
    if _ISOLATED not in os.environ and {*options.sections} != {"gpu"}:
        _download({*options.sections}, options.commit)
        _isolate()
    for name in options.sections:
        print(f"\n## {name}: {SECTIONS[name]}", flush=True)
        arguments = [getattr(options, _OPTION_OF[name])] if name in _OPTION_OF else []
        importlib.import_module(f"benchmarks.{name}").run(*arguments)


def _download(sections: set[str], commit: str | None) -> None:
    """Installs what these sections need, while there is still a network."""
    from support import commits

    if "first_token" in sections:
        importlib.import_module("support.lmcache.install").lmcache_environment()
    if "sglang" in sections:
        importlib.import_module("support.sglang.environment").python()
    for section, wanted in (("load", commits.FIRST_RELEASE), ("compare", commit)):
        try:
            if section in sections:
                commits.python_of(wanted)
        except KeyError:
            sys.exit(f"git knows no commit {wanted!r} here. Check its name, or run 'git fetch'.")
    if sections & _NEED_A_MODEL:
        importlib.import_module("support.model").real_model()
        os.environ["HF_HUB_OFFLINE"] = "1"


def _isolate() -> None:
    """Starts this run again in a network namespace, since Mooncake listens on every interface."""
    unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run(["sh", "-c", '"$@" ip link set lo up', "-", *unshare]).returncode:
        sys.exit("The benchmarks need unshare, iproute2 and the right to make a network namespace.")
    os.environ[_ISOLATED] = "1"
    script = 'ip link set lo up && exec "$@"'
    command = [sys.executable, "-m", "benchmarks", *sys.argv[1:]]
    os.execvp("unshare", [*unshare, "sh", "-c", script, "-", *command])


if __name__ == "__main__":
    main()
