"""The one order of precedence: what the caller gives, then variables, a file, and the default."""

import difflib
import functools
import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from kvpool_client._common.config import kinds, mooncake
from kvpool_client._common.config.file import Section, read_file
from kvpool_client._common.config.settings import SCHEMA, names_of
from kvpool_client._common.errors import ConfigError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PREFIX = "KVPOOL_"
_ALL_SETTINGS = "'kvpool config check' lists the settings."
_QUOTED = re.compile("[\"'\u201c\u201e\u2018](.*)[\"'\u201c\u201d\u2019]")


class Value(NamedTuple):
    value: Any
    source: str  # "flag", "argument", a variable's name, a file's path, or "default".
    label: str  # What an error calls it.


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return _PREFIX + name.upper()


def environment_without_settings() -> dict[str, str]:
    """For a child process that must have only the settings that it is given."""
    return {
        name: text
        for name, text in os.environ.items()
        if not name.startswith(_PREFIX) and name not in mooncake.VARIABLES.values()
    }


class Config:
    """A value is checked when it is asked for, so one file can serve every part of a pool."""

    def __init__(
        self, given: Mapping[str, Any], takes: Collection[str] = SCHEMA, source: str = "argument"
    ) -> None:
        """`given` may have `config` and the names in `takes`. None stands for not given."""
        self._notices: list[str] = []
        self._given = {
            name: Value(value, source, flag_of(name) if source == "flag" else key)
            for name, (key, value) in self._sort(given.items(), [*takes, "config"], "").items()
        }
        self._variables = self._read_variables()
        named = self._given.get("config") or self._variables.get("config")
        self._path_label = named.label if named else ""
        self.path: str = kinds.FILE.read(named.label, named.value) if named else ""

    def get(self, name: str) -> Value:
        found = self._given.get(name) or self._variables.get(name) or self._file.get(name)
        if not found:
            return Value(SCHEMA[name].default, "default", name)
        if found.value == "" and SCHEMA[name].default is None:
            return found._replace(value=None)
        kind = SCHEMA[name].metadata["kind"]
        value = kind.read(found.label, found.value)
        if kind in (kinds.FILE, kinds.FOLDER) and found is self._file.get(name):
            value = os.path.join(os.path.dirname(os.path.abspath(self.path)), value)
        return found._replace(value=value)

    def values(self, group: type) -> dict[str, Any]:
        return {name: self.get(name).value for name in names_of(group)}

    def build(self, group: type[T]) -> T:
        return group(**self.values(group))

    def notices(self) -> list[str]:
        """What is ignored. Raises if the file is bad, even if no value is needed from it."""
        _ = self._file
        return self._notices

    def log_notices(self) -> "Config":
        for notice in self.notices():
            _log_once(notice)
        return self

    def _read_variables(self) -> dict[str, Value]:
        ours = {variable_of(name): name for name in ("config", *SCHEMA)}
        for variable in sorted(os.environ.keys() - ours.keys()):
            # Kubernetes makes variables such as KVPOOL_MASTER_PORT for each Service.
            if variable.startswith(_PREFIX) and not re.search("_(PORT|SERVICE)", variable):
                word = variable.removeprefix(_PREFIX).lower()
                close = difflib.get_close_matches(word, ours.values(), 1, 0.8)
                hint = f"Did you mean {variable_of(close[0])}?" if close else _ALL_SETTINGS
                self._notices.append(f"kvpool ignores {variable!r}. {hint}")
        variables = [*mooncake.VARIABLES.items(), *((n, v) for v, n in ours.items())]  # Last wins.
        return {
            name: Value(text, variable, variable)
            for name, variable in variables
            if (text := _tidy(os.environ.get(variable, "")))
        }

    @functools.cached_property
    def _file(self) -> dict[str, Value]:
        if not self.path:
            return {}
        try:
            pairs = [(_tidy(key), _tidy(value)) for key, value in read_file(self.path)]
            for key, value in pairs:
                inner = value.pairs if isinstance(value, Section) else []
                if {_name_of(k) for k, _ in inner} & {*SCHEMA, *mooncake.KEYS}:
                    raise ConfigError(f"it has settings under {key!r}. Move them to the top level.")
                if _name_of(key) in SCHEMA and "\ufffd" in str(value):
                    raise ConfigError(f"the value of {key} is not UTF-8. Save the file as UTF-8.")
                if value is None and (field := SCHEMA.get(_name_of(key))) and field.default:
                    self._notices.append(f"kvpool ignores {key} in {self.path}: it has no value.")
            settings = self._sort(pairs, SCHEMA, f" in {self.path}")
        except ConfigError as error:
            raise ConfigError(f"cannot use {self._path_label}={self.path!r}: {error}") from None
        return {
            name: Value(value, self.path, f"{self.path}: {key}")
            for name, (key, value) in settings.items()
        }

    def _sort(
        self, pairs: Iterable[tuple[str, Any]], names: Collection[str], where: str
    ) -> dict[str, tuple[str, Any]]:
        """Each setting's key as written, and its value. The other keys get notices."""
        known: dict[str, tuple[str, Any]] = {}
        unused = []
        for key, value in pairs:
            name = _name_of(key)
            if name in names or name in mooncake.KEYS:
                if value is None:
                    continue
                if name in known and known[name][1] != value:
                    raise ConfigError(f"{key} is given twice, with different values. Keep one.")
                known[name] = key, value
            elif meant := _meant(name, names):
                self._notices.append(f"kvpool ignores {key!r}{where}. Did you mean {meant!r}?")
            else:
                unused.append(key)
        for theirs in known.keys() & mooncake.KEYS.keys():
            entry = known.pop(theirs)
            if known.setdefault(mooncake.KEYS[theirs], entry) is not entry:
                unused.append(entry[0])
        if unused:
            keys = ", ".join(map(repr, unused))
            self._notices.append(f"kvpool has no use for these keys{where}: {keys}.")
        return known


def _name_of(key: object) -> str:
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", str(key).strip())
    return re.sub("[- ]", "_", words.lower())


def _meant(name: str, names: Collection[str]) -> str | None:
    if name in mooncake.UNUSED_KEYS:
        return None
    spellings = [*names, *mooncake.KEYS, *mooncake.UNUSED_KEYS]
    return next(iter(difflib.get_close_matches(name[:100], spellings, 1, 0.7)), None)


def _tidy(value: Any) -> Any:
    """Drops stray spaces, and the quotes that an env-file or a word processor leaves in."""
    if not isinstance(value, str):
        return value
    text = value.replace("\ufeff", "").replace("\u200b", "").strip()
    return quoted[1].strip() if (quoted := _QUOTED.fullmatch(text)) else text


@functools.lru_cache(256)
def _log_once(notice: str) -> None:
    logger.warning("%s", notice)
