"""Makes command-line flags from the schema of settings, and reads their values back.

A parser lists the settings for which it has flags in `options.setting_names`. Before a command
runs, `options.sources` is set to the Config that finds their values. Read a setting from there:
its attribute in `options` is only the flag's unchecked text, or None.
"""

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from kvpool_client._common.config import kinds
from kvpool_client._common.config.settings import SCHEMA, Settings, names_of
from kvpool_client._common.config.sources import Config, flag_of, variable_of
from kvpool_server.sizes import parse_size

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = Any

T = TypeVar("T")

_TLS_SETTINGS = ("tls_ca", "tls_cert", "tls_key")


def add_flag(parser: argparse.ArgumentParser, flag: str) -> None:
    """Add the flag of a setting in the schema. A parser's first such flag also adds --config."""
    names = parser.get_default("setting_names") or []
    if not names:
        parser.add_argument(
            "--config",
            metavar="FILE",
            help="JSON or YAML settings (also KVPOOL_CONFIG or MOONCAKE_CONFIG_PATH)",
        )
    field = SCHEMA[flag.removeprefix("--").replace("-", "_")]
    parser.set_defaults(setting_names=[*names, field.name])
    shown = f"default {field.default}; " if field.default else ""
    # A boolean's flag alone means true.
    bare: dict[str, Any] = {"nargs": "?", "const": "true"}
    parser.add_argument(
        flag,
        **(bare if field.metadata["kind"] is kinds.BOOLEAN and field.default is False else {}),
        metavar=field.metadata["kind"].metavar,
        help=f"{field.metadata['help']} ({shown}also {variable_of(field.name)})",
    )


def add_flags(parser: argparse.ArgumentParser, group: type) -> None:
    """Add a flag for each setting in one of the schema's dataclasses.

    A secret gets none, since every user of a host can read a process's arguments.
    """
    for name in names_of(group):
        if SCHEMA[name].metadata["kind"] is not kinds.SECRET:
            add_flag(parser, flag_of(name))


def add_tls_flags(parser: argparse.ArgumentParser) -> None:
    for name in _TLS_SETTINGS:
        add_flag(parser, flag_of(name))


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `settings_of` needs to dial the master."""
    add_flag(parser, "--master")
    add_tls_flags(parser)


def add_transport_flags(parser: argparse.ArgumentParser) -> None:
    for flag in ("--protocol", "--device-name", "--socket-dir"):
        add_flag(parser, flag)


def config_of(options: argparse.Namespace) -> Config:
    """Return a Config in which the command's flags come before every other source."""
    given = {name: getattr(options, name) for name in (*options.setting_names, "config")}
    return Config(given, source="flag")


def value_of(config: Config, name: str) -> Any:
    """Return a setting's checked value. A size is returned in bytes."""
    value, _, label = config.get(name)
    if SCHEMA[name].metadata["kind"] is kinds.SIZE and value is not None:
        return parse_size(label, value)
    return value


def check_values(config: Config, names: Iterable[str]) -> None:
    """Raise ConfigError for the first of these settings whose value is not valid."""
    for name in names:
        value_of(config, name)


def build_settings(config: Config, group: type[T], names: Iterable[str] | None = None) -> T:
    """Build one of the schema's dataclasses, as Config.build does, but with sizes in bytes.

    With `names`, only those settings are read, and the rest keep their defaults.
    """
    if names is None:
        names = names_of(group)
    return group(**{name: value_of(config, name) for name in names})


def settings_of(options: argparse.Namespace) -> Settings:
    """Return the settings with which a command dials the master."""
    return build_settings(options.sources, Settings, ("master", "timeout_s", *_TLS_SETTINGS))


def seconds_of(flag: str, text: str) -> float:
    """Parse a duration from a flag that is not a setting."""
    return float(kinds.DURATION.read(flag, text))
