"""Provides the sandboxed host on which the deployment files' commands are run."""

import pytest
from support.sandbox import Host


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    host.close()
