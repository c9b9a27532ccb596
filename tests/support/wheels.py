"""Other projects' Python sources, unpacked from their published wheels."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest


def sources_of(requirement):
    folder = Path(sys.prefix, "test-sources", requirement)
    if folder.exists():
        return folder
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        if subprocess.run([*pip, "-qq", "--dest", temporary, requirement]).returncode:
            pytest.skip(f"pip cannot download {requirement}")
        with zipfile.ZipFile(next(Path(temporary).glob("*.whl"))) as wheel:
            names = [n for n in wheel.namelist() if not n.endswith((".so", ".o", ".cubin"))]
            wheel.extractall(Path(temporary, "unpacked"), names)
        Path(temporary, "unpacked").rename(folder)
    return folder
