"""The router's HTTP server."""

import asyncio
import contextlib
import posixpath
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from kvpool_client._common.config.settings import Settings
from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.bodies.body import RequestBody
from kvpool_server.route.bodies.parser import BodyParser
from kvpool_server.route.bodies.uploads import LARGE_BODY_BYTES, UploadBudget, UploadRules
from kvpool_server.route.engines.client import open_http_client
from kvpool_server.route.engines.discovery import EngineSource
from kvpool_server.route.engines.roster import EngineRoster
from kvpool_server.route.errors import ClientDisconnected, RequestFailed
from kvpool_server.route.locality import LocalityScorer
from kvpool_server.route.metrics import RouterMetrics
from kvpool_server.route.pool_client import PoolClient
from kvpool_server.route.relay.generation import RequestRelay
from kvpool_server.route.relay.passthrough import PassthroughRelay
from kvpool_server.route.relay.response_writer import ResponseWriter, forwarded_headers
from kvpool_server.route.relay.stored_responses import StoredResponses, path_of
from kvpool_server.route.selector import EngineSelector

_SHUTDOWN_TIMEOUT_S = 10.0
_CLIENT_CLOSED = 499  # nginx's status for a request whose client disconnected.

# Only the paths below reach an engine, so an admin route of a later vLLM stays private too.
_GENERATION_PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages")
# /invocations is left out: it generates text, but vLLM checks no API key for it.
_PASSTHROUGH_PATHS = (
    *("/tokenize", "/detokenize", "/v1/messages/count_tokens"),
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
    *("/generative_scoring", "/v1/decisions", "/v1/systemone"),
    *("/v1/audio/transcriptions", "/v1/audio/translations"),
    *("/v1/chat/completions/batch", "/cohere/v2/chat", "/inference/v1/generate"),
    *("/v1/completions/render", "/v1/chat/completions/render", "/cohere/v2/chat/render"),
    *("/v1/responses/render", "/v1/messages/render"),
    *("/v1/completions/derender", "/v1/chat/completions/derender"),
)
_LOOKUP_PATHS = ("/v1/models", "/version", "/tokenizer_info")


@contextlib.asynccontextmanager
async def running_router(
    listener: socket.socket,
    settings: Settings,
    engine_sources: Sequence[EngineSource],
    prefill_sources: Sequence[EngineSource],
    *,
    engine_timeout_s: float,
    scoring_timeout_s: float,
) -> AsyncIterator[None]:
    """Serve on `listener`, and check the health of the pool and the engines, for the duration."""
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(open_http_client())
        pool = PoolClient(settings)
        stack.push_async_callback(pool.close)
        stack.callback(asyncio.create_task(pool.monitor_health()).cancel)
        parser = BodyParser(LARGE_BODY_BYTES)
        stack.push_async_callback(parser.close)
        roster = EngineRoster(http, engine_timeout_s, engine_sources, prefill_sources)
        selector = EngineSelector(pool, LocalityScorer(pool, scoring_timeout_s), roster)
        await stack.enter_async_context(roster.running(on_removed=selector.forget))
        runner = web.AppRunner(
            _RouterEndpoints(selector, parser).application(),
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=_SHUTDOWN_TIMEOUT_S,
            auto_decompress=False,  # Like vLLM.
            read_bufsize=64 << 10,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=1024).start()
        yield


class _RouterEndpoints:
    """The handlers of the router's HTTP paths."""

    def __init__(self, selector: EngineSelector, parser: BodyParser) -> None:
        self._selector = selector
        self._parser = parser
        self._uploads = UploadBudget(UploadRules())
        self._stored = StoredResponses(selector.roster)
        self._metrics = RouterMetrics()

    def application(self) -> web.Application:
        app = web.Application()
        for add_route, paths, relay in (
            (app.router.add_post, _GENERATION_PATHS, self._generate),
            (app.router.add_post, _PASSTHROUGH_PATHS, self._pass_through),
            (app.router.add_get, _LOOKUP_PATHS, self._look_up),
            (app.router.add_get, ["/v1/responses/{id}"], self._stored_response),
            (app.router.add_post, ["/v1/responses/{id}/cancel"], self._stored_response),
        ):
            for path in paths:
                add_route(path, self._handler(path, relay))
        app.router.add_get("/health", self._health)
        app.router.add_get("/healthz", self._liveness)
        app.router.add_get("/metrics", self._metrics_page)
        app.router.add_route("*", "/{path:.*}", self._handler("other", self._unknown))
        return app

    def _handler(
        self, route: str, relay: Callable[[web.Request, ResponseWriter], Awaitable[None]]
    ) -> Handler:
        """Wrap `relay`, so that its errors reach the client and its requests are counted."""

        async def handle(request: web.Request) -> web.StreamResponse:
            writer, started_at, status = ResponseWriter(request), time.monotonic(), 500
            try:
                try:
                    await relay(request, writer)
                except RequestFailed as error:
                    await writer.send_error(error)
                status = writer.status
            except ClientDisconnected:
                status = _CLIENT_CLOSED
            except asyncio.CancelledError:
                status = writer.status if writer.is_complete else _CLIENT_CLOSED
                raise
            finally:
                first_byte_s = None if writer.began_at is None else writer.began_at - started_at
                self._metrics.record_request(route, status, first_byte_s)
            return writer.response

        return handle

    async def _generate(self, request: web.Request, writer: ResponseWriter) -> None:
        api = GenerationApi(request.path)
        with self._uploads.upload() as upload:
            await upload.receive(request)
            body = RequestBody(api, upload.data, await self._parser.outline(upload.data, api))
            await RequestRelay(self._selector, self._stored, request, writer, body, upload).run()

    async def _pass_through(self, request: web.Request, writer: ResponseWriter) -> None:
        with self._uploads.upload() as upload:
            await upload.receive(request)
            await PassthroughRelay(self._selector, request, writer, request.path).compute(upload)

    async def _look_up(self, request: web.Request, writer: ResponseWriter) -> None:
        await PassthroughRelay(self._selector, request, writer, request.path).look_up()

    async def _stored_response(self, request: web.Request, writer: ResponseWriter) -> None:
        response_id = request.match_info["id"]
        if not (path := path_of(response_id)):
            raise RequestFailed(404, "that is not a response's id. Give the `id` of a response.")
        owner = await self._stored.owner_of(response_id, forwarded_headers(request.headers))
        if request.method == "POST":
            path = posixpath.join(path, "cancel")
        await PassthroughRelay(self._selector, request, writer, path).look_up(owner)

    async def _unknown(self, request: web.Request, writer: ResponseWriter) -> None:
        raise RequestFailed(
            404,
            f"the router serves POST {', '.join(_GENERATION_PATHS)} and vLLM's other inference "
            "routes. Ask an engine for anything else.",
        )

    async def _health(self, _: web.Request) -> web.Response:
        roster = self._selector.roster
        engines = roster.decoders + roster.prefillers
        document = {
            "pool": self._selector.pool.is_up,
            "engines": {engine.url: engine.is_up for engine in engines},
            "sleeping": [engine.url for engine in engines if engine.is_asleep],
        }
        status = 200 if any(engine.is_ready for engine in roster.decoders) else 503
        return web.json_response(document, status=status)

    async def _liveness(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _metrics_page(self, request: web.Request) -> web.Response:
        roster = self._selector.roster
        text, content_type = self._metrics.page(
            request.headers.get("Accept", ""),
            {"decode": roster.decoders, "prefill": roster.prefillers},
            self._selector.pool.is_up,
            self._uploads.total_bytes,
        )
        return web.Response(body=text, headers={"Content-Type": content_type})
