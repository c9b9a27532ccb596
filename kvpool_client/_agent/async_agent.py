"""AsyncAgent, the public class that puts and gets blocks for asyncio programs."""

import asyncio
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from kvpool_client._agent import replies
from kvpool_client._agent.agent import Agent
from kvpool_client._agent.async_access import AsyncAccess
from kvpool_client._agent.calls import finish_read
from kvpool_client._agent.replies import PutOutcome
from kvpool_client._common.protocol.identifiers import Key
from kvpool_client._common.rpc.aio_master_client import AioMasterClient
from kvpool_client._memory.batches import BlockCache
from kvpool_client._memory.paged import Blocks


class AsyncAgent:
    """Agent for asyncio, with the same arguments, results and errors. No call takes a thread.

    Once a cancelled call has raised CancelledError, its memory is the caller's again: nothing
    writes to it, and nothing that the caller then writes to it is stored.

    The constructor is not a coroutine. As Agent's does, it blocks until a master has answered, for
    at most `timeout_s`.
    """

    def __init__(
        self,
        master: str | None = None,
        namespace: str | None = None,
        timeout_s: float | None = None,
        **settings: Any,
    ) -> None:
        self._agent = agent = Agent(master, namespace, timeout_s, **settings)
        self._pool = AsyncAccess(agent._settings, agent._master, agent._transfers)
        self._close = weakref.finalize(self, _close, os.getpid(), agent, self._pool)

    async def __aenter__(self) -> "AsyncAgent":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Fail the calls that are under way, and release the agent's threads and connections."""
        # It can wait for the master, so it runs on a thread. A cancellation does not stop it.
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, self._close))

    @property
    def paths(self) -> dict[str, str]:
        """How this agent reaches each node that it is using: "shm", or a protocol."""
        return self._agent.paths

    def register(self, buffer: Any) -> None:
        """Let a NIC read this memory without staging. The agent keeps it alive until it closes."""
        self._agent.register(buffer)

    def register_cache(self, layers: Iterable[Any] | Mapping[str, Any]) -> BlockCache:
        """Describe a paged cache once: a tensor or array a layer, blocks on the first axis."""
        return self._agent.register_cache(layers)

    async def exists(self, keys: Iterable[Key]) -> list[bool]:
        """Whether the pool has each key."""
        return replies.presence(await self._pool.ask(self._agent._lookup_request(keys)))

    async def match_prefix(self, keys: Iterable[Key]) -> int:
        """How many leading keys are present."""
        return replies.prefix_length(await self._pool.ask(self._agent._lookup_request(keys)))

    async def sizes(self, keys: Iterable[Key]) -> list[int | None]:
        """The size in bytes of each key's value, or None where a get would miss."""
        return replies.value_sizes(await self._pool.ask(self._agent._locate_request(keys)))

    async def put(
        self,
        keys: Iterable[Key],
        values: Blocks | Iterable[Any],
        after: Key | None = None,
        *,
        ttl_s: float | None = None,
        retain_s: float | None = None,
        tags: Iterable[str] = (),
    ) -> list[PutOutcome]:
        """Store the keys that the pool lacks, as `Agent.put` does."""
        put = self._agent._new_put(keys, values, after, ttl_s, retain_s, tags)
        while (request := put.request) is not None:
            reply = await self._pool.ask(request)
            if put.on_reply(reply):
                try:
                    put.on_written(await self._pool.transfer(request, reply, put.batch))
                except BaseException:
                    self._pool.tell(put.give_back())
                    raise
        return replies.put_outcomes(put.outcomes)

    async def get(self, keys: Iterable[Key], into: Blocks | Iterable[Any]) -> list[bool]:
        """Fill each destination with exactly the bytes put under its key, or else with zeros."""
        request, batch = self._agent._get_arguments(keys, into)
        reply = await self._pool.ask(request)
        replies.check_sizes(reply, batch)
        results = await self._pool.transfer(request, reply, batch)
        if (drop := finish_read(request, reply, batch, results)) is not None:
            self._pool.tell(drop)
        return replies.hits(results)

    async def retain(self, keys: Iterable[Key], seconds: float) -> int:
        """Retain a prefix, as `Agent.retain` does. Returns how many leading keys are retained."""
        return (await self._pool.ask(self._agent._retain_request(keys, seconds))).retained_keys

    async def prefetch(self, keys: Iterable[Key]) -> None:
        """Start to bring the blocks into memory on this host, and return at once."""
        await self._pool.ask(self._agent._prefetch_request(keys))

    async def dump_report(self, request_id: str, wait_s: float = 0.0) -> dict[str, Any] | None:
        """What vLLM stored for a recent request, as from `Agent.dump_report`."""
        request = self._agent._dump_report_request(request_id, wait_s)
        master = AioMasterClient(self._agent._settings)  # Its wait must delay no other call.
        try:
            return replies.dump_report(await master.get_dump_report(request))
        except KeyError:
            return None
        finally:
            await master.close()


def _close(pid: int, agent: Agent, pool: AsyncAccess) -> None:
    """A forked child has none of its parent's threads."""
    if os.getpid() == pid:
        agent.close()
        pool.close()
