"""Turns the namespaces and keys that an operator types into the ids that the master uses."""

import argparse
import re
from typing import Any

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.identifiers import BlockHash, NamespaceId, PackedKeys
from kvpool_client._common.protocol.keys import make_namespace, pack_keys
from kvpool_client._common.rpc.master_client import MasterClient
from kvpool_server.commands.support.connection import read_status

NAMESPACE_HELP = (
    "an Agent's namespace, an id from 'kvpool status', or model=NAME or FIELD=VALUE for all that "
    "match"
)


def add_key_flags(parser: argparse.ArgumentParser) -> None:
    as_list: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    parser.add_argument("--key", **as_list, help="only these keys, as an Agent was given them")
    parser.add_argument("--hash", **as_list, help="only these block hashes, in hexadecimal")


def keys_of(options: argparse.Namespace) -> PackedKeys:
    """Return the keys given with --key, then those given with --hash."""
    try:
        return PackedKeys(pack_keys([*options.key, *map(_read_hash, options.hash)]))
    except ValueError as error:
        raise ConfigError(str(error)) from None


def find_namespaces(master: MasterClient, text: str) -> list[NamespaceId]:
    """Return the ids of the namespaces that `text` names, or raise ConfigError if it names none.

    The text is tried as an Agent's namespace, then as FIELD=VALUE, then as an id or its start.
    """
    namespaces = read_status(master)["namespaces"]
    known = {each["id"]: {"model": each["model"], **each["fields"]} for each in namespaces}
    field, equals, value = text.partition("=")
    id_by_name = make_namespace({"name": text}).id.hex()
    ids = [id_by_name] if id_by_name in known else []
    if not ids and any(fields.get("name") == text for fields in known.values()):
        raise ConfigError(
            f"{text[:200]!r} has a tenant_id or cache_prefix. Give its id from 'kvpool status', or "
            f"name={text[:200]} for that of every tenant."
        )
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
    return [NamespaceId(bytes.fromhex(id_)) for id_ in ids]


def _read_hash(text: str) -> BlockHash:
    if not re.fullmatch(r"(?:[0-9a-fA-F]{2}){1,64}", text.strip()):
        raise ConfigError(f"--hash {text[:140]!r} is not hexadecimal. Copy it from a dump report.")
    return BlockHash(bytes.fromhex(text.strip()))
