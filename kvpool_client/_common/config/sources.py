"""Finds each setting's value among its sources.

The order of precedence is the same everywhere: an argument or flag, then an environment variable,
then the file of settings, then the default.
"""

import difflib
import functools
import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from kvpool_client._common.config import kinds, mooncake
from kvpool_client._common.config.file import FileMapping, read_file
from kvpool_client._common.config.paths import split_folders
from kvpool_client._common.config.settings import SCHEMA, NodeSettings, names_of
from kvpool_client._common.errors import ConfigError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PREFIX = "KVPOOL_"
_ALL_SETTINGS = "'kvpool config check' lists the settings."
# Text in straight or typographic quotes.
_QUOTED = re.compile("[\"'\u201c\u201e\u2018](.*)[\"'\u201c\u201d\u2019]")


class SourcedValue(NamedTuple):
    """A setting's value, with where it came from."""

    value: Any
    source: str  # "flag", "argument", a variable's name, a file's path, or "default".
    label: str  # How an error message names the setting, such as "--master".


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return _PREFIX + name.upper()


def environment_without_settings() -> dict[str, str]:
    """Return the environment for a child process that must inherit no setting from it."""
    return {
        name: text
        for name, text in os.environ.items()
        if not name.startswith(_PREFIX) and name not in mooncake.VARIABLES.values()
    }


class Config:
    """The settings of one process, from its arguments, its environment and its file.

    A value is checked only when it is asked for, so one file can serve every part of a pool.
    """

    def __init__(
        self, given: Mapping[str, Any], takes: Collection[str] = SCHEMA, source: str = "argument"
    ) -> None:
        """`given` has the caller's own values, in which None means not given.

        Its keys may be the names in `takes`, and `config` for the file's path. `source` says what
        they are: "argument" or "flag".
        """
        self._notices: list[str] = []
        self._is_agent = source == "argument"
        matched = self._match_keys(given.items(), [*takes, "config"], "")
        self._given = {
            name: SourcedValue(value, source, flag_of(name) if source == "flag" else key)
            for name, (key, value) in matched.items()
        }
        self._variables = self._read_variables()
        path = self._given.get("config") or self._variables.get("config")
        self._path_label = path.label if path else ""
        self.path: str = kinds.FILE.read(path.label, path.value) if path else ""

    def get(self, name: str) -> SourcedValue:
        """Return a setting's checked value and its source. Raises ConfigError if it is bad."""
        found = self._find(name)
        if not found:
            return SourcedValue(SCHEMA[name].default, "default", name)
        if found.value == "" and SCHEMA[name].default is None:
            return found._replace(value=None)
        kind = SCHEMA[name].metadata["kind"]
        value = kind.read(found.label, found.value)
        if kind in (kinds.FILE, kinds.FOLDER, kinds.FOLDERS) and found is self._file.get(name):
            # A relative path in a file starts at that file's folder.
            start = os.path.dirname(os.path.abspath(self.path))
            paths = split_folders(value) if kind is kinds.FOLDERS else [value]
            value = ",".join(os.path.join(start, path) for path in paths)
        return found._replace(value=value)

    def unchecked(self, name: str) -> Any:
        """Return a setting's value as it was written, or None if it was not given."""
        found = self._find(name)
        return found.value if found else None

    def values(self, group: type) -> dict[str, Any]:
        """Return the value of each setting in one of the schema's dataclasses, by name."""
        return {name: self.get(name).value for name in names_of(group)}

    def build(self, group: type[T]) -> T:
        """Return one of the schema's dataclasses, filled with the values found."""
        return group(**self.values(group))

    def notices(self) -> list[str]:
        """Return a warning for each ignored key or variable.

        This reads the file, so it raises for a bad one even if no value is needed from it.
        """
        _ = self._file
        return self._notices + self._embedded_node_notices()

    def log_notices(self) -> "Config":
        """Log each notice, once in this process, and return self."""
        for notice in self.notices():
            _log_once(notice)
        return self

    def _find(self, name: str) -> SourcedValue | None:
        return self._given.get(name) or self._variables.get(name) or self._file.get(name)

    def _embedded_node_notices(self) -> list[str]:
        """Name the settings of nodes that an agent has, but does not pass to its embedded node."""
        size = self._find("global_segment_size")
        if not (self._is_agent and size and re.search("[1-9]", str(size.value))):
            return []
        ignored = ", ".join(name for name in names_of(NodeSettings) if self._find(name))
        notice = f"kvpool's embedded node ignores {ignored}. Only 'kvpool node' takes those."
        return [notice] if ignored else []

    def _read_variables(self) -> dict[str, SourcedValue]:
        names_by_variable = {variable_of(name): name for name in ("config", *SCHEMA)}
        for variable in sorted(os.environ.keys() - names_by_variable.keys()):
            # Kubernetes makes variables such as KVPOOL_MASTER_PORT for each Service.
            if variable.startswith(_PREFIX) and not re.search("_(PORT|SERVICE)", variable):
                word = variable.removeprefix(_PREFIX).lower()
                close = difflib.get_close_matches(word, names_by_variable.values(), 1, 0.8)
                hint = f"Did you mean {variable_of(close[0])}?" if close else _ALL_SETTINGS
                self._notices.append(f"kvpool ignores {variable!r}. {hint}")
        for variable, name in mooncake.UNREAD_VARIABLES.items():
            if os.environ.get(variable) and variable_of(name) not in os.environ:
                self._notices.append(
                    f"kvpool ignores {variable!r}. Its own is {variable_of(name)}."
                )
        values = {}
        ours = [(name, variable) for variable, name in names_by_variable.items()]
        for name, variable in (*mooncake.VARIABLES.items(), *ours):  # Ours override Mooncake's.
            text = _tidy_value(name, os.environ.get(variable, ""))
            if variable == mooncake.VARIABLES["advertise"]:
                text = mooncake.host_of(text)
            if text:
                values[name] = SourcedValue(text, variable, variable)
        return values

    @functools.cached_property
    def _file(self) -> dict[str, SourcedValue]:
        """The file's settings by name. It is read at the first use."""
        if not self.path:
            return {}
        try:
            pairs = [(_tidy(key), _tidy_value(key, value)) for key, value in read_file(self.path)]
            for key, value in pairs:
                self._check_file_pair(key, value)
            settings = self._match_keys(pairs, SCHEMA, f" in {self.path}")
        except ConfigError as error:
            raise ConfigError(f"cannot use {self._path_label}={self.path!r}: {error}") from None
        return {
            name: SourcedValue(value, self.path, f"{self.path}: {key}")
            for name, (key, value) in settings.items()
        }

    def _check_file_pair(self, key: str, value: Any) -> None:
        """Refuse nested settings and text that is not UTF-8, and note a key with no value."""
        if isinstance(value, FileMapping):
            inner_names = {_name_of(inner_key) for inner_key, _ in value.pairs}
            if inner_names & {*SCHEMA, *mooncake.KEYS}:
                raise ConfigError(f"it has settings under {key!r}. Move them to the top level.")
        field = SCHEMA.get(_name_of(key))
        if field and "\N{REPLACEMENT CHARACTER}" in str(value):
            raise ConfigError(f"the value of {key} is not UTF-8. Save the file as UTF-8.")
        if field and field.default and value is None:
            self._notices.append(f"kvpool ignores {key} in {self.path}: it has no value.")

    def _match_keys(
        self, pairs: Iterable[tuple[str, Any]], names: Collection[str], where: str
    ) -> dict[str, tuple[str, Any]]:
        """Return each setting's key as written, and its value, by the setting's name.

        A key that matches none of `names` gets a notice, in which `where` follows the key.
        """
        known: dict[str, tuple[str, Any]] = {}
        unused = []
        for key, value in pairs:
            name = _name_of(key)
            if name in names or name in mooncake.KEYS:
                if name == "local_hostname":
                    value = mooncake.host_of(value)
                if value is None:
                    continue
                if name in known and known[name][1] != value:
                    raise ConfigError(f"{key} is given twice, with different values. Keep one.")
                known[name] = key, value
            elif suggestion := _suggest_name(name, names):
                self._notices.append(f"kvpool ignores {key!r}{where}. Did you mean {suggestion!r}?")
            else:
                unused.append(key)
        for alias in known.keys() & mooncake.KEYS.keys():
            key, value = known.pop(alias)
            name = mooncake.KEYS[alias]
            if name in known:  # kvpool's own key overrides Mooncake's.
                unused.append(key)
            else:
                known[name] = key, value
        if unused:
            keys = ", ".join(map(repr, unused))
            self._notices.append(f"kvpool has no use for these keys{where}: {keys}.")
        return known


def _name_of(key: object) -> str:
    """Normalize a key, so that tenantId, Tenant-ID and tenant_id name the same setting."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", str(key).strip())
    return re.sub("[- ]", "_", words.lower())


def _suggest_name(name: str, names: Collection[str]) -> str | None:
    """Return the name of which this is probably a misspelling, if there is one."""
    if name in mooncake.UNUSED_KEYS:
        return None
    if name in mooncake.UNREAD_KEYS:
        return mooncake.UNREAD_KEYS[name]
    spellings = [*names, *mooncake.KEYS, *mooncake.UNUSED_KEYS]
    matches = difflib.get_close_matches(name[:100], spellings, 1, 0.7)
    return matches[0] if matches else None


def _tidy_value(key: str, value: Any) -> Any:
    """A password stays as it is, since spaces and quotes may be part of it."""
    field = SCHEMA.get(_name_of(key))
    return value if field and field.metadata["kind"] is kinds.SECRET else _tidy(value)


def _tidy(value: Any) -> Any:
    """Drop stray spaces, and the quotes that an env-file or a word processor leaves in."""
    if not isinstance(value, str):
        return value
    text = value.replace("\ufeff", "").replace("\u200b", "").strip()
    quoted = _QUOTED.fullmatch(text)
    return quoted[1].strip() if quoted else text


@functools.lru_cache(256)
def _log_once(notice: str) -> None:
    logger.warning("%s", notice)
