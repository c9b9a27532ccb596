"""Runs the shipped data plane and kernel source on the stand-in CUDA driver, under sanitizers.

The scenarios are C++, in tests/native/device.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from native.planted_bugs import BUGS, PRELUDE, plant
from support.sandbox import need

ROOT = Path(__file__).parents[3]
NATIVE = Path("kvpool_client/_transfer/native")
PTX = ROOT / "kvpool_client/_transfer/device/kernel.ptx"
SCENARIOS = [
    name
    for path in sorted(ROOT.glob("tests/native/device/*_scenarios.h"))
    for name in re.findall(r"^SCENARIO\(\s*(\w+)\)", path.read_text(), re.MULTILINE)
]
SEED = int(os.environ.get("SCENARIO_SEED", "1"))
HANG_S = 300
pytestmark = pytest.mark.slow


class Program:
    """The executable of the scenarios, with the stand-in, compiled from the sources in `root`."""

    def __init__(self, root, folder, *flags):
        need("g++")
        self._driver = folder / "libstand_in.so"
        self._program = folder / "scenarios"
        compiler = ["g++", "-std=c++20", "-pthread", "-g1", f"-I{root}", *flags]
        compiler += ["-Wall", "-Wextra", "-Wno-unknown-pragmas"]
        library = ["-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fvisibility-inlines-hidden"]
        driver = root / "tests/support/cuda_stand_in/driver.cpp"
        main = root / "tests/native/device/main.cpp"
        subprocess.run([*compiler, *library, driver, "-o", self._driver], check=True)
        subprocess.run([*compiler, main, self._driver, "-o", self._program], check=True)

    def run(self, scenario, **environment):
        command = [*fixed_addresses(), self._program, self._driver, PTX, scenario, str(SEED)]
        environment = {**os.environ, "TSAN_OPTIONS": "atexit_sleep_ms=0", **environment}
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=HANG_S
        )


def fixed_addresses():
    """Return the prefix of a command that turns address randomisation off, if that is allowed.

    Older sanitizers crash under the wider randomisation of new kernels. Some containers do not
    allow turning it off, and there the program runs as it is.
    """
    if shutil.which("setarch") and not subprocess.run(["setarch", "-R", "true"]).returncode:
        return ["setarch", "-R"]
    return []


def assert_passed(ran):
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "passed\n", ""), ran.stderr


@pytest.fixture(scope="module")
def under_tsan(tmp_path_factory):
    return Program(ROOT, tmp_path_factory.mktemp("tsan"), "-O1", "-fsanitize=thread")


@pytest.fixture(scope="module")
def under_asan(tmp_path_factory):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += ["-fno-sanitize=null,alignment,vptr,pointer-overflow"]  # They double the compile.
    return Program(ROOT, tmp_path_factory.mktemp("asan"), *flags)


@pytest.fixture(scope="module")
def with_bugs(tmp_path_factory):
    root = tmp_path_factory.mktemp("planted")
    for folder in (
        NATIVE,
        "kvpool_client/_common/protocol/native",
        "tests/native",
        "tests/support/cuda_stand_in",
    ):
        shutil.copytree(ROOT / folder, root / folder)
    plant(root / NATIVE)
    for path in root.glob("tests/native/device/*_scenarios.h"):
        if not any(bug.scenario in path.read_text() for bug in BUGS.values()):
            path.write_text("")  # It would only make the compile longer.
    (root / "prelude.h").write_text(PRELUDE)
    return Program(root, root, "-fsanitize=thread", "-include", root / "prelude.h")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_scenario_passes_with_no_data_race(under_tsan, scenario):
    assert_passed(under_tsan.run(scenario))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_scenario_passes_with_no_memory_error_or_leak(under_asan, scenario):
    assert_passed(under_asan.run(scenario))


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(with_bugs, name):
    ran = with_bugs.run(BUGS[name].scenario, PLANTED_BUG=name)
    assert ran.returncode != 0
    assert BUGS[name].evidence in ran.stderr, ran.stderr


@pytest.mark.parametrize("scenario", sorted({bug.scenario for bug in BUGS.values()}))
def test_the_edited_sources_pass_while_no_bug_is_on(with_bugs, scenario):
    assert_passed(with_bugs.run(scenario, PLANTED_BUG="none"))
