"""Has a prefill engine put a prompt's KV in the pool, for a decode engine to load."""

import json
import logging
import uuid

from kvpool_client._common.protocol.constants import REPORT_KEY
from kvpool_server.route.engines import CrashCounter, EngineFailed, Headers
from kvpool_server.route.pool_client import PoolClient
from kvpool_server.route.prefixes import Json, PromptPrefixes
from kvpool_server.route.selector import EngineSelector

logger = logging.getLogger(__name__)

_DECODE_ONLY_FIELDS = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")


def with_handover_mark(body: Json) -> Json:
    """Add the mark that tells a connector not to drop this request's saves or skip its load."""
    params = body.get("kv_transfer_params") or {}
    if not isinstance(params, dict):  # The engine will reject it.
        return body
    return body | {"kv_transfer_params": {REPORT_KEY: {}} | params}


async def wait_until_saved(pool: PoolClient, response_id: str) -> bool:
    """Wait a limited time for a request's saves. Returns whether all its blocks are in the pool."""
    report = await pool.dump_report(response_id)
    return report is not None and all(
        sequence.finished and not sequence.pending_blocks and not sequence.failed_blocks
        for sequence in report.sequences
    )


async def prefill(
    selector: EngineSelector,
    path: str,
    headers: Headers,
    body: Json,
    prompt: PromptPrefixes,
    crashes: CrashCounter,
) -> bool:
    """Try prefill engines until one answers, and return whether the blocks are in the pool.

    If they are not, the decode engine computes what it lacks.
    """
    body = {name: value for name, value in body.items() if name not in _DECODE_ONLY_FIELDS}
    data = json.dumps(with_handover_mark(body) | {"max_tokens": 1}).encode()
    untried = selector.prefillers
    while selector.pool.is_up:
        untried = [engine for engine in untried if engine.is_up]
        if not untried:
            break
        engine = await selector.choose(untried, prompt, headers, body)
        untried.remove(engine)
        # The client's own id may be in use, and a dump report covers every request that has it.
        unique_headers = {**headers, "x-request-id": uuid.uuid4().hex}
        try:
            with selector.track_request(engine, prompt):
                response = await engine.fetch_json(path, unique_headers, data)
        except EngineFailed as error:
            crashes.record_failure(engine, error)
            continue
        if not response or _is_aborted(response):
            continue
        response_id = str(response.get("id"))
        selector.locality.refresh_location(engine, headers, response_id)
        is_saved = await wait_until_saved(selector.pool, response_id)
        if not is_saved:
            logger.warning("engine %s did not get %r into the pool", engine.url, response_id)
        return is_saved
    return False


def _is_aborted(response: Json) -> bool:
    return any(choice.get("finish_reason") == "abort" for choice in response.get("choices") or ())
