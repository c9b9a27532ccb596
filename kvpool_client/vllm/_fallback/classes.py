"""Builds a fallback connector's class on whatever base classes this vLLM has."""

from typing import Any


def connector_class(name: str, hooks: type, bases: tuple[type, ...]) -> type:
    """A class with these hooks, in which any other hook that vLLM requires does nothing.

    It has the real connector's name, by which MultiConnector matches statistics with metrics.
    """
    required = {hook for base in bases for hook in getattr(base, "__abstractmethods__", ())}
    members = dict.fromkeys(required.difference(dir(hooks)), _do_nothing)
    return type(name, (hooks, *bases), {"__module__": hooks.__module__, **members})


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
