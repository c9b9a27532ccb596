"""Sets up logging to standard error, as plain text or as one JSON object a line."""

import datetime
import json
import logging
import sys
import threading
from typing import Any

logger = logging.getLogger("kvpool_server")


class _JsonFormatter(logging.Formatter):
    """Formats a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.timezone.utc)
        document = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            document["exception"] = self.formatException(record.exc_info)
        return json.dumps(document)


def start(log_format: str) -> None:
    """Set up logging. With "json", warnings and uncaught exceptions become log records too."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    if log_format == "json":
        handler.setFormatter(_JsonFormatter())
        logging.captureWarnings(True)
        sys.excepthook = _log_crash
        threading.excepthook = lambda e: _log_crash(e.exc_type, e.exc_value, e.exc_traceback)


def say(*lines: str, is_error: bool = False) -> None:
    """Print a start-up banner or a fatal error. With JSON logs, log each line instead."""
    if not any(isinstance(h.formatter, _JsonFormatter) for h in logging.root.handlers):
        print(*lines, sep="\n", file=sys.stderr if is_error else sys.stdout, flush=True)
        return
    level = logging.ERROR if is_error else logging.INFO
    for line in lines:
        logger.log(level, "%s", line)


def _log_crash(*exception: Any) -> None:
    logger.critical("an unexpected error", exc_info=exception)
