"""Has a prefill engine put a prompt's KV in the pool, for a decode engine to load."""

import json
import logging
import uuid

from kvpool_client._common.protocol.constants import REPORT_KEY
from kvpool_server.route.engines import Deaths, EngineFailed, Headers
from kvpool_server.route.fleet import Fleet
from kvpool_server.route.pool import Pool
from kvpool_server.route.prompts import Json, Prompt

logger = logging.getLogger(__name__)

_ONLY_FOR_DECODING = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")


def marked(body: Json) -> Json:
    """Tells the connector neither to drop this request's saves nor to skip its load."""
    params = body.get("kv_transfer_params") or {}
    if not isinstance(params, dict):  # The engine will say so.
        return body
    return body | {"kv_transfer_params": {REPORT_KEY: {}} | params}


async def is_saved(pool: Pool, response_id: str) -> bool:
    report = await pool.report(response_id)
    return report is not None and all(
        part.finished and not part.pending_blocks and not part.failed_blocks
        for part in report.sequences
    )


async def prefill(
    fleet: Fleet, path: str, headers: Headers, body: Json, prompt: Prompt, deaths: Deaths
) -> bool:
    """Whether the blocks are there. If not, the decode engine computes what it lacks."""
    body = {name: value for name, value in body.items() if name not in _ONLY_FOR_DECODING}
    data = json.dumps(marked(body) | {"max_tokens": 1}).encode()
    untried = list(fleet.prefillers)
    while fleet.pool.is_up and (untried := [engine for engine in untried if engine.is_up]):
        untried.remove(engine := await fleet.choose(untried, prompt, headers, body))
        # A client's own id may be in use, and a report covers every request that has it.
        own_headers = {**headers, "x-request-id": uuid.uuid4().hex}
        try:
            with fleet.serving(engine, prompt):
                response = await engine.ask(path, own_headers, data)
        except EngineFailed as error:
            deaths.note(engine, error)
            continue
        if not response or _is_aborted(response):
            continue
        fleet.locality.learn(engine, headers, response_id := str(response.get("id")))
        if not (saved := await is_saved(fleet.pool, response_id)):
            logger.warning("engine %s did not get %r into the pool", engine.url, response_id)
        return saved
    return False


def _is_aborted(response: Json) -> bool:
    return any(choice.get("finish_reason") == "abort" for choice in response.get("choices") or ())
