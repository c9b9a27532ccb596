"""Finds and repairs a trace's ids that are not prefix-chained.

A block's KV depends on all the tokens before it. An id that hashes only the block's own tokens
makes the same text look like a hit wherever in a prompt it comes.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

TracePrompt = npt.NDArray[np.uint32]  # A number for each full block of one request.


def is_chained(prompts: Sequence[TracePrompt]) -> bool:
    """Whether each number always follows the same number, or always starts a prompt."""
    if not (prompts := [prompt for prompt in prompts if len(prompt)]):
        return True
    blocks = np.concatenate(prompts)
    previous = np.roll(blocks, 1)
    previous[np.cumsum([0, *map(len, prompts[:-1])])] = np.iinfo(np.uint32).max
    parent_of = np.zeros(int(blocks.max()) + 1, np.uint32)
    parent_of[blocks] = previous
    return bool((parent_of[blocks] == previous).all())


def chain(prompts: Sequence[TracePrompt], first_number: int) -> None:
    """Renumber the blocks in place, so that equal numbers mean equal prefixes."""
    numbers: defaultdict[int, int] = defaultdict(itertools.count(first_number).__next__)
    for prompt in prompts:
        number, chained = -1, []
        for block in prompt.tolist():
            number = numbers[number << 32 | block]
            chained.append(number)
        prompt[:] = chained
