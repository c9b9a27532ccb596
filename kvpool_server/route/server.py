"""The router's HTTP server."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator, Sequence

from aiohttp import web

from kvpool_client._common.config.settings import Settings
from kvpool_server.route.engines import EngineClient, EngineFailed, open_http_client
from kvpool_server.route.locality import LocalityScorer
from kvpool_server.route.pool_client import PoolClient
from kvpool_server.route.relay import NO_ENGINE, RequestRelay
from kvpool_server.route.response_writer import (
    ClientDisconnected,
    error_response,
    forwarded_headers,
)
from kvpool_server.route.selector import EngineSelector

MAX_BODY_BYTES = 64 << 20
_SHUTDOWN_TIMEOUT_S = 10.0


@contextlib.asynccontextmanager
async def running_router(
    listener: socket.socket,
    settings: Settings,
    engine_urls: Sequence[str],
    prefill_urls: Sequence[str],
    *,
    engine_timeout_s: float,
    scoring_timeout_s: float,
) -> AsyncIterator[None]:
    """Serve on `listener`, and check the health of the pool and the engines, for the duration."""
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(open_http_client())
        pool = PoolClient(settings)
        stack.push_async_callback(pool.close)
        decoders = [EngineClient(url, http, engine_timeout_s) for url in engine_urls]
        prefillers = [EngineClient(url, http, engine_timeout_s) for url in prefill_urls]
        stack.callback(asyncio.create_task(pool.monitor_health()).cancel)
        for engine in decoders + prefillers:
            stack.callback(asyncio.create_task(engine.monitor_health()).cancel)
        locality = LocalityScorer(pool, scoring_timeout_s)
        app = _RouterEndpoints(EngineSelector(pool, locality, decoders, prefillers)).application()
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=_SHUTDOWN_TIMEOUT_S,
            auto_decompress=False,  # Like vLLM.
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=1024).start()
        yield


class _RouterEndpoints:
    """The handlers of the router's HTTP paths."""

    def __init__(self, selector: EngineSelector) -> None:
        self._selector = selector

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/v1/completions", self._generate)
        app.router.add_post("/v1/chat/completions", self._generate)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_route("*", "/{path:.*}", self._unknown)
        return app

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        too_large = f"a request takes at most {MAX_BODY_BYTES >> 20} MiB. Send media by URL."
        if (request.content_length or 0) > MAX_BODY_BYTES:
            return error_response(413, too_large)
        try:
            body = json.loads(await request.read())
            if not isinstance(body, dict):
                raise ValueError(f"it is a {type(body).__name__}")
            relay = RequestRelay(self._selector, request, body)
        except web.HTTPRequestEntityTooLarge:
            return error_response(413, too_large)
        except (ValueError, RecursionError) as error:
            return error_response(400, f"the request's body must be a JSON object: {error}")
        try:
            return await relay.run()
        except RecursionError:  # The body was just shallow enough to parse, but not to encode.
            return error_response(400, "the request's body is nested too deeply. Flatten it.")
        except ClientDisconnected:
            return web.Response()

    async def _models(self, request: web.Request) -> web.Response:
        """Forward the request to the first engine that answers, healthy ones first."""
        request_headers = forwarded_headers(request.headers)
        for engine in sorted(self._selector.decoders, key=lambda engine: not engine.is_up):
            with contextlib.suppress(EngineFailed):
                async with engine.call("GET", request.path, request_headers) as reply:
                    body = await reply.read()
                    headers = forwarded_headers(reply.headers)
                    return web.Response(status=reply.status, body=body, headers=headers)
        return error_response(503, NO_ENGINE)

    async def _health(self, _: web.Request) -> web.Response:
        selector = self._selector
        engines = {engine.url: engine.is_up for engine in selector.decoders + selector.prefillers}
        status = 200 if any(engine.is_up for engine in selector.decoders) else 503
        return web.json_response({"pool": selector.pool.is_up, "engines": engines}, status=status)

    async def _unknown(self, _: web.Request) -> web.Response:
        served = "POST /v1/completions, POST /v1/chat/completions, GET /v1/models and GET /health"
        return error_response(404, f"the router serves {served}. Ask an engine for anything else.")
