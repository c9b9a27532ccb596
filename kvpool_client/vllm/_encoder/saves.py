"""The worker side of a save: copies an output to the host, and puts it from another thread."""

import logging
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from kvpool_client._common.config.settings import Settings
from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.protocol.constants import MAX_BLOCK_BYTES
from kvpool_client._transfer.device.runtime import record_event
from kvpool_client.vllm._encoder.store import Store

logger = logging.getLogger(__name__)

# Saves are dropped while this much is waiting for the pool.
_BACKLOG_BYTES, _BACKLOG_SAVES = 256 << 20, 1024


class EncoderSaves:
    def __init__(self, settings: Settings, model: str) -> None:
        self._store, self._timeout_s = Store(settings, model), settings.timeout_s
        self._thread = ThreadPoolExecutor(1, "kvpool-encoder-put")
        self._backlog: deque[tuple[Future[None], int]] = deque()

    def start(self, fields: Mapping[str, str], mm_hash: str, output: torch.Tensor) -> None:
        while self._backlog and self._backlog[0][0].done():
            self._backlog.popleft()
        if (
            len(self._backlog) >= _BACKLOG_SAVES
            or sum(size for _, size in self._backlog) >= _BACKLOG_BYTES
            or output.nbytes >= MAX_BLOCK_BYTES
        ):
            return
        # vLLM never writes to a cached output, so one that is on the host needs no copy.
        on_host, copied = output.to("cpu", non_blocking=True), record_event(output.device)
        future = self._thread.submit(self._put, fields, mm_hash, on_host, copied)
        self._backlog.append((future, output.nbytes))

    def close(self) -> None:
        wait([future for future, _ in self._backlog], self._timeout_s)
        self._thread.shutdown(cancel_futures=True)
        self._store.close()

    def _put(
        self, fields: Mapping[str, str], mm_hash: str, output: torch.Tensor, copied: torch.Event
    ) -> None:
        try:
            copied.synchronize()
            self._store.put(fields, mm_hash, output)
        except PoolUnavailable as error:
            logger.debug("kvpool did not save an encoder output: %s", error)
        except Exception:  # Nobody reads this thread's results.
            logger.exception("kvpool could not save an encoder output")
