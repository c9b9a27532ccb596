"""Tests what can be checked of the images and wheels without Docker."""

import importlib.metadata
import re
import sys
from pathlib import Path

import pytest
from support.sandbox import output

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["deploy/Dockerfile", "deploy/vllm/Dockerfile"])
def test_an_image_copies_everything_that_the_build_reads(name):
    lines = re.findall(r"^COPY (?!--from)(.*) \S+$", (ROOT / name).read_text(), re.MULTILINE)
    project = (ROOT / "pyproject.toml").read_text()
    named = re.findall(r"^(?:readme|license-files|wheel.packages) = (.*)", project, re.MULTILINE)
    needed = {"pyproject.toml", "CMakeLists.txt", *re.findall(r'"(.*?)"', " ".join(named))}
    assert {source for line in lines for source in line.split()} == needed


def test_every_image_and_the_chart_have_the_packages_version():
    files = [ROOT / "docs/deployment.md", *filter(Path.is_file, ROOT.glob("deploy/**/*"))]
    pattern = r"(?:kvpool:|^version: |^appVersion: )(\d+\.\d+\.\d+)"
    found = {v for file in files for v in re.findall(pattern, file.read_text(), re.MULTILINE)}
    assert found == {importlib.metadata.version("kvpool")}


@pytest.mark.slow
def test_cibuildwheel_selects_every_python_on_both_architectures():
    pytest.importorskip("cibuildwheel")
    command = [sys.executable, "-m", "cibuildwheel", "--platform=linux"]
    assert set(output(*command, "--print-build-identifiers", cwd=ROOT).split()) == {
        f"cp3{minor}-manylinux_{machine}"
        for minor in range(10, 15)
        for machine in ("x86_64", "aarch64")
    }
