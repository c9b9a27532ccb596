"""Fetches encoder outputs into the scheduler's process, ahead of the step that needs them.

Once a connector says that it has an output, vLLM cannot fall back: a rank that lacks it ends the
engine. So the connector says so only once the output is here and verified, and sends it to the
ranks in the step's metadata.
"""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client._common.system.backoff import Backoff
from kvpool_client.vllm._encoder.store import EncoderStore

logger = logging.getLogger(__name__)

_THREADS = 4
# How long the pool is left alone after a fetch failed or ran late.
_BACKOFF_S = 5.0


@dataclass
class _Fetch:
    """One output for one request."""

    rows: int  # The number of embeddings that it should have.
    started_s: float
    future: "Future[torch.Tensor | None] | None"  # Until it has ended or been given up.
    output: torch.Tensor | None = None


class EncoderFetches:
    """The outputs that are being fetched, or have been, for each request. No method waits."""

    def __init__(self, store: EncoderStore, timeout_s: float) -> None:
        self._store = store
        self._timeout_s = timeout_s
        self.clock: Callable[[], float] = time.monotonic
        self._threads = ThreadPoolExecutor(_THREADS, "kvpool-encoder-get")
        self._by_request: dict[str, dict[str, _Fetch]] = {}
        self._backoff = Backoff(_BACKOFF_S)

    def gather(
        self,
        request_id: str,
        fields: Mapping[str, str],
        rows_by_hash: Mapping[str, int],
        max_rows: int,
    ) -> dict[str, torch.Tensor] | None:
        """Fetches the outputs that a request needs, and returns the hits. None means ask again.

        `max_rows` bounds what is held or on its way for all requests together.
        """
        held = self._by_request.pop(request_id, {})
        fetches = {name: held.pop(name) for name in rows_by_hash if name in held}
        _cancel(held)
        if not rows_by_hash:
            return {}
        self._by_request[request_id] = fetches
        all_fetches = [fetch for each in self._by_request.values() for fetch in each.values()]
        for fetch in all_fetches:
            self._poll(fetch)
        room = max_rows - sum(f.rows for f in all_fetches if f.future or f.output is not None)
        for name, rows in rows_by_hash.items():
            if name in fetches or self._backoff.is_active(self.clock()):
                continue
            if rows > room:
                # Outputs that are on their way are about to be used, which makes room.
                if not fetches and any(fetch.future for fetch in all_fetches):
                    return None
                break
            room -= rows
            future = self._threads.submit(self._store.get, fields, name)
            fetches[name] = _Fetch(rows, self.clock(), future)
        if any(fetch.future for fetch in fetches.values()):
            return None
        return {name: fetch.output for name, fetch in fetches.items() if fetch.output is not None}

    def release(self, request_id: str, mm_hash: str) -> None:
        self._by_request.get(request_id, {}).pop(mm_hash, None)

    def forget(self, request_id: str) -> None:
        _cancel(self._by_request.pop(request_id, {}))

    def forget_all(self) -> None:
        for request_id in list(self._by_request):
            self.forget(request_id)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._store.close()

    def _poll(self, fetch: _Fetch) -> None:
        if not (future := fetch.future):
            return
        if not future.done():
            if self.clock() > fetch.started_s + self._timeout_s:
                future.cancel()
                self._give_up(fetch, PoolUnavailable(f"no output within {self._timeout_s:g} s"))
        elif error := future.exception():
            self._give_up(fetch, error)
        else:
            fetch.future = None
            output = future.result()
            # A trusted UUID may have been given to items of two sizes.
            fetch.output = output if output is not None and len(output) == fetch.rows else None

    def _give_up(self, fetch: _Fetch, error: BaseException) -> None:
        fetch.future = None
        if not self._backoff.is_active(self.clock()):
            trace = None if isinstance(error, PoolUnavailable) else error
            logger.warning("kvpool loads no encoder output for a while: %s", error, exc_info=trace)
        self._backoff.start(self.clock())


def _cancel(fetches: Mapping[str, _Fetch]) -> None:
    for fetch in fetches.values():
        if fetch.future:
            fetch.future.cancel()
