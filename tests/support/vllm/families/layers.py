"""Made-up layers, one class for each way in which a real layer uses its cache.

A cache is made of states: a token's KV, the compressed KV of several tokens, or a Mamba state.
Here a state's bytes are a function of the layer and of all the tokens up to the state's last.
`forward` checks every byte that the real layer would read, and writes every byte that it would.
"""

import zlib
from dataclasses import dataclass

import numpy as np
import torch

from support.vllm.noise import bytes_for

_NULL_BLOCK = 0


@dataclass
class Step:
    """The tokens of one request that a step computes."""

    request_id: str
    prefixes: np.ndarray  # A number for each token, which stands for everything up to it.
    start: int
    end: int
    good_end: int  # Tokens from here on are wrong drafts.
    prompt_tokens: int
    replayed: range  # The end of a hit, computed again only for the groups that it did not restore.


class Layer:
    """One layer's states, in the tensor that vLLM allocated for it."""

    first_shard = 0  # Of those that this rank holds, each of which has other bytes.

    def __init__(self, name, spec, cache, kernel_blocks_apart):
        """`cache` is shaped [kernel blocks, heads, states, content], as the layer's kernels see it.

        A block's first kernel block is its id times `kernel_blocks_apart`.
        """
        self.name, self.spec = name, spec
        self._bytes = cache.view(torch.uint8).numpy()
        self._apart = kernel_blocks_apart
        self._seed = zlib.crc32(name.encode())

    def forward(self, step, table):
        """Returns whether all that it read was right. `table` has the request's block ids."""
        raise NotImplementedError

    def newest_state(self, tokens):
        """Which state was written last, after so many tokens."""
        raise NotImplementedError

    def damage(self, table, state):
        """Flips the last bit of one state."""
        (kernel_block,), (row,) = self._places(table, np.array([state]))
        self._bytes[kernel_block, -1, row, -1] ^= 1

    def _places(self, table, states):
        blocks, in_block = np.divmod(states, self.spec.num_states)
        kernel_blocks, rows = np.divmod(in_block, self._bytes.shape[2])
        return table[blocks] * self._apart + kernel_blocks, rows

    def _values(self, numbers):
        """For each number, a state's bytes."""
        _, heads, _, content = self._bytes.shape
        shards = self.first_shard + np.arange(heads)
        return bytes_for(numbers[:, None] + self._seed + 977 * shards, content)

    def _write(self, table, states, numbers):
        kernel_blocks, rows = self._places(table, states)
        self._bytes[kernel_blocks, :, rows] = self._values(numbers)

    def _holds(self, table, states, numbers):
        kernel_blocks, rows = self._places(table, states)
        return np.array_equal(self._bytes[kernel_blocks, :, rows], self._values(numbers))


class Attention(Layer):
    """Attention over all tokens or over a window, with a state for every one or several tokens."""

    window = None
    is_restored = True  # Whether a hit restores it. If not, vLLM replays the hit's last window.
    reads_next_token = False  # An MTP draft's KV for a token depends on the token after it.

    def forward(self, step, table):
        per_state = self.spec.tokens_per_state
        first_written = max(step.start, step.replayed.stop) if self.is_restored else step.start
        read = self._read(step, min(first_written, step.end) // per_state)
        written = self._written(np.arange(first_written // per_state, step.end // per_state), table)
        is_right = self._holds(table, read, self._numbers(step, read))
        self._write(table, written, self._numbers(step, written))
        return is_right

    def newest_state(self, tokens):
        return tokens // self.spec.tokens_per_state - 1

    def _read(self, step, existing_states):
        first = step.start - self.window + 1 if self.window else 0
        first = max(first, 0 if self.is_restored else step.replayed.start)
        return np.arange(first // self.spec.tokens_per_state, existing_states)

    def _written(self, states, table):
        return states

    def _numbers(self, step, states):
        last_tokens = (states + 1) * self.spec.tokens_per_state - 1
        numbers = step.prefixes[last_tokens + self.reads_next_token]
        return np.where(last_tokens < step.good_end, numbers, 0)


class LastWindowAttention(Attention):
    """A DFlash draft's layer, which attends only once the prompt is computed, from its end."""

    def _read(self, step, existing_states):
        if step.end < step.prompt_tokens:
            return np.arange(0)
        return np.arange(max(0, step.good_end - self.window + 1), existing_states)

    def _written(self, states, table):
        return states[table[states // self.spec.num_states] != _NULL_BLOCK]


class ReferenceWindowAttention(Attention):
    """R-SWA: a generated token attends to the whole prompt, and to a window of the answer."""

    def _read(self, step, existing_states):
        states = np.arange(existing_states)
        return states[(states < step.prompt_tokens) | (states > step.start - self.window)]

    def _numbers(self, step, states):
        # Once the window has left some of the answer out, the KV depends on where the prompt ended.
        has_gap = states >= step.prompt_tokens + self.window
        return super()._numbers(step, states) + has_gap * step.prompt_tokens


class Ring(Layer):
    """A ring buffer in one block, with the tokens whose compressed state is not whole yet."""

    tokens_per_compressed_state = 1

    def forward(self, step, table):
        size = self.spec.block_size
        read = np.arange(step.start - step.start % self.tokens_per_compressed_state, step.start)
        written = np.arange(max(step.start, step.end - size), step.end)
        is_right = self._holds(table, read % size, step.prefixes[read])
        numbers = np.where(written < step.good_end, step.prefixes[written], 0)
        self._write(table, written % size, numbers)
        return is_right

    def newest_state(self, tokens):
        return (tokens - 1) % self.spec.block_size


class Recurrent(Layer):
    """A Mamba or linear-attention layer. A block has the state after the latest token within it."""

    manager = None  # Returns the scheduler's manager of the layer's group.

    def forward(self, step, table):
        size = self.spec.block_size
        before = {self.newest_state(step.start): step.start} if step.start else {}
        is_right = self._holds(table, *self._states_and_numbers(step, before))

        after = {self.newest_state(step.good_end): step.good_end}
        boundary = step.good_end // size * size
        if step.prompt_tokens <= step.start < boundary:  # Accepted drafts can pass a block's end.
            after[self.newest_state(boundary)] = boundary
        # Some kernels also write a state from the middle of a chunk, to a block set aside for it.
        tokens, position = self.manager()._checkpoints.get(step.request_id, (0, None))
        if step.start < tokens < step.end:
            after[position] = tokens
        self._write(table, *self._states_and_numbers(step, after))
        return is_right

    def newest_state(self, tokens):
        return (tokens - 1) // self.spec.block_size

    def _states_and_numbers(self, step, tokens_by_state):
        states = np.array([*tokens_by_state], int)
        return states, step.prefixes[np.array([*tokens_by_state.values()], int) - 1]
