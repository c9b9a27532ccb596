"""Tests kvpool as a user installs it: outside the checkout, with no extras."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.pool import run_kvpool

ROOT = Path(__file__).parents[2]
OLDEST_PROTOBUF_OF_VLLM = "protobuf==5.29.6"
pytestmark = pytest.mark.slow


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new git repository in which a copy of the working tree is committed."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Test"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", "dist", ".", cwd=repository)
    return next(repository.glob("dist/*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_serve_and_the_readmes_example_work(
    request, repository, tmp_path, cluster, source, monkeypatch
):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    if source == "wheel":
        requirements = [request.getfixturevalue("wheel"), OLDEST_PROTOBUF_OF_VLLM]
    else:
        requirements = [f"git+file://{repository}"]
        # The wheel covers the optimised build, and this one compiles sooner without it.
        monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_CXX_FLAGS_RELEASE=-O0")
    run(python, "-m", "pip", "install", "-q", *requirements)
    assert not re.search("torch|mooncake|vllm", run(python, "-m", "pip", "freeze"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("support.pool.KVPOOL", [tmp_path / "venv/bin/kvpool"])
    pool = cluster.serve()
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    run(python, "-c", example.replace("127.0.0.1:7451", pool.address))
    assert pool.status()["blocks"] > 0
    assert "'.[route]'" in run_kvpool("route", "--engine", "http://127.0.0.1:1").stderr


def test_the_wheel_holds_the_gpu_kernel(wheel):
    name = "kvpool_client/_transfer/device/kernel.ptx"
    with zipfile.ZipFile(wheel) as files:
        assert files.read(name) == (ROOT / name).read_bytes()


def test_installing_beside_vllm_changes_no_package(wheel):
    pytest.importorskip("vllm")
    pip = (sys.executable, "-m", "pip", "install", "-qq", "--dry-run", "--report", "-")
    report = json.loads(run(*pip, wheel))
    assert {item["metadata"]["name"] for item in report["install"]} <= {"kvpool"}


def test_the_setup_command_says_what_to_install_without_a_compiler(repository):
    command = ["env", "CXX=no-such-compiler", "bash", repository / "scripts/run", "serve"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 2
    assert "apt install g++" in ran.stderr
