"""Gives commands the flags of their settings, and fills in those that were not given."""

import argparse
from typing import TYPE_CHECKING, Any

from kvpool_client._common.config import kinds
from kvpool_client._common.config.settings import SCHEMA, Settings, names_of
from kvpool_client._common.config.sources import Config, flag_of, variable_of
from kvpool_client._common.rpc.tls import Tls
from kvpool_server.sizes import parse_size

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = Any

_TLS = ("tls_ca", "tls_cert", "tls_key")


def add_flag(parser: argparse.ArgumentParser, flag: str) -> None:
    """The flag of a setting in kvpool_client/_common/config/settings.py."""
    if not (names := parser.get_default("setting_names")):
        parser.add_argument(
            "--config",
            metavar="FILE",
            help="JSON or YAML settings (also KVPOOL_CONFIG or MOONCAKE_CONFIG_PATH)",
        )
    field = SCHEMA[flag.removeprefix("--").replace("-", "_")]
    parser.set_defaults(setting_names=[*(names or ()), field.name])
    shown = f"default {field.default}; " if field.default else ""
    parser.add_argument(
        flag,
        metavar=field.metadata["kind"].metavar,
        help=f"{field.metadata['help']} ({shown}also {variable_of(field.name)})",
    )


def add_flags(parser: argparse.ArgumentParser, group: type) -> None:
    for name in names_of(group):
        add_flag(parser, flag_of(name))


def add_tls_flags(parser: argparse.ArgumentParser) -> None:
    for name in _TLS:
        add_flag(parser, flag_of(name))


def add_client_flags(parser: argparse.ArgumentParser) -> None:
    add_flag(parser, "--master")
    add_tls_flags(parser)


def add_transport_flags(parser: argparse.ArgumentParser) -> None:
    for flag in ("--protocol", "--device-name", "--socket-dir"):
        add_flag(parser, flag)


def config_of(options: argparse.Namespace) -> Config:
    given = {name: getattr(options, name) for name in (*options.setting_names, "config")}
    return Config(given, source="flag")


def value_of(config: Config, name: str) -> Any:
    """With a size in bytes."""
    value, _, label = config.get(name)
    is_size = SCHEMA[name].metadata["kind"] is kinds.SIZE and value is not None
    return parse_size(label, value) if is_size else value


def fill(options: argparse.Namespace, config: Config) -> None:
    """Replace each flag's text, or its absence, with the setting's checked value."""
    vars(options).update({name: value_of(config, name) for name in options.setting_names})
    options.sources = config


def tls_of(options: argparse.Namespace) -> Tls:
    tls = Tls(options.tls_ca, options.tls_cert, options.tls_key)
    tls.check()
    return tls


def settings_of(options: argparse.Namespace) -> Settings:
    """Those with which a command dials the master."""
    names = ("master", "timeout_s", *_TLS)
    return Settings(**{name: value_of(options.sources, name) for name in names})


seconds_of = kinds.DURATION.read
