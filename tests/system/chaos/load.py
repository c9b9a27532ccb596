"""Runs one agent that gets and puts prompts for ever, checks every byte, and reports each call."""

import json
import logging
import os
import random
import sys
import threading
import time

import numpy as np

from kvpool_client import Agent, PoolUnavailable

TIMEOUT_S = 1.0
THREADS = 2
PAUSE_S = 0.05
# About 230 MB of blocks: more than the nodes' memory, so places are reused all the time.
PROMPTS = 400
BLOCKS = 6
LAYERS = 4
PIECE_BYTES = (1_001, 8_192, 16_384, 70_000)
# The load's own memory is made once, so that all growth is the agent's.
_NOISE = np.random.default_rng(0).integers(0, 256, BLOCKS * LAYERS * 70_000 + PROMPTS, np.uint8)


def report(**fields):
    """Prints one line of JSON, for the CallChecker in the parent process."""
    line = json.dumps({"thread": threading.current_thread().name, "at": time.monotonic(), **fields})
    os.write(1, f"{line}\n".encode())


def blocks_of(prompt):
    """Returns a prompt's blocks. Each prompt has its own offset in the noise, so all differ."""
    size = BLOCKS * LAYERS * PIECE_BYTES[prompt % len(PIECE_BYTES)]
    return _NOISE[prompt : prompt + size].reshape(BLOCKS, LAYERS, -1)


def wrong_blocks(into, expected, found):
    """Counts the wrong blocks. A hit must hold exactly what was put, and a miss only zeros."""
    return sum(
        not np.array_equal(block, right) if hit else bool(block.any())
        for block, right, hit in zip(into, expected, found, strict=True)
    )


class Caller:
    """One thread's load: it picks prompts, some far more often than others, and serves them."""

    def __init__(self, agent):
        self._agent = agent
        self._memory = np.ones_like(_NOISE)
        self._last_get = ((), (), ())

    def run(self, seed):
        choices = random.Random(seed)
        while True:
            try:
                report(served=self._serve(int(PROMPTS * choices.random() ** 3)))
            except PoolUnavailable:
                report(served=False)
            time.sleep(PAUSE_S)

    def _serve(self, prompt):
        """Returns whether the whole prompt was read, at once or after a put."""
        keys, blocks = [f"{prompt} {block}" for block in range(BLOCKS)], blocks_of(prompt)
        if self._call("match_prefix", keys) and self._get(keys, blocks, "reused"):
            return True
        self._call("put", keys, [[*block] for block in blocks])
        return self._get(keys, blocks, "read_back")

    def _get(self, keys, blocks, purpose):
        report(wrong=wrong_blocks(*self._last_get))  # Bytes must not arrive late, either.
        self._last_get = ((), (), ())
        into = self._memory[: blocks.size].reshape(blocks.shape)
        into.fill(0xFF)
        found = self._call("get", keys, [[*block] for block in into])
        self._last_get = (into, blocks, found)
        report(wrong=wrong_blocks(*self._last_get), **{purpose: sum(found)})
        return all(found)

    def _call(self, name, *arguments):
        report(begins=name)
        try:
            return getattr(self._agent, name)(*arguments)
        finally:
            report(ends=name)


def main(masters, socket_dir, seed):
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    with Agent(
        masters, "chaos", TIMEOUT_S, socket_dir=socket_dir, local_buffer_size="4MB"
    ) as agent:
        threads = [
            threading.Thread(target=Caller(agent).run, args=[f"{seed} {number}"], name=str(number))
            for number in range(THREADS)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
