"""Finds an engine's objects and replaces their methods. Most patches are built on this."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

WrappedCall: TypeAlias = "functools.partial[Any]"
"""A call of the original method, with its arguments bound. Calling it runs that method."""


def wrap(owner: object, method: str, around: Callable[[WrappedCall], Any]) -> None:
    """From now on, `around` gets each call of this one object's method, and must make it."""
    original = getattr(owner, method)

    @functools.wraps(original)  # vLLM reads the signature to decode a remote call.
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(original, *args, **kwargs))

    setattr(owner, method, wrapped)


def first_argument(call: WrappedCall) -> Any:
    """The call's first argument, whether it was passed by position or by name."""
    if call.args:
        return call.args[0]
    return call.keywords[next(iter(inspect.signature(call.func).parameters))]


def callers(variable: str = "self") -> Iterator[Any]:
    """The objects whose methods are on the call stack, the innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get(variable)
        if hasattr(caller, "__dict__"):
            yield caller
        frame = frame.f_back
