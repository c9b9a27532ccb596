"""The worker side of a save: copies an output to the host, and puts it from another thread."""

import logging
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import MAX_BLOCK_BYTES
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_client._transfer.device.runtime import record_event
from kvpool_client.vllm._encoder.store import EncoderStore
from kvpool_client.vllm._options import Options

logger = logging.getLogger(__name__)

# Saves are dropped while this many are waiting for the pool.
_BACKLOG_SAVES = 1024


class EncoderSaves:
    """The saves of encoder outputs that are under way. `start` never waits for the pool."""

    def __init__(self, options: Options, model: str) -> None:
        self._store = EncoderStore(options.settings, model)
        self._timeout_s = options.settings.timeout_s
        self._backlog_bytes = options.limits.encoder_backlog_bytes
        self._thread = ThreadPoolExecutor(1, "kvpool-encoder-put")
        self._backlog: deque[tuple[Future[None], int]] = deque()  # With their sizes in bytes.

    def start(
        self, fields: Mapping[str, str], mm_hash: str, output: torch.Tensor, policy: pb.Policy
    ) -> None:
        while self._backlog and self._backlog[0][0].done():
            self._backlog.popleft()
        if (
            len(self._backlog) >= _BACKLOG_SAVES
            or sum(size for _, size in self._backlog) >= self._backlog_bytes
            or output.nbytes >= MAX_BLOCK_BYTES
        ):
            return
        # vLLM never writes to a cached output, so one that is on the host needs no copy.
        on_host = output.to("cpu", non_blocking=True)
        copied = record_event(output.device)
        future = self._thread.submit(self._put, fields, mm_hash, on_host, copied, policy)
        self._backlog.append((future, output.nbytes))

    def close(self) -> None:
        wait([future for future, _ in self._backlog], self._timeout_s)
        self._thread.shutdown(cancel_futures=True)
        self._store.close()

    def _put(
        self,
        fields: Mapping[str, str],
        mm_hash: str,
        output: torch.Tensor,
        copied: torch.Event,
        policy: pb.Policy,
    ) -> None:
        try:
            copied.synchronize()
            self._store.put(fields, mm_hash, output, policy)
        except PoolUnavailable as error:
            logger.debug("kvpool did not save an encoder output: %s", error)
        except Exception:  # Nobody reads this thread's results.
            logger.exception("kvpool could not save an encoder output")
