"""Reads a JSON or YAML file of settings.

Numbers stay text, as in a flag or a variable, so that only a setting's own kind interprets them:
YAML would read the tenant 007 as 7, and the tenant `no` as false.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from kvpool_client._common.errors import ConfigError

MAX_FILE_BYTES = 64 << 10

# Each pattern matches a whole JSON string as group 1, so that it finds nothing inside strings.
_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[}}\]])")


@dataclass
class FileMapping:
    """A JSON object or YAML mapping, as a list of pairs so that a repeated key can be seen."""

    pairs: list[tuple[str, Any]]

    def __repr__(self) -> str:
        return "{...}"


def read_file(path: str) -> list[tuple[str, Any]]:
    """Return the file's top-level keys and values, in order. JSON may have comments."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{error.strerror}. Name a JSON or YAML file of settings.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"it is past the limit of {MAX_FILE_BYTES} bytes. Is it the right file?")
    # A byte that is not UTF-8 does no harm in a comment, and is refused in a value.
    text = data.decode(json.detect_encoding(data), "replace")
    text = re.sub("[\t\N{NO-BREAK SPACE}]", " ", re.sub("\r+\n?", "\n", text))
    if not text.strip():
        raise ConfigError("it is empty. To give no setting, write {}.")
    try:
        as_json = _blank_out(_TRAILING_COMMA, _blank_out(_COMMENT, text))
        # What looks like JSON is never tried as YAML, which would read {"timeout_s": 2,5} as 2.
        looks_like_json = re.match(r'\s*\{\s*"', as_json)
        document = _read_json(as_json) if looks_like_json else _read_yaml(text)
    except RecursionError:
        raise ConfigError("it is nested too deeply. Settings go at the top level.") from None
    if not isinstance(document, FileMapping):
        raise ConfigError('it is not JSON or YAML of the form {"master": "HOST:PORT"}.')
    return document.pairs


def _blank_out(pattern: re.Pattern[str], text: str) -> str:
    """Replace each match outside strings with spaces, so that errors name the right column."""
    return pattern.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)


def _read_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=FileMapping, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}."
        ) from None


def _read_yaml(text: str) -> Any:
    try:
        documents = [
            _from_yaml_node(node, depth=2) for node in yaml.compose_all(text, yaml.SafeLoader)
        ]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else "it"
        problem = getattr(error, "problem", None) or "it has control characters"
        raise ConfigError(
            f"{place} is not YAML: {problem}. Write NAME: VALUE, with quotes around a value that "
            "starts with [, * or the like."
        ) from None
    documents = [document for document in documents if document is not None] or [FileMapping([])]
    if len(documents) > 1:
        raise ConfigError("it holds several YAML documents. Keep one.")
    return documents[0]


def _from_yaml_node(node: yaml.Node, depth: int) -> Any:
    """Convert a YAML node to text, None, a list or a FileMapping, down to `depth` levels.

    No setting lies deeper than an item of a list, and aliases could make the nesting endless.
    """
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.MappingNode):
        pairs = node.value if depth else []
        return FileMapping(
            [
                (str(_from_yaml_node(key, 0)), _from_yaml_node(value, depth - 1))
                for key, value in pairs
            ]
        )
    return [_from_yaml_node(item, depth - 1) for item in node.value] if depth else []
