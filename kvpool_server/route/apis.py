"""The text-generation APIs that the router understands, and so can route by prefix."""

import enum


class GenerationApi(enum.Enum):
    """One API. Its value is its path."""

    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"  # Anthropic's.

    @property
    def has_choices(self) -> bool:
        """Whether a reply holds `choices`, and a stream ends with [DONE]."""
        return self in (GenerationApi.COMPLETIONS, GenerationApi.CHAT)
