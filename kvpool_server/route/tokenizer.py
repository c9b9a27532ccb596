"""Has an engine turn a request into tokens, and tokens into text."""

import json

from kvpool_server.route.engines import EngineClient, Headers
from kvpool_server.route.hashes import MediaItem, TokenizedPrompt
from kvpool_server.route.prefixes import Json, has_media, is_token_list


async def tokenize(engine: EngineClient, headers: Headers, body: Json) -> TokenizedPrompt | None:
    """Return a request's tokens and media items, or None if the engine refuses."""
    salt = body.get("cache_salt")
    if is_token_list(body.get("prompt")):
        return TokenizedPrompt(body["prompt"], (), salt)
    if not has_media(body):
        reply = await engine.fetch_json("/tokenize", headers, json.dumps(body).encode())
        return TokenizedPrompt(reply["tokens"], (), salt) if reply else None
    data = json.dumps(body | {"mm_payload": "none"}).encode()
    if not (reply := await engine.fetch_json("/v1/chat/completions/render", headers, data)):
        return None
    features = reply["features"] or {"mm_hashes": {}}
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
        reply = await engine.fetch_json(
            "/detokenize", headers, json.dumps({"tokens": token_ids}).encode()
        )
        if not reply or not reply["prompt"].endswith("\N{REPLACEMENT CHARACTER}"):
            return
        token_ids.pop()
