"""The command `kvpool capture`, which writes a live pool's traffic as a trace."""

import argparse
import signal
import sys
from pathlib import Path

from kvpool_client._common.errors import ConfigError
from kvpool_server.capture.recorder import Recorder
from kvpool_server.commands.support.connection import connect
from kvpool_server.commands.support.flags import Commands, add_client_flags, seconds_of


def add_to(commands: Commands) -> None:
    text = "Write a pool's traffic as a trace for 'kvpool plan', with no text and anonymous keys."
    parser = commands.add_parser("capture", help=text, description=text)
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="a new file; .gz or .xz compresses it"
    )
    parser.add_argument(
        "--seconds", metavar="N", required=True, help="for how long; Ctrl-C ends it early"
    )
    add_client_flags(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    if not (seconds := seconds_of("--seconds", options.seconds)):
        raise ConfigError("--seconds must be more than 0.")
    signals = []
    with connect(options) as master:
        recorder = Recorder(master, options.file)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, lambda received, _: signals.append(received))
        print(f"Capturing for {seconds:g} s. Ctrl-C ends it early.", file=sys.stderr, flush=True)
        recorder.run(lambda: bool(signals) or recorder.elapsed_s >= seconds)
    print(f"Wrote {recorder.requests:,} requests to {options.file}.")
    if recorder.has_gap:
        print(
            "kvpool: the trace lacks some requests, so its hit rates will be off. The master "
            "restarted or did not answer, or this command fell behind it. Capture again, on a "
            "host with an idle core.",
            file=sys.stderr,
        )
    elif not recorder.requests:
        print("kvpool: the pool had no traffic. Capture again while it serves.", file=sys.stderr)
    return int(recorder.has_gap)
