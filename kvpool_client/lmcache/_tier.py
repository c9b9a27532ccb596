"""LMCache's lookups, loads and stores as calls on an AsyncAgent. A sick pool makes them miss."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from kvpool_client._agent.async_agent import AsyncAgent
from kvpool_client._agent.replies import PutOutcome
from kvpool_client._common.errors import PoolUnavailable
from kvpool_client.lmcache._parents import Chain, ChunkParents
from kvpool_client.lmcache._settings import AdapterSettings

logger = logging.getLogger(__name__)

# A transfer that stalls fails after `timeout_s`. One that only crawls is cancelled after this long.
# It must end before LMCache's lock on its chunks expires, by default after 300 s, since LMCache
# may then fill their memory with other chunks.
_MAX_TRANSFER_S = 30.0
_RECONNECT_S = 0.5
_KEPT = (PutOutcome.STORED, PutOutcome.PRESENT, PutOutcome.BUSY)


class PoolTier:
    """The pool as a tier of chunks. Each call returns a bool for each key, and never raises.

    Once a call has returned, nothing uses its memory. While the master does not answer, calls fail
    at once, and a task waits for its return. Only one event loop may use it.
    """

    def __init__(self, settings: AdapterSettings) -> None:
        self._agent = AsyncAgent(**settings.agent_arguments)
        self._agent._agent._master.sends_policies = False  # LMCache passes no request on.
        self._lookup_timeout_s = settings.lookup_timeout_s
        self._parents = ChunkParents()
        self._reconnecting: asyncio.Task[None] | None = None
        self._last_error = ""

    async def look_up(self, keys: Sequence[str]) -> list[bool]:
        self._parents.on_lookup(keys)
        return await self._or_miss(keys, lambda: self._exists(keys))

    async def load(self, keys: Sequence[str], chunks: Sequence[memoryview]) -> list[bool]:
        return await self._or_miss(keys, lambda: self._agent.get(keys, chunks))

    async def store(self, keys: Sequence[str], chunks: Sequence[memoryview]) -> list[bool]:
        return await self._or_miss(keys, lambda: self._put_chains(keys, chunks))

    async def close(self) -> None:
        await self._agent.close()

    async def _exists(self, keys: Sequence[str]) -> list[bool]:
        try:
            return await asyncio.wait_for(self._agent.exists(keys), self._lookup_timeout_s)
        except asyncio.TimeoutError:
            raise PoolUnavailable(
                f"the master did not answer within lookup_timeout_s={self._lookup_timeout_s:g}"
            ) from None

    async def _put_chains(self, keys: Sequence[str], chunks: Sequence[memoryview]) -> list[bool]:
        is_kept = [False] * len(keys)

        async def put(chain: Chain) -> None:
            outcomes = await self._agent.put(
                [keys[row] for row in chain.rows], [chunks[row] for row in chain.rows], chain.parent
            )
            for row, outcome in zip(chain.rows, outcomes, strict=True):
                is_kept[row] = outcome in _KEPT

        # Without return_exceptions, it would end at one put's failure while others still run.
        puts = map(put, self._parents.chains(keys))
        for error in await asyncio.gather(*puts, return_exceptions=True):
            if error is not None:
                raise error
        return is_kept

    async def _or_miss(
        self, keys: Sequence[str], call: Callable[[], Coroutine[Any, Any, list[bool]]]
    ) -> list[bool]:
        try:
            if self._reconnecting is None:
                return await asyncio.wait_for(call(), _MAX_TRANSFER_S)
        except PoolUnavailable as error:
            if self._reconnecting is None:
                logger.warning("kvpool: LMCache goes on without the pool: %s", error)
                self._reconnecting = asyncio.create_task(self._reconnect())
        except asyncio.TimeoutError:
            logger.warning("kvpool gave up a transfer after %g s", _MAX_TRANSFER_S)
        except ValueError as error:
            self._log_once(
                f"kvpool cannot move LMCache's chunks: {error}. If their sizes differ, give each "
                "KV dtype and serde a weights_id of its own."
            )
        except Exception as error:  # LMCache's request would wait for a result forever.
            self._log_once(f"kvpool failed to serve LMCache: {error!r}", is_bug=True)
        return [False] * len(keys)

    async def _reconnect(self) -> None:
        while self._reconnecting is not None:
            try:
                await self._exists([])
            except Exception:  # Whatever it was, the pool cannot be used yet.
                await asyncio.sleep(_RECONNECT_S)
            else:
                logger.info("kvpool: LMCache uses the pool again")
                self._reconnecting = None

    def _log_once(self, error: str, is_bug: bool = False) -> None:
        if error != self._last_error:
            logger.error("%s", error, exc_info=is_bug)
        self._last_error = error
