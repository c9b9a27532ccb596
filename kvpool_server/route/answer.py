"""Joins the parts that several engines generate into one answer. It does no I/O."""

from typing import Any

from kvpool_client._common.protocol.constants import RECOMPUTE_OPT_IN, RECOMPUTED
from kvpool_server.route.prompts import Json, has_media, is_token_list

_LIMITS = ("max_tokens", "max_completion_tokens", "min_tokens")
_COMPLETION_TOKENS = 16  # The API's default.
_MAX_PARTS = 16  # The last is not opted in, so every answer ends.

# These mean the same when the start of the answer is moved into the prompt.
_HARMLESS = frozenset((
    *("model", "prompt", "messages", "documents", "stream", "stream_options", "stream_interval"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias", *_LIMITS),
    *("allowed_token_ids", "stop_token_ids", "ignore_eos", "return_token_ids", "cache_salt"),
    *("skip_special_tokens", "add_special_tokens", "add_generation_prompt", "chat_template"),
    *("continue_final_message", "chat_template_kwargs", "reasoning_effort", "priority"),
    *("user", "request_id", "session_id", "metadata", "store", "parallel_tool_calls"),
))  # fmt: skip
# Any other field must be null, or have this value.
_NEUTRAL: Json = {
    **{"n": 1, "best_of": 1, "presence_penalty": 0, "frequency_penalty": 0, "echo": False},
    **{"stop": [], "tools": [], "tool_choice": "none", "response_format": {"type": "text"}},
}


class BrokenAnswer(Exception):
    pass


def is_resumable(body: Json, is_chat: bool) -> bool:
    prompt = body.get("prompt")
    return (
        (not has_media(body) if is_chat else isinstance(prompt, str) or is_token_list(prompt))
        and isinstance(body.get("stream"), bool | None)
        and all(type(body.get(name)) in (int, type(None)) for name in _LIMITS)
        and all(
            name in _HARMLESS
            or value is None
            or (name in _NEUTRAL and value == _NEUTRAL[name])
            or (name == "logprobs" and is_chat and value is False)
            for name, value in body.items()
        )
    )


class Answer:
    """Call `next_request`, then `take` each document of the engine's reply, and so on."""

    def __init__(self, body: Json, is_chat: bool) -> None:
        self._body, self._is_chat = body, is_chat
        self.prompt_ids: list[int] = []
        self.token_ids: list[int] = []
        self.is_given_back = self.is_finished = self.has_reasoning = False
        self._parts = 0
        self._earlier_tokens = 0  # Those of the parts before this one.
        self._head: Json = {}
        self._unsent_text, self._sent_tokens = "", 0

    def next_request(self) -> Json:
        self.is_given_back, self._earlier_tokens = False, len(self.token_ids)
        self._parts += 1
        params: Json = {RECOMPUTE_OPT_IN: self._parts < _MAX_PARTS}
        body: Json = self._body | {"return_token_ids": True, "kv_transfer_params": params}
        if not self.token_ids:
            return body
        if self._is_chat:
            params["prompt_token_ids"] = self.prompt_ids + self.token_ids
        else:
            body["prompt"] = self.prompt_ids + self.token_ids
            body["max_tokens"] = body.get("max_tokens") or _COMPLETION_TOKENS
        return body | {n: max(0, body[n] - len(self.token_ids)) for n in _LIMITS if body.get(n)}

    def take(self, document: Json) -> Json | None:
        """Takes a chunk or a whole response, and gives what the client should see of it."""
        if self.is_given_back:
            return None
        is_first = not self._head
        self._head = self._head or {n: document[n] for n in ("id", "created") if n in document}
        document.update(self._head)
        self._take_prompt(document, is_first)
        for choice in document.get("choices") or ():
            self._take_prompt(choice, is_first)
            if not self._take_choice(choice, is_first):
                return None
        if self.is_given_back:
            document.pop("kv_transfer_params", None)
        if self._earlier_tokens and document.get("usage"):
            self._correct(document["usage"])
        return document

    def _take_prompt(self, holder: Json, is_first: bool) -> None:
        if not (ids := holder.get("prompt_token_ids")):
            return
        if self._earlier_tokens and len(ids) != len(self.prompt_ids) + self._earlier_tokens:
            raise BrokenAnswer("an engine did not go on from the tokens that it was given")
        self.prompt_ids = self.prompt_ids or ids
        is_shown = self._body.get("return_token_ids") and (is_first or not self._body.get("stream"))
        holder["prompt_token_ids"] = self.prompt_ids if is_shown else None

    def _take_choice(self, choice: Json, is_first: bool) -> bool:
        holder: Any = choice.get("delta", choice.get("message", choice))
        name = "content" if self._is_chat else "text"
        known = len(self.token_ids)
        self.token_ids += choice.get("token_ids") or ()
        self.has_reasoning |= bool(holder.get("reasoning"))
        if choice.get("stop_reason") == RECOMPUTED:
            if not self.prompt_ids:
                raise BrokenAnswer("an engine gave the request back without its tokens")
            self.is_given_back = True
            choice.update(finish_reason=None, stop_reason=None)
        self.is_finished = bool(choice.get("finish_reason"))
        if self.is_given_back and not self._body.get("stream"):
            self._unsent_text += holder.get(name) or ""
            return False
        if self._unsent_text:
            holder[name] = self._unsent_text + (holder.get(name) or "")
        if "delta" in choice and not is_first:
            holder.pop("role", None)
        # Tokens without text may be half a character, which the next part samples again. A chunk's
        # text vouches only for its first token.
        has_text = any(holder.values()) if self._is_chat else bool(holder.get(name))
        if "token_ids" in choice:
            end = None if self.is_finished else known + 1 if has_text else 0
            ids = self.token_ids[self._sent_tokens : end]
            self._sent_tokens += len(ids)
            choice["token_ids"] = ids if self._body.get("return_token_ids") else None
        return is_first or has_text or self.is_finished

    def _correct(self, usage: Json) -> None:
        usage["prompt_tokens"] -= self._earlier_tokens
        usage["completion_tokens"] += self._earlier_tokens
        details = usage.get("prompt_tokens_details") or {}
        if details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
