"""Downloads other projects' published wheels, and unpacks each once under the venv."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest


def sources_of(requirement):
    """Returns a folder with the wheel's files, except for its compiled ones."""
    return _unpack(requirement, "test-sources", left_out=(".so", ".o", ".cubin"))


def binaries_of(requirement):
    """Returns a folder with the whole wheel, from which it can be imported."""
    return _unpack(requirement, "test-binaries", left_out=())


def _unpack(requirement, parent, left_out):
    folder = Path(sys.prefix, parent, requirement)
    if folder.exists():
        return folder
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        if subprocess.run([*pip, "-qq", "--dest", temporary, requirement]).returncode:
            pytest.skip(f"pip cannot download {requirement}")
        with zipfile.ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
            names = [n for n in wheel.namelist() if not n.endswith(left_out)]
            wheel.extractall(Path(temporary, "unpacked"), names)
        try:
            Path(temporary, "unpacked").rename(folder)
        except OSError:  # Another process of this run was first.
            assert folder.exists()
    return folder
