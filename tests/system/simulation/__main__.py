"""Runs a range of seeds: python -m system.simulation FIRST_SEED END_SEED, in the tests' folder."""

import logging
import sys
from collections import Counter

from system.simulation.cluster import run

logging.disable()
totals, failures = Counter(), 0
for seed in range(*map(int, sys.argv[1:])):
    try:
        totals += run(seed)
    except Exception as error:
        failures += 1
        print(f"seed {seed}: {error!r}", flush=True)
print(f"{failures} failed", dict(totals))
sys.exit(bool(failures))
