"""Runs the device tests and then the device benchmark, on a GPU or else on the stand-in driver.

It exits with 1 if a test fails or the benchmark cannot measure. A missed target is only printed.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.gpu import run_and_print

ROOT = Path(__file__).parents[2]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/run gpu", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    json_file = parser.parse_args().json
    if json_file and (json_file.is_dir() or not os.access(json_file.parent, os.W_OK)):
        parser.error(f"cannot write {json_file}. Name a file in a folder that you may write to.")

    where = "the GPU" if torch.cuda.is_available() else "the stand-in CUDA driver"
    print(f"Running the device tests on {where}.", flush=True)
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/client/transfer/device"], cwd=ROOT
    )
    tests_passed = tests.returncode == 0

    document = run_and_print() | {"tests_passed": tests_passed}
    print(f"\nThe device tests {'passed' if tests_passed else 'FAILED'} on {where}.")
    if json_file:
        json_file.write_text(json.dumps(document, indent=2) + "\n")
    return 0 if tests_passed and not document["errors"] else 1


if __name__ == "__main__":
    sys.exit(main())
