"""Builds and runs the C++ tests without Python: under sanitizers, and on other CPUs."""

import hashlib
import platform
import re
import subprocess
from pathlib import Path

import pytest
from support.sandbox import need

from kvpool_client import _native
from kvpool_client._common.protocol.keys import pack_keys

ROOT = Path(__file__).parents[2]
# Every host must agree on it, or no block would verify across hosts.
CHECKSUM = "16a6d6f36a71a910"
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
SHARING_TESTS = re.findall(r" TEST\((\w+)\),", (ROOT / "tests/native/sharing_test.cpp").read_text())


def build(name, folder, compiler, *flags):
    need(compiler)
    source = ROOT / f"tests/native/{name}.cpp"
    binary = folder / name
    common = ["-std=c++20", "-pthread", "-Wall", "-Wextra", f"-I{ROOT}"]
    subprocess.run([compiler, *common, *flags, source, "-o", binary], check=True)
    return binary


def build_and_run(tmp_path, compiler, *flags, emulator=()):
    need(*emulator[:1])
    binary = build("native_test", tmp_path, compiler, *flags)
    return subprocess.check_output([*emulator, binary], text=True).split()


@pytest.fixture(scope="module")
def sharing_test(tmp_path_factory):
    return build("sharing_test", tmp_path_factory.mktemp("sharing"), "g++", *SANITIZERS)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARING_TESTS)
def test_nodes_share_staging_and_connections(sharing_test, name):
    assert subprocess.check_output([sharing_test, name], text=True) == "passed\n"


@pytest.mark.slow
def test_the_cpp_is_clean_under_asan_and_ubsan(tmp_path):
    assert build_and_run(tmp_path, "g++", "-g1", *SANITIZERS) == [_native.KERNEL, CHECKSUM]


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


@pytest.mark.slow
def test_random_policies_leave_the_table_consistent_under_asan_and_ubsan(tmp_path):
    binary = build("policy_test", tmp_path, "g++", "-g1", *SANITIZERS)
    assert subprocess.run([binary], capture_output=True, text=True).stdout == "passed\n"


@pytest.mark.slow
def test_the_index_agrees_with_a_plain_map_under_asan_and_ubsan(tmp_path):
    binary = build("index_test", tmp_path, "g++", "-O1", "-g1", *SANITIZERS)
    assert subprocess.run([binary], capture_output=True, text=True).stdout == "passed\n"
