"""How an operator names namespaces."""

import argparse
import re

from kvpool_client._errors import ConfigError
from kvpool_client._keys import make_namespace
from kvpool_client._master import MasterClient
from kvpool_server.commands.status import read_status


def add_namespace_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "namespace",
        metavar="NAMESPACE",
        help="an Agent's namespace, an id from 'kvpool status', or FIELD=VALUE for all that match",
    )


def find_namespaces(master: MasterClient, text: str) -> list[bytes]:
    known = {row["id"]: row["fields"] for row in read_status(master)["namespaces"]}
    field, equals, value = text.partition("=")
    ids = [id_ for id_ in [make_namespace({"name": text}).id.hex()] if id_ in known]
    if not ids and equals:
        ids = [id_ for id_, fields in known.items() if fields.get(field) == value]
    if not ids and re.fullmatch(r"[0-9a-f]{8,32}", text):
        ids = [text] if len(text) == 32 else [id_ for id_ in known if id_.startswith(text)]
        if len(ids) > 1:
            raise ConfigError(f"{text} could be any of {', '.join(ids)}. Give more of the id.")
    if not ids:
        raise ConfigError(
            f"the master knows no namespace {text[:200]!r}. 'kvpool status' lists them, and a "
            "whole id works even for one whose nodes are all down."
        )
    return [bytes.fromhex(id_) for id_ in ids]
