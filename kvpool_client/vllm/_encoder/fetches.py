"""Fetches encoder outputs into the scheduler's process, ahead of the step that needs them.

vLLM has no way back from a promised output: a rank that lacks one ends the engine. So an output is
promised only once it is here and verified, and it reaches the ranks inside the step itself.
"""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from kvpool_client._common.errors import PoolUnavailable
from kvpool_client.vllm._encoder.store import Store

logger = logging.getLogger(__name__)

_THREADS = 4
# How long the pool is left alone after a fetch failed or ran late.
_REST_S = 5.0


@dataclass
class _Fetch:
    rows: int
    started_s: float
    future: "Future[torch.Tensor | None] | None"  # Until it has ended or been given up.
    output: torch.Tensor | None = None


class Fetches:
    def __init__(self, store: Store, timeout_s: float) -> None:
        self._store, self._timeout_s = store, timeout_s
        self.clock: Callable[[], float] = time.monotonic
        self._threads = ThreadPoolExecutor(_THREADS, "kvpool-encoder-get")
        self._by_request: dict[str, dict[str, _Fetch]] = {}
        self._rest_until_s = 0.0

    def gather(
        self,
        request_id: str,
        fields: Mapping[str, str],
        rows_by_hash: Mapping[str, int],
        max_rows: int,
    ) -> dict[str, torch.Tensor] | None:
        """The outputs that are here, of those that a request still needs; None to ask again.

        `max_rows` bounds what is held or on its way for all requests together.
        """
        held = self._by_request.pop(request_id, {})
        fetches = {name: held.pop(name) for name in rows_by_hash if name in held}
        _cancel(held)
        if not rows_by_hash:
            return {}
        self._by_request[request_id] = fetches
        everyones = [fetch for each in self._by_request.values() for fetch in each.values()]
        for fetch in everyones:
            self._poll(fetch)
        room = max_rows - sum(f.rows for f in everyones if f.future or f.output is not None)
        for name, rows in rows_by_hash.items():
            if name in fetches or self.clock() < self._rest_until_s:
                continue
            if rows > room:
                # Outputs that are on their way are about to be used, which makes room.
                if not fetches and any(fetch.future for fetch in everyones):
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
            fetch.future, output = None, future.result()
            # A trusted UUID may have been given to items of two sizes.
            fetch.output = output if output is not None and len(output) == fetch.rows else None

    def _give_up(self, fetch: _Fetch, error: BaseException) -> None:
        fetch.future = None
        if self.clock() >= self._rest_until_s:
            trace = None if isinstance(error, PoolUnavailable) else error
            logger.warning("kvpool loads no encoder output for a while: %s", error, exc_info=trace)
        self._rest_until_s = self.clock() + _REST_S


def _cancel(fetches: Mapping[str, _Fetch]) -> None:
    for fetch in fetches.values():
        if fetch.future:
            fetch.future.cancel()
