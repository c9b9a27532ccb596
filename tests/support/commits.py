"""Builds kvpool as it was at an earlier commit, to run it beside the checkout."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

FIRST_RELEASE = "7fe9206"
_ROOT = Path(__file__).parents[2]


def python_of(commit):
    """A Python that imports that commit's kvpool, and this environment's other packages.

    It is built once, and kept in this environment. Raises KeyError if git has no such commit.
    """
    command = [
        "git",
        "rev-parse",
        "--short=7",
        "--verify",
        "--end-of-options",
        f"{commit}^{{commit}}",
    ]
    found = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True)
    if found.returncode:
        raise KeyError(commit)
    commit = found.stdout.strip()
    venv = Path(sys.prefix, "test-sources", f"kvpool=={commit}")
    if not (venv / "complete").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", venv], check=True)
        (packages,) = venv.glob("lib/*/site-packages")
        with tempfile.TemporaryDirectory() as source:
            archive = subprocess.check_output(["git", "archive", commit], cwd=_ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
            install = ["pip", "install", "--quiet", "--no-deps", "--target", packages, source]
            subprocess.run([sys.executable, "-m", *install], check=True)
        (packages / "others.pth").write_text(str(Path(pytest.__file__).parents[1]))
        (venv / "complete").touch()
    return venv / "bin/python"


def daemon_options(python):
    """The options that make a Daemon run with this Python, if any. A shell drops the checkout's."""
    if python is None:
        return {}
    return {"prefix": ("sh", "-c", 'cd /; old=$1; shift 2; exec "$old" "$@"', "-", python)}
