"""Has a prefill engine put a prompt's KV in the pool, for a decode engine to load."""

import logging
import uuid
from typing import Any

from kvpool_client._common.protocol.constants import REPORT_KEY
from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.bodies.body import OutgoingBody, RequestBody
from kvpool_server.route.engines.client import EngineClient, Headers
from kvpool_server.route.errors import EngineFailed
from kvpool_server.route.pool_client import PoolClient
from kvpool_server.route.prefixes import Json
from kvpool_server.route.relay import replies
from kvpool_server.route.relay.failover import Failover
from kvpool_server.route.selector import EngineSelector

logger = logging.getLogger(__name__)

_DECODE_ONLY_FIELDS = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")


def handover_mark(params: Any) -> Json:
    """The change that tells a connector not to drop a request's saves or skip its load.

    `params` is the request's `kv_transfer_params`.
    """
    if not isinstance(params := params or {}, dict):  # The engine will reject it.
        return {}
    return {"kv_transfer_params": {REPORT_KEY: {}} | params}


async def wait_until_saved(pool: PoolClient, response_id: str) -> bool:
    """Wait a limited time for a request's saves. Returns whether all its blocks are in the pool."""
    report = await pool.dump_report(response_id)
    return report is not None and all(
        sequence.finished and not sequence.pending_blocks and not sequence.failed_blocks
        for sequence in report.sequences
    )


async def prefill(
    selector: EngineSelector, headers: Headers, body: RequestBody, failover: Failover
) -> bool:
    """Try prefill engines until one answers, and return whether the blocks are in the pool.

    If they are not, the decode engine computes what it lacks.
    """
    refused: set[EngineClient] = set()
    while selector.pool.is_up:
        untried = failover.untried(selector.roster.prefillers)
        if not (ready := [e for e in untried if e.is_ready and e not in refused]):
            break
        if not (engine := await selector.choose(ready, headers, body)):
            continue
        try:
            response_id = await _prefill_on(selector, engine, headers, body)
        except EngineFailed as error:
            failover.record(engine, error)
            continue
        if not response_id:
            refused.add(engine)
            continue
        selector.locality.refresh_location(engine, headers, response_id)
        is_saved = await wait_until_saved(selector.pool, response_id)
        if not is_saved:
            logger.warning("engine %s did not get %r into the pool", engine.url, response_id)
        return is_saved
    return False


async def _prefill_on(
    selector: EngineSelector, engine: EngineClient, headers: Headers, body: RequestBody
) -> str:
    """Returns the response's id, or nothing if the engine refused the request."""
    # The client's own id may be in use, and a dump report covers every request that has it.
    headers = {**headers, "x-request-id": uuid.uuid4().hex}
    with selector.track_request(engine, body.outline.prefixes):
        response = await engine.fetch_json(body.api.value, headers, _one_token_request(body))
        if not response:
            return ""
        replies.check_answer(body.api, response)
        choices = response.get("choices")
        for choice in choices if isinstance(choices, list) else ():
            if isinstance(choice, dict) and choice.get("finish_reason") == "abort":
                raise EngineFailed("it aborted the request")
        selector.record_accepted(engine, body.outline.prefixes)
    return replies.response_id_of(response, b"")


def _one_token_request(body: RequestBody) -> OutgoingBody:
    changes, without = handover_mark(body.get("kv_transfer_params")), [*_DECODE_ONLY_FIELDS]
    if body.api is GenerationApi.RESPONSES:
        changes |= {"max_output_tokens": 1, "store": False}
        without += ["background", "request_id"]
    else:
        changes["max_tokens"] = 1
    thinking = body.get("thinking")
    if isinstance(thinking, dict) and "budget_tokens" in thinking:  # It must be below max_tokens.
        without.append("thinking")
    return body.edited(changes, without)
