import hashlib
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from kvpool_client import _native
from kvpool_client._keys import pack_keys

ROOT = Path(__file__).parents[1]
# Every host must agree on it, or no block would verify across hosts.
CHECKSUM = "16a6d6f36a71a910"


def build_and_run(tmp_path, compiler, *flags, emulator=()):
    for program in (compiler, *emulator[:1]):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    source, binary = ROOT / "tests/native/native_test.cpp", tmp_path / "native_test"
    common = ["-std=c++20", "-pthread", "-Wall", "-Wextra", f"-I{ROOT}"]
    subprocess.run([compiler, *common, *flags, source, "-o", binary], check=True)
    return subprocess.check_output([*emulator, binary], text=True).split()


@pytest.mark.slow
def test_the_cpp_is_clean_under_asan_and_ubsan(tmp_path):
    flags = ("-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    assert build_and_run(tmp_path, "g++", *flags) == [_native.KERNEL, CHECKSUM]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="this host is not x86")
def test_a_cpu_without_avx2_chooses_the_portable_copy(tmp_path):
    emulator = ("qemu-x86_64", "-cpu", "Nehalem")
    assert build_and_run(tmp_path, "g++", "-O2", emulator=emulator) == ["portable", CHECKSUM]


@pytest.mark.slow
def test_arm_computes_the_same_checksum(tmp_path):
    output = build_and_run(
        tmp_path, "aarch64-linux-gnu-g++", "-O2", "-static", emulator=("qemu-aarch64",)
    )
    assert output == ["portable", CHECKSUM]


def test_keys_of_other_widths_are_hashed_by_blake2s():
    keys = [bytes(range(size)) for size in range(200)]
    expected = [
        k if len(k) == 32 else hashlib.blake2s(k, person=b"kvpool/k").digest() for k in keys
    ]
    assert pack_keys(keys) == b"".join(expected)
