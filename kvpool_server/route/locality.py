"""How much of a prompt the pool holds on each engine's host."""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kvpool_client._common.protocol.constants import MAX_BATCH_KEYS
from kvpool_client._common.protocol.encoder_keys import encoder_keys
from kvpool_client._common.protocol.keys import pack_keys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.route.engines import Engine, EngineFailed, Headers
from kvpool_server.route.hashes import Tokens, block_hashes
from kvpool_server.route.pool import Pool
from kvpool_server.route.prompts import Json
from kvpool_server.route.tokens import tokenize

logger = logging.getLogger(__name__)

_BUDGET_S = 0.25
_RELEARN_S = 10.0
# An image that is encoded already must still be prefilled.
_ITEM_WEIGHT = 0.5


@dataclass
class _Home:
    namespace: pb.Namespace
    segments: frozenset[int]


class Locality:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._homes: dict[str, _Home] = {}
        self._adapters: list[str] = []
        self._asked_at: dict[str, float] = {}
        self._learning: set[asyncio.Task[None]] = set()

    def learn(self, engine: Engine, headers: Headers, response_id: str) -> None:
        """Only a dump report ties an engine's URL to its namespace and its host's segments."""
        if time.monotonic() > self._asked_at.get(engine.url, -math.inf) + _RELEARN_S:
            self._asked_at[engine.url] = time.monotonic()
            task = asyncio.create_task(self._learn(engine, headers, response_id))
            self._learning.add(task)
            task.add_done_callback(self._learning.discard)

    async def shares(
        self, engines: Sequence[Engine], tokenizer: Engine, headers: Headers, body: Json
    ) -> dict[str, float]:
        """From 0 to 1, by URL. Empty if the pool cannot tell the engines apart in time."""
        homes = {e.url: self._homes[e.url] for e in engines if e.url in self._homes}
        if len({(home.namespace.id, home.segments) for home in homes.values()}) < 2:
            return {}
        if body.get("model") in self._adapters:  # Only engines can work out an adapter's keys.
            return {}
        try:
            shares = await asyncio.wait_for(self._score(homes, tokenizer, headers, body), _BUDGET_S)
        except (asyncio.TimeoutError, EngineFailed):
            return {}
        except (KeyError, TypeError, ValueError) as error:  # The request or the engine is odd.
            logger.debug("cannot score a prompt: %r", error)
            return {}
        # An engine that is passed over would never become known.
        best = max(shares.values(), default=0.0)
        return {engine.url: shares.get(engine.url, best) for engine in engines}

    async def _learn(self, engine: Engine, headers: Headers, response_id: str) -> None:
        reply = await self._pool.report(response_id)
        if reply and "hash_algorithm" in reply.namespace.fields:
            segments = frozenset(reply.sequences[-1].local_segments)
            self._homes[engine.url] = _Home(reply.namespace, segments)
            with contextlib.suppress(EngineFailed):
                if models := await engine.ask("/v1/models", headers):
                    self._adapters = [card["id"] for card in models["data"] if card.get("parent")]

    async def _score(
        self, homes: dict[str, _Home], tokenizer: Engine, headers: Headers, body: Json
    ) -> dict[str, float]:
        if not (tokens := await tokenize(tokenizer, headers, body)) or not tokens.ids:
            return {}
        by_namespace, shares = defaultdict(list), {}
        for url, home in homes.items():
            by_namespace[home.namespace.id].append(url)
        for urls in by_namespace.values():
            namespace = homes[urls[0]].namespace
            request = await asyncio.to_thread(_score_request, namespace, tokens)
            request.hosts.extend(pb.Host(segments=homes[url].segments) for url in urls)
            if not (reply := await self._pool.score(request)):
                return {}
            for url, score in zip(urls, reply.scores, strict=True):
                shares[url] = _share(score, int(namespace.fields["block_size"]), tokens)
        return shares


def _score_request(namespace: pb.Namespace, tokens: Tokens) -> pb.ScoreRequest:
    if len(tokens.ids) > MAX_BATCH_KEYS * int(namespace.fields["block_size"]):
        raise ValueError("the prompt is longer than any that is stored")
    encoder, item_keys = encoder_keys(namespace.fields, (item.mm_hash for item in tokens.items))
    return pb.ScoreRequest(
        namespace_id=namespace.id,
        keys=pack_keys(block_hashes(namespace.fields, tokens)),
        item_namespace_id=encoder.id,
        item_keys=item_keys,
    )


def _share(score: pb.HostScore, block_tokens: int, tokens: Tokens) -> float:
    prefix = score.prefix_blocks * block_tokens
    items = zip(tokens.items, score.items, strict=True)
    encoded = sum(max(0, item.stop - max(item.start, prefix)) for item, held in items if held)
    return (prefix + _ITEM_WEIGHT * encoded) / len(tokens.ids)
