"""Where the connectors' log messages go."""

import logging


def log_through_vllm() -> None:
    """Sends kvpool's log records to vLLM's logger, so that they share its format and level."""
    logging.getLogger("kvpool_client").parent = logging.getLogger("vllm")
