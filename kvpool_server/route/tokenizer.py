"""Has an engine turn a request into tokens, and tokens into text."""

import json

from kvpool_server.route.bodies.body import OutgoingBody, RequestBody
from kvpool_server.route.engines.client import EngineClient, Headers
from kvpool_server.route.errors import MalformedReply
from kvpool_server.route.hashes import MediaItem, TokenizedPrompt


async def tokenize(
    engine: EngineClient, headers: Headers, body: RequestBody
) -> TokenizedPrompt | None:
    """Return a request's tokens and media items, or None if the engine refuses."""
    salt = body.pick(["cache_salt"]).get("cache_salt")
    if body.outline.token_ids:
        return TokenizedPrompt(body.outline.token_ids, (), salt)
    if body.api.has_choices and not body.outline.has_media:
        reply = await engine.fetch_json("/tokenize", headers, body.edited({}))
        return TokenizedPrompt(reply["tokens"], (), salt) if reply else None
    request = body.edited({"mm_payload": "none"})
    if not (reply := await engine.fetch_json(f"{body.api.value}/render", headers, request)):
        return None
    features = reply.get("features") or {"mm_hashes": {}}
    items = [
        MediaItem(span["offset"], span["offset"] + span["length"], mm_hash)
        for modality, mm_hashes in features["mm_hashes"].items()
        for mm_hash, span in zip(mm_hashes, features["mm_placeholders"][modality], strict=True)
    ]
    return TokenizedPrompt(reply["token_ids"], sorted(items), salt)


async def drop_unfinished_character(
    engine: EngineClient, headers: Headers, token_ids: list[int]
) -> None:
    """Remove tokens from the end of `token_ids`, in place, until they end with a whole character.

    Given a prompt that ends inside a character, vLLM would answer with the prompt's own text.
    It has sent no text for these tokens yet, so they can be generated again.
    """
    while token_ids:
        request = OutgoingBody.of_bytes(json.dumps({"tokens": token_ids}).encode())
        if not (reply := await engine.fetch_json("/detokenize", headers, request)):
            return
        if not isinstance(text := reply.get("prompt"), str):
            raise MalformedReply("its /detokenize gave no text")
        if not text.endswith("\N{REPLACEMENT CHARACTER}"):
            return
        token_ids.pop()
