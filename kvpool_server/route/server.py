"""The router's HTTP server."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator, Sequence

from aiohttp import web

from kvpool_client._common.config.settings import Settings
from kvpool_server.route.client import ClientLeft, error_response, passed_on
from kvpool_server.route.engines import Engine, EngineFailed, open_session
from kvpool_server.route.fleet import Fleet
from kvpool_server.route.pool import Pool
from kvpool_server.route.relay import NO_ENGINE, Relay

MAX_BODY_BYTES = 64 << 20
_SHUTDOWN_S = 10.0


@contextlib.asynccontextmanager
async def running_router(
    listener: socket.socket,
    settings: Settings,
    engine_urls: Sequence[str],
    prefill_urls: Sequence[str],
    patience_s: float,
) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(open_session())
        pool = stack.enter_context(contextlib.closing(Pool(settings)))
        decoders = [Engine(url, session, patience_s) for url in engine_urls]
        prefillers = [Engine(url, session, patience_s) for url in prefill_urls]
        for watch in (pool.watch(), *(engine.watch() for engine in decoders + prefillers)):
            stack.callback(asyncio.create_task(watch).cancel)
        app = _Handlers(Fleet(pool, decoders, prefillers)).application()
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=_SHUTDOWN_S,
            auto_decompress=False,  # Like vLLM.
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=1024).start()
        yield


class _Handlers:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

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
            if not isinstance(body := json.loads(await request.read()), dict):
                raise ValueError(f"it is a {type(body).__name__}")
            relay = Relay(self._fleet, request, body)
        except web.HTTPRequestEntityTooLarge:
            return error_response(413, too_large)
        except (ValueError, RecursionError) as error:
            return error_response(400, f"the request's body must be a JSON object: {error}")
        try:
            return await relay.run()
        except RecursionError:  # It could be read, but only just.
            return error_response(400, "the request's body is nested too deeply. Flatten it.")
        except ClientLeft:
            return web.Response()

    async def _models(self, request: web.Request) -> web.Response:
        for engine in sorted(self._fleet.decoders, key=lambda engine: not engine.is_up):
            with contextlib.suppress(EngineFailed):
                async with engine.call("GET", request.path, passed_on(request.headers)) as reply:
                    body, headers = await reply.read(), passed_on(reply.headers)
                    return web.Response(status=reply.status, body=body, headers=headers)
        return error_response(503, NO_ENGINE)

    async def _health(self, _: web.Request) -> web.Response:
        fleet = self._fleet
        engines = {engine.url: engine.is_up for engine in fleet.decoders + fleet.prefillers}
        status = 200 if any(engine.is_up for engine in fleet.decoders) else 503
        return web.json_response({"pool": fleet.pool.is_up, "engines": engines}, status=status)

    async def _unknown(self, _: web.Request) -> web.Response:
        served = "POST /v1/completions, POST /v1/chat/completions, GET /v1/models and GET /health"
        return error_response(404, f"the router serves {served}. Ask an engine for anything else.")
