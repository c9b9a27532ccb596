"""Fixtures that start routers and scripted engines, and stop them after the test."""

import contextlib

import pytest
from support.router import Router
from support.scripted_engine import ScriptedEngine


@pytest.fixture
def scripted():
    """A function that starts a ScriptedEngine."""
    with contextlib.ExitStack() as stack:
        yield lambda *port: stack.enter_context(contextlib.closing(ScriptedEngine(*port)))


@pytest.fixture
def route(scripted):
    """A function that starts a Router. Routers stop before the engines do."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Router(*arguments, **options))
