"""Connects a command to the master."""

import argparse
import contextlib
import json
from typing import Any

from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_server.commands.support.flags import settings_of


def connect(options: argparse.Namespace) -> contextlib.closing[MasterClient]:
    return contextlib.closing(MasterClient(settings_of(options)))


def read_status(master: MasterClient) -> dict[str, Any]:
    """Return the document that `kvpool status --json` prints."""
    status: dict[str, Any] = json.loads(master.status().json)
    return status
