"""Runs a real pool under load and faults, and checks its promises. See docs/testing.md."""

import argparse
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The run is the first process in new Linux namespaces. However it ends, the kernel then removes
# every process, link and mount that it made, and no packet can leave it.
UNSHARE = [
    *("unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *(["--map-root-user"] if os.geteuid() else []),
    *("sh", "-ec", 'mount -t tmpfs run /run; ip link set lo up; exec "$@"', "-"),
]


def why_unavailable():
    """Returns why this host cannot run the chaos test, or None if it can."""
    if missing := [name for name in ("etcd", "ip", "tc", "unshare") if not shutil.which(name)]:
        return f"the chaos run needs {' and '.join(missing)}: 'apt install etcd-server iproute2'"
    trial = [*UNSHARE, "ip", "link", "add", "switch", "type", "bridge"]
    if subprocess.run(trial, capture_output=True).returncode:
        return "the chaos run needs the right to make namespaces and bridges; run it as root"
    return None


def main():
    parser = argparse.ArgumentParser(prog="scripts/run chaos", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="how long the faults last in all")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument(
        "--protocol", choices=["tcp", "engine-tcp"], default="tcp", help="the protocol of node-4"
    )
    parser.add_argument("--logs", type=Path, help="where to make the folder of logs")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be 1 or more")
    if not options.inside:
        if reason := why_unavailable():
            parser.error(reason)
        environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("KVPOOL_", "ETCD_"))
        }
        environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "GRPC_VERBOSITY": "NONE"}
        command = [*UNSHARE, sys.executable, "-m", "system.chaos", *sys.argv[1:], "--inside"]
        os.execvpe("unshare", command, environment)

    from .run import Run

    folder = Path(tempfile.mkdtemp(prefix="kvpool-chaos-", dir=options.logs))
    print(f"Seed {options.seed}, with logs in {folder}", flush=True)
    try:
        run = Run(folder, options.protocol, options.seed)
        problems = run.play(options.seconds)
    finally:
        shutil.rmtree(folder / "data", ignore_errors=True)
    verdict = [f"FAILED: {text}" for text in problems] if problems else ["Passed."]
    print(*run.describe(), *verdict, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
