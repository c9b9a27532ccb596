"""Sends one generation request to an engine, and then to others until the client has its answer."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace

from aiohttp import web

from kvpool_server.route.apis import GenerationApi
from kvpool_server.route.bodies.body import OutgoingBody, RequestBody
from kvpool_server.route.bodies.uploads import Upload
from kvpool_server.route.engines.client import EngineClient, Headers, read_past
from kvpool_server.route.errors import EngineFailed, MalformedReply, RequestFailed
from kvpool_server.route.prefixes import Json, PromptPrefixes
from kvpool_server.route.relay import handover, replies
from kvpool_server.route.relay.failover import Failover
from kvpool_server.route.relay.passthrough import target_of
from kvpool_server.route.relay.response_writer import (
    ResponseWriter,
    forwarded_headers,
    reply_headers,
)
from kvpool_server.route.relay.stored_responses import StoredResponses, unavailable_message
from kvpool_server.route.relay.streams import AnswerStream
from kvpool_server.route.resumable import READ_FIELDS, ResumableResponse, ResumeError
from kvpool_server.route.selector import EngineSelector
from kvpool_server.route.tokenizer import drop_unfinished_character

logger = logging.getLogger(__name__)


class RequestRelay:
    """One client request, from its hand-over through each attempt on an engine.

    It moves to another engine when one fails or gives the request back. It releases `upload`,
    which holds the body, once it can no longer do that.
    """

    def __init__(
        self,
        selector: EngineSelector,
        stored: StoredResponses,
        request: web.Request,
        writer: ResponseWriter,
        body: RequestBody,
        upload: Upload,
    ) -> None:
        self._selector = selector
        self._stored = stored
        self._target = target_of(request, body.api.value)
        self._headers = forwarded_headers(request.headers) | {"content-type": "application/json"}
        self._writer = writer
        self._body = body
        self._upload = upload
        self._resumable: ResumableResponse | None = None
        if body.outline.is_resumable:
            is_chat = body.api is GenerationApi.CHAT
            self._resumable = ResumableResponse(body.pick(READ_FIELDS), is_chat)
        is_response = body.api is GenerationApi.RESPONSES
        self._previous_id = body.get("previous_response_id") if is_response else None
        self._may_be_stored = is_response and body.get("store") is not False
        # A follow-up's body has only the end of its prompt.
        self._prompt = PromptPrefixes() if self._previous_id else body.outline.prefixes
        self._response_id = ""  # From the latest attempt.
        self._is_handed_over = False
        self._failover = Failover()

    async def run(self) -> None:
        """Write the response, or raise RequestFailed."""
        owner = None
        if not self._previous_id:
            await self._prefill(self._body)
        elif isinstance(self._previous_id, str):
            # If no engine has it, any of them gives the client the API's own error.
            owner = await self._stored.owner_of(self._previous_id, self._headers)
        gave_back: EngineClient | None = None
        while True:
            engine = await self._choose(owner, gave_back)
            try:
                with (
                    self._selector.track_request(engine, self._prompt),
                    self._upload.attempt() as on_sent,
                ):
                    is_answered = await self._attempt(engine, on_sent)
            except EngineFailed as error:
                self._failover.record(engine, error)
                if self._writer.has_sent_data and not self._can_resume():
                    raise RequestFailed(502, "the engine failed. Send the request again.") from None
                self._upload.check_kept()
                continue
            if is_answered:
                return
            self._upload.check_kept()
            gave_back = engine
            await self._ensure_blocks_are_saved(engine)

    async def _choose(
        self, owner: EngineClient | None, gave_back: EngineClient | None
    ) -> EngineClient:
        while True:
            engines = [owner] if owner else self._selector.roster.decoders
            awake = [e for e in self._failover.untried(engines) if not e.is_asleep]
            if not awake:
                raise self._failover.give_up(engines, unavailable_message(owner) if owner else "")
            preferred = [e for e in awake if e.is_up and e is not gave_back] or awake
            if engine := await self._selector.choose(preferred, self._headers, self._body_so_far()):
                return engine

    async def _attempt(self, engine: EngineClient, on_sent: Callable[[], None]) -> bool:
        """Send the request to an engine. Returns False if the engine gave it back."""
        self._response_id = ""
        api, writer = self._body.api, self._writer
        body = replace(await self._next_request(engine), on_sent=on_sent)
        async with engine.call(
            "POST", self._target, self._headers, body, lambda: writer.last_data_at
        ) as reply:
            headers = reply_headers(reply.headers, engine.url)
            if reply.status == 200 and reply.content_type == "text/event-stream":
                stream = AnswerStream(engine, reply, api, must_parse=bool(self._resumable))
                return await self._forward_stream(engine, stream, headers)
            content: bytes | bytearray | None
            max_held_bytes = replies.MAX_REPLY_BYTES if self._resumable else replies.MAX_HELD_BYTES
            content = await read_past(reply, max_held_bytes)
            if len(content) > max_held_bytes and not self._resumable:
                await replies.check_status(engine, reply.status, content)
                self._record_id(engine, replies.response_id_of(None, content))
                self._upload.release()
                await writer.send_as_it_arrives(reply, content, headers)
                return True
        if len(content) > replies.MAX_REPLY_BYTES:
            limit = f"{replies.MAX_REPLY_BYTES >> 20} MiB"
            raise RequestFailed(502, f"the engine's answer is over {limit}. Ask for a stream.")
        await replies.check_status(engine, reply.status, content)
        if reply.ok:
            document = replies.read_document(api, content, must_parse=bool(self._resumable))
            if document is not None:
                replies.check_answer(api, document)
            self._record_id(engine, replies.response_id_of(document, content))
            self._refresh_location(engine)
            if (content := self._rewrite(document, content)) is None:
                return False
        self._upload.release()
        await writer.send_whole(reply.status, content, headers)
        return True

    async def _next_request(self, engine: EngineClient) -> OutgoingBody:
        changes: Json = {}
        if self._resumable:
            await drop_unfinished_character(engine, self._headers, self._resumable.token_ids)
            changes = self._resumable.next_request()
        if self._is_handed_over:
            params = changes.get("kv_transfer_params") or self._body.get("kv_transfer_params")
            changes |= handover.handover_mark(params)
        return self._body.edited(changes)

    async def _forward_stream(
        self, engine: EngineClient, stream: AnswerStream, headers: Headers
    ) -> bool:
        """Forward an engine's events. Returns False if the engine gave the request back."""
        try:
            async for event in stream.events():
                if event.data is None:
                    await self._writer.send_event(event.raw, headers)
                    continue
                if not self._response_id and not event.is_done:
                    self._record_id(engine, replies.response_id_of(event.document, event.data))
                if not self._resumable:
                    self._upload.release()
                    await self._writer.send_event(event.raw, headers)
                elif data := self._rewrite(event.document, event.data):
                    await self._writer.send_event(b"data: " + data, headers)
                else:
                    continue
                if event.is_last:  # The client may now disconnect, which cancels this task.
                    self._writer.is_complete = True
                    self._refresh_location(engine)
        except MalformedReply:
            if not (self._resumable and self._resumable.is_given_back):
                raise
        return not (self._resumable and self._resumable.is_given_back)

    def _record_id(self, engine: EngineClient, response_id: str) -> None:
        """Note that an engine has accepted the request. The client must not have the id yet."""
        if response_id:
            self._response_id = response_id
            self._selector.record_accepted(engine, self._prompt)
            if self._may_be_stored:
                self._stored.remember(response_id, engine)

    def _refresh_location(self, engine: EngineClient) -> None:
        if self._response_id:
            self._selector.locality.refresh_location(engine, self._headers, self._response_id)

    def _rewrite(self, document: Json | None, data: bytes | bytearray) -> bytes | bytearray | None:
        """Return a reply or an event's data as the client should see it, if at all."""
        if not self._resumable:
            return data
        if self._resumable.is_given_back:
            return None
        if document is None or document.get("error"):
            return data
        try:
            shown = self._resumable.merge(document)
            return None if shown is None else json.dumps(shown, separators=(",", ":")).encode()
        except ResumeError as error:
            raise RequestFailed(502, str(error)) from None
        except (KeyError, TypeError, AttributeError, RecursionError) as error:
            # Part of it may have been merged, so no other engine can go on.
            raise RequestFailed(502, f"an engine's answer is malformed: {error!r}") from None

    async def _prefill(self, body: RequestBody) -> None:
        if self._selector.roster.prefillers and body.is_editable:
            self._is_handed_over = await handover.prefill(
                self._selector, self._headers, body, self._failover
            )

    async def _ensure_blocks_are_saved(self, gave_back: EngineClient) -> None:
        """Wait for the blocks of a request that was given back. If any are lost, prefill again."""
        logger.info("engine %s gave %r back", gave_back.url, self._response_id)
        if not await handover.wait_until_saved(self._selector.pool, self._response_id):
            await self._prefill(self._body_so_far())

    def _body_so_far(self) -> RequestBody:
        """A request whose prompt is the original one, followed by any output so far."""
        if not (self._resumable and self._resumable.token_ids):
            return self._body
        return self._body.with_prompt(self._resumable.prompt_ids + self._resumable.token_ids)

    def _can_resume(self) -> bool:
        """Whether another engine can continue a stream that the client has partly received."""
        response = self._resumable
        if response is None or not response.prompt_ids:
            return False
        return not response.is_finished and not response.has_reasoning
