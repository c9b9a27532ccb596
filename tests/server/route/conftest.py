import contextlib

import pytest
from support.router import Router
from support.scripted_engine import ScriptedEngine


@pytest.fixture
def scripted():
    """Makes scripted engines."""
    with contextlib.ExitStack() as stack:
        yield lambda *port: stack.enter_context(contextlib.closing(ScriptedEngine(*port)))


@pytest.fixture
def route(scripted):
    """Makes routers, which end before the engines do."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Router(*arguments, **options))
