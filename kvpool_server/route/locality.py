"""Finds out how much of a prompt the pool holds on each engine's host."""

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
from kvpool_client._common.protocol.identifiers import NamespaceId
from kvpool_client._common.protocol.keys import pack_keys
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.route.bodies.body import RequestBody
from kvpool_server.route.engines.client import EngineClient, Headers
from kvpool_server.route.errors import EngineFailed
from kvpool_server.route.hashes import TokenizedPrompt, block_hashes
from kvpool_server.route.pool_client import PoolClient
from kvpool_server.route.tokenizer import tokenize

logger = logging.getLogger(__name__)

_REFRESH_INTERVAL_S = 10.0
# An image whose encoder output is in the pool must still be prefilled, so it counts for less.
_ENCODED_MEDIA_WEIGHT = 0.5
# An engine could not tokenize more text in time, and trying would slow its other requests.
_MAX_TEXT_BYTES = 2 << 20
# What reading a reply of the wrong form can raise.
_BAD_REPLY_ERRORS = (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError)


@dataclass
class _EngineLocation:
    """An engine's namespace, and the ids of the segments on its host."""

    namespace: pb.Namespace
    segment_ids: frozenset[int]


class LocalityScorer:
    """Learns where each engine runs, and asks the master how much of a prompt each host holds.

    `timeout_s` limits the whole of one scoring: tokenizing, hashing and asking the master.
    """

    def __init__(self, pool: PoolClient, timeout_s: float) -> None:
        self._pool = pool
        self._timeout_s = timeout_s
        self._locations: dict[str, _EngineLocation] = {}  # By the engine's URL.
        self._refreshed_at: dict[str, float] = {}
        self._refresh_tasks: set[asyncio.Task[None]] = set()  # asyncio holds tasks only weakly.
        self._adapter_names: list[str] = []

    def refresh_location(self, engine: EngineClient, headers: Headers, response_id: str) -> None:
        """Read an engine's location in the background, unless that was done recently.

        Only the dump report of one of its responses ties an engine's URL to its location.
        """
        if time.monotonic() > self._refreshed_at.get(engine.url, -math.inf) + _REFRESH_INTERVAL_S:
            self._refreshed_at[engine.url] = time.monotonic()
            task = asyncio.create_task(self._refresh(engine, headers, response_id))
            self._refresh_tasks.add(task)
            task.add_done_callback(self._refresh_tasks.discard)

    def forget(self, url: str) -> None:
        self._locations.pop(url, None)
        self._refreshed_at.pop(url, None)

    async def shares(
        self,
        engines: Sequence[EngineClient],
        tokenizer: EngineClient,
        headers: Headers,
        body: RequestBody,
    ) -> dict[str, float]:
        """The share of the prompt, from 0 to 1, that each engine's host holds, by URL.

        The engine `tokenizer` tokenizes the prompt. The result is empty if the pool cannot tell
        the engines apart in time.
        """
        locations = {e.url: self._locations[e.url] for e in engines if e.url in self._locations}
        if len({(found.namespace.id, found.segment_ids) for found in locations.values()}) < 2:
            return {}
        if body.get("model") in self._adapter_names:  # Only engines can compute an adapter's keys.
            return {}
        is_too_long = body.outline.prefixes.size_bytes > _MAX_TEXT_BYTES
        if not body.is_editable or (is_too_long and not body.outline.token_ids):
            return {}
        try:
            scoring = self._score(locations, tokenizer, headers, body)
            shares = await asyncio.wait_for(scoring, self._timeout_s)
        except (asyncio.TimeoutError, EngineFailed):
            return {}
        except _BAD_REPLY_ERRORS as error:
            logger.debug("cannot score a prompt: %r", error)
            return {}
        # An engine with no known location gets the best score. If it were never chosen, it would
        # never send the dump report that gives its location.
        best = max(shares.values(), default=0.0)
        return {engine.url: shares.get(engine.url, best) for engine in engines}

    async def _refresh(self, engine: EngineClient, headers: Headers, response_id: str) -> None:
        report = await self._pool.dump_report(response_id)
        if not report or not engine.is_listed or "hash_algorithm" not in report.namespace.fields:
            return
        segment_ids = frozenset(report.sequences[-1].local_segments)
        self._locations[engine.url] = _EngineLocation(report.namespace, segment_ids)
        with contextlib.suppress(EngineFailed, *_BAD_REPLY_ERRORS):
            if models := await engine.fetch_json("/v1/models", headers):
                self._adapter_names = [card["id"] for card in models["data"] if card.get("parent")]

    async def _score(
        self,
        locations: dict[str, _EngineLocation],
        tokenizer: EngineClient,
        headers: Headers,
        body: RequestBody,
    ) -> dict[str, float]:
        prompt = await tokenize(tokenizer, headers, body)
        if not prompt or not prompt.token_ids:
            return {}
        urls_by_namespace: dict[NamespaceId, list[str]] = defaultdict(list)
        for url, location in locations.items():
            urls_by_namespace[NamespaceId(location.namespace.id)].append(url)
        shares = {}
        for urls in urls_by_namespace.values():
            namespace = locations[urls[0]].namespace
            request = await asyncio.to_thread(_score_request, namespace, prompt)
            request.hosts.extend(pb.Host(segments=locations[url].segment_ids) for url in urls)
            if not (reply := await self._pool.score(request)):
                return {}
            for url, score in zip(urls, reply.scores, strict=True):
                shares[url] = _share_of_prompt(score, int(namespace.fields["block_size"]), prompt)
        return shares


def _score_request(namespace: pb.Namespace, prompt: TokenizedPrompt) -> pb.ScoreRequest:
    if len(prompt.token_ids) > MAX_BATCH_KEYS * int(namespace.fields["block_size"]):
        raise ValueError("the prompt is longer than any that is stored")
    mm_hashes = (item.mm_hash for item in prompt.media)
    encoder_namespace, item_keys = encoder_keys(namespace.fields, mm_hashes)
    return pb.ScoreRequest(
        namespace_id=namespace.id,
        keys=pack_keys(block_hashes(namespace.fields, prompt)),
        item_namespace_id=encoder_namespace.id,
        item_keys=item_keys,
    )


def _share_of_prompt(score: pb.HostScore, block_tokens: int, prompt: TokenizedPrompt) -> float:
    """Count the prefix's tokens on a host, and those of the encoded media after that prefix."""
    prefix_tokens = score.prefix_blocks * block_tokens
    encoded_tokens = sum(
        max(0, item.stop - max(item.start, prefix_tokens))
        for item, is_held in zip(prompt.media, score.items, strict=True)
        if is_held
    )
    return (prefix_tokens + _ENCODED_MEDIA_WEIGHT * encoded_tokens) / len(prompt.token_ids)
