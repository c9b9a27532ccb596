"""A command's connection to the master."""

import argparse
import contextlib
import json
from typing import Any

from kvpool_client._master import MasterClient
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.flags import settings_of


def connect(options: argparse.Namespace) -> contextlib.closing[MasterClient]:
    return contextlib.closing(MasterClient(settings_of(options)))


def read_status(master: MasterClient) -> dict[str, Any]:
    reply = pb.StatusReply.FromString(master.call("Status", pb.Empty()))
    status: dict[str, Any] = json.loads(reply.json)
    return status
