"""Checks the GPU kernel and the driver's declarations with NVIDIA's own tools from PyPI.

None of it needs a GPU or a CUDA toolkit.
"""

import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.sandbox import need, output
from support.wheels import binaries_of

ROOT = Path(__file__).parents[3]
DEVICE = Path("kvpool_client/_transfer/native/device")
PTX = ROOT / "kvpool_client/_transfer/device/kernel.ptx"
GENERATE = (sys.executable, ROOT / "scripts/generate-ptx")
ABI_CHECK = ROOT / "tests/native/cuda_abi.cpp"
ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]
pytestmark = pytest.mark.slow

# In a process of its own, since a process can load only one NVRTC.
COMPILE_SOURCE = """
import ctypes, runpy, sys
script, libraries, architecture = sys.argv[1:]
ctypes.CDLL(f"{libraries}/libnvrtc-builtins.so.12.9")
nvrtc = ctypes.CDLL(f"{libraries}/libnvrtc.so.12")
print(runpy.run_path(script)["compile_kernel"](nvrtc, architecture))
"""


def wheel(requirement):
    """Return an NVIDIA wheel's folder. It never skips: they exist for every machine in CI."""
    try:
        return binaries_of(requirement) / "nvidia"
    except pytest.skip.Exception as reason:
        pytest.fail(str(reason))


def assert_assembles_with_no_spills(ptx, architecture, folder):
    ptxas = wheel("nvidia-cuda-nvcc-cu12==12.9.86") / "cuda_nvcc/bin/ptxas"
    ptxas.chmod(0o755)
    command = [ptxas, f"-arch={architecture}", "-v", "--warning-as-error", ptx]
    report = output(*command, "-o", folder / "kernel.cubin", stderr=subprocess.STDOUT)
    assert f"entry function 'kvpool_move_tiles' for '{architecture}'" in report
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, report


def compile_abi_check(root):
    need("g++")
    headers = wheel("nvidia-cuda-runtime-cu12==12.9.79") / "cuda_runtime/include"
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{root}", f"-I{headers}", ABI_CHECK]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_shipped_ptx_is_what_its_source_compiles_to():
    ran = subprocess.run([*GENERATE, "--print"], capture_output=True)
    if platform.machine() != "x86_64" and b"No matching distribution" in ran.stderr:
        pytest.skip(f"pip cannot fetch the script's release of NVRTC for {platform.machine()}")
    assert ran.returncode == 0, ran.stderr.decode()
    assert ran.stdout == PTX.read_bytes(), "run scripts/generate-ptx, and commit what it writes"


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_shipped_ptx_compiles_with_no_spills(architecture, tmp_path):
    assert_assembles_with_no_spills(PTX, architecture, tmp_path)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_source_compiles_with_no_spills(architecture, tmp_path):
    libraries = wheel("nvidia-cuda-nvrtc-cu12==12.9.86") / "cuda_nvrtc/lib"
    virtual = architecture.replace("sm", "compute")
    text = output(sys.executable, "-c", COMPILE_SOURCE, GENERATE[1], libraries, virtual)
    assert f".target {architecture}\n" in text
    (tmp_path / "kernel.ptx").write_text(text)
    assert_assembles_with_no_spills(tmp_path / "kernel.ptx", architecture, tmp_path)


def test_the_drivers_declarations_agree_with_cuda_h():
    ran = compile_abi_check(ROOT)
    assert ran.returncode == 0, ran.stderr
    constants = set(re.findall(r"\b(k[A-Z]\w+) =", (ROOT / DEVICE / "cuda_driver.h").read_text()))
    assert constants == set(re.findall(r"ours::(k\w+) ==", ABI_CHECK.read_text()))


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("Address*, size_t)", "Address*, unsigned)", "cuMemAlloc_v2 has other parameters"),
        ("cuMemFree_v2", "cuMemFree", "cuMemFree has a newer version"),
        ("kNotReady = 600", "kNotReady = 34", "kNotReady"),
    ],
)
def test_a_declaration_that_differs_from_cuda_h_is_caught(right, wrong, complaint, tmp_path):
    header = (ROOT / DEVICE / "cuda_driver.h").read_text()
    assert right in header
    (tmp_path / DEVICE).mkdir(parents=True)
    header = header.replace('#include "', f'#include "{ROOT / DEVICE}/').replace(right, wrong)
    (tmp_path / DEVICE / "cuda_driver.h").write_text(header)
    ran = compile_abi_check(tmp_path)
    assert ran.returncode != 0
    assert complaint in ran.stderr
