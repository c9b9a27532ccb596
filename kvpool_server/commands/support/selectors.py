"""The flags with which a command names blocks by a tag, a cache salt or a request id."""

import argparse
import sys

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.protocol.policy import check_tag, salt_digest
from kvpool_client._proto import kvpool_pb2 as pb
from kvpool_server.commands.support.terminal import printable


class _Once(argparse.Action):
    """Refuses a second value, which would otherwise silently replace the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        options: argparse.Namespace,
        value: object,
        flag: str | None = None,
    ) -> None:
        if getattr(options, self.dest) is not None:
            parser.error(f"give {flag} once, and run the command again for another")
        setattr(options, self.dest, value)


def add_selector_flags(parser: argparse.ArgumentParser, *, required: bool) -> None:
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument("--tag", action=_Once, help="the blocks of the requests with this tag")
    group.add_argument(
        "--cache-salt", action=_Once, metavar="SALT", help="those of the requests with this salt"
    )
    group.add_argument(
        "--request", action=_Once, metavar="ID", help="those of one request, by its response's id"
    )


def selector_of(options: argparse.Namespace) -> pb.Selector | None:
    for flag, value in (("--cache-salt", options.cache_salt), ("--request", options.request)):
        if value == "":
            raise ConfigError(f"{flag} is empty. If it comes from a variable, check that one.")
    if options.tag is not None:
        try:
            return pb.Selector(tag=check_tag(options.tag))
        except ValueError as error:
            raise ConfigError(f"--tag: {error}.") from None
    if options.cache_salt:
        return pb.Selector(salt_digest=salt_digest(options.cache_salt))
    return pb.Selector(request_id=options.request) if options.request else None


def report_problems(problems: list[str]) -> int:
    """Prints each, and returns the command's exit code."""
    for problem in problems:
        print(f"kvpool: {printable(problem)}.", file=sys.stderr)
    return 1 if problems else 0
