"""Joins the output of several engines into one response. It does no I/O.

When an engine fails or gives a request back, the tokens so far are appended to the prompt, and the
request is sent again. Each sending is an attempt. The client sees one unbroken response.
"""

from typing import Any

from kvpool_client._common.protocol.constants import RECOMPUTE_OPT_IN, RECOMPUTED
from kvpool_server.route.prefixes import Json, has_media, is_token_list

_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "min_tokens")
# ResumableResponse needs no other fields of a request.
READ_FIELDS = (*_TOKEN_LIMITS, "stream", "return_token_ids")
_DEFAULT_MAX_TOKENS = 16  # The completions API's.
_MAX_ATTEMPTS = 16  # The last may not be given back, so every response ends.

# These fields mean the same when the start of the output is moved into the prompt.
_RESUMABLE_FIELDS = frozenset((
    *("model", "prompt", "messages", "documents", "stream", "stream_options", "stream_interval"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias", *_TOKEN_LIMITS),
    *("allowed_token_ids", "stop_token_ids", "ignore_eos", "return_token_ids", "cache_salt"),
    *("skip_special_tokens", "add_special_tokens", "add_generation_prompt", "chat_template"),
    *("continue_final_message", "chat_template_kwargs", "reasoning_effort", "priority"),
    *("user", "request_id", "session_id", "metadata", "store", "parallel_tool_calls"),
))  # fmt: skip
# Any other field must be null, or have this value.
_NEUTRAL_VALUES: Json = {
    **{"n": 1, "best_of": 1, "presence_penalty": 0, "frequency_penalty": 0, "echo": False},
    **{"stop": [], "tools": [], "tool_choice": "none", "response_format": {"type": "text"}},
}


class ResumeError(Exception):
    """An engine's reply cannot be joined to the rest of the response."""


def is_resumable(body: Json, is_chat: bool) -> bool:
    """Whether another engine could continue this request without changing its meaning."""
    prompt = body.get("prompt")
    return (
        (not has_media(body) if is_chat else isinstance(prompt, str) or is_token_list(prompt))
        and isinstance(body.get("stream"), bool | None)
        and all(type(body.get(name)) in (int, type(None)) for name in _TOKEN_LIMITS)
        and all(
            name in _RESUMABLE_FIELDS
            or value is None
            or (name in _NEUTRAL_VALUES and value == _NEUTRAL_VALUES[name])
            or (name == "logprobs" and is_chat and value is False)
            for name, value in body.items()
        )
    )


class ResumableResponse:
    """The state of one response across its attempts.

    For each attempt, call `next_request`, and then `merge` each JSON document of the reply.
    """

    def __init__(self, body: Json, is_chat: bool) -> None:
        self._body = body
        self._is_chat = is_chat
        self.prompt_ids: list[int] = []  # The original prompt, as an engine tokenized it.
        self.token_ids: list[int] = []  # The output of all attempts.
        self.is_given_back = False  # By the current attempt's engine.
        self.is_finished = False
        self.has_reasoning = False
        self._num_attempts = 0
        self._num_earlier_tokens = 0  # The output of the attempts before this one.
        self._num_sent_tokens = 0
        self._identity: Json = {}  # The first document's id and time, which all others repeat.
        self._unsent_text = ""  # Earlier attempts' text, if the client does not stream.

    def next_request(self) -> Json:
        """Start an attempt, and return the fields to set in the request for it."""
        self.is_given_back = False
        self._num_earlier_tokens = len(self.token_ids)
        self._num_attempts += 1
        params: Json = {RECOMPUTE_OPT_IN: self._num_attempts < _MAX_ATTEMPTS}
        body: Json = self._body | {"return_token_ids": True, "kv_transfer_params": params}
        if not self.token_ids:
            return body
        if self._is_chat:
            params["prompt_token_ids"] = self.prompt_ids + self.token_ids
        else:
            body["prompt"] = self.prompt_ids + self.token_ids
            body["max_tokens"] = body.get("max_tokens") or _DEFAULT_MAX_TOKENS
        for name in _TOKEN_LIMITS:
            if body.get(name):
                body[name] = max(0, body[name] - len(self.token_ids))
        return body

    def merge(self, document: Json) -> Json | None:
        """Record a chunk or a whole reply. Returns it as the client should see it, if at all."""
        if self.is_given_back:
            return None
        is_first = not self._identity
        if is_first:
            self._identity = {n: document[n] for n in ("id", "created") if n in document}
        document.update(self._identity)
        self._merge_prompt_ids(document, is_first)
        for choice in document.get("choices") or ():
            self._merge_prompt_ids(choice, is_first)
            if not self._merge_choice(choice, is_first):
                return None
        if self.is_given_back:
            document.pop("kv_transfer_params", None)
        if self._num_earlier_tokens and document.get("usage"):
            self._correct_usage(document["usage"])
        return document

    def _merge_prompt_ids(self, holder: Json, is_first: bool) -> None:
        """`holder` is a document or a choice, since chats and completions differ in that."""
        if not (ids := holder.get("prompt_token_ids")):
            return
        if self._num_earlier_tokens and len(ids) != len(self.prompt_ids) + self._num_earlier_tokens:
            raise ResumeError("an engine did not go on from the tokens that it was given")
        self.prompt_ids = self.prompt_ids or ids
        is_shown = self._body.get("return_token_ids") and (is_first or not self._body.get("stream"))
        holder["prompt_token_ids"] = self.prompt_ids if is_shown else None

    def _merge_choice(self, choice: Json, is_first: bool) -> bool:
        """Record a choice and rewrite it in place. Returns whether the client should see it."""
        output: Any = choice.get("delta", choice.get("message", choice))
        text_field = "content" if self._is_chat else "text"
        num_tokens_before = len(self.token_ids)
        self.token_ids += choice.get("token_ids") or ()
        if output.get("reasoning"):
            self.has_reasoning = True
        if choice.get("stop_reason") == RECOMPUTED:
            if not self.prompt_ids:
                raise ResumeError("an engine gave the request back without its tokens")
            self.is_given_back = True
            choice.update(finish_reason=None, stop_reason=None)
        self.is_finished = bool(choice.get("finish_reason"))
        if self.is_given_back and not self._body.get("stream"):
            self._unsent_text += output.get(text_field) or ""
            return False
        if self._unsent_text:
            output[text_field] = self._unsent_text + (output.get(text_field) or "")
        if "delta" in choice and not is_first:
            output.pop("role", None)
        has_text = any(output.values()) if self._is_chat else bool(output.get(text_field))
        if "token_ids" in choice:
            ids = self._take_final_token_ids(num_tokens_before, has_text)
            choice["token_ids"] = ids if self._body.get("return_token_ids") else None
        return is_first or has_text or self.is_finished

    def _take_final_token_ids(self, num_tokens_before: int, has_text: bool) -> list[int]:
        """Return the unsent ids that no later attempt can replace, and count them as sent.

        Tokens without text may be half a character, which the next attempt samples again. A
        chunk's text proves only that the tokens up to its first one are final.
        """
        if self.is_finished:
            ids = self.token_ids[self._num_sent_tokens :]
        elif has_text:
            ids = self.token_ids[self._num_sent_tokens : num_tokens_before + 1]
        else:
            ids = []
        self._num_sent_tokens += len(ids)
        return ids

    def _correct_usage(self, usage: Json) -> None:
        """Count the earlier attempts' tokens as output. The engine counted them as prompt."""
        usage["prompt_tokens"] -= self._num_earlier_tokens
        usage["completion_tokens"] += self._num_earlier_tokens
        details = usage.get("prompt_tokens_details") or {}
        if details.get("cached_tokens"):
            details["cached_tokens"] = min(details["cached_tokens"], usage["prompt_tokens"])
