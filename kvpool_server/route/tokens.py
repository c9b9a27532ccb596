"""Has an engine turn a request into tokens, and tokens into text."""

import json

from kvpool_server.route.engines import Engine, Headers
from kvpool_server.route.hashes import Item, Tokens
from kvpool_server.route.prompts import Json, has_media, is_token_list


async def tokenize(engine: Engine, headers: Headers, body: Json) -> Tokens | None:
    salt = body.get("cache_salt")
    if is_token_list(body.get("prompt")):
        return Tokens(body["prompt"], (), salt)
    if not has_media(body):
        reply = await engine.ask("/tokenize", headers, json.dumps(body).encode())
        return Tokens(reply["tokens"], (), salt) if reply else None
    data = json.dumps(body | {"mm_payload": "none"}).encode()
    if not (reply := await engine.ask("/v1/chat/completions/render", headers, data)):
        return None
    features = reply["features"] or {"mm_hashes": {}}
    items = [
        Item(place["offset"], place["offset"] + place["length"], mm_hash)
        for modality, mm_hashes in features["mm_hashes"].items()
        for mm_hash, place in zip(mm_hashes, features["mm_placeholders"][modality], strict=True)
    ]
    return Tokens(reply["token_ids"], sorted(items), salt)


async def drop_unfinished_character(engine: Engine, headers: Headers, ids: list[int]) -> None:
    """Given a prompt that ends inside a character, vLLM would answer with the prompt's own text.
    It has sent no text for these tokens yet, so they can be generated again."""
    while ids:
        reply = await engine.ask("/detokenize", headers, json.dumps({"tokens": ids}).encode())
        if not reply or not reply["prompt"].endswith("\N{REPLACEMENT CHARACTER}"):
            return
        ids.pop()
