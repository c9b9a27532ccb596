"""vLLM's plugin entry points, which make kvpool's connectors and backend known by name.

Every process of every vLLM beside kvpool runs these, whatever its version and whether or not it
uses kvpool. So they never raise, and they import a connector only for an engine that asks for it.
"""

import contextlib
import logging
from collections.abc import Iterator

from kvpool_client._vllm_compat.ascend_backend import add_ascend_backend
from kvpool_client._vllm_compat.client_uuids import import_in_front_end
from kvpool_client._vllm_compat.versions import is_opted_in, is_supported

_CONNECTORS = "kvpool_client.vllm"
_KV_CONNECTOR = "KVPoolConnector"
_EC_CONNECTOR = "KVPoolECConnector"


def register() -> None:
    """The plugin. Only vLLM may call it, since the connectors then rely on the front end too."""
    register_names()
    with _optional("read vLLM's version"):
        if is_supported() or is_opted_in({}):
            with _optional("arrange to mark clients' UUIDs", logging.WARNING):
                import_in_front_end(_CONNECTORS, _KV_CONNECTOR, _EC_CONNECTOR)


def register_names() -> None:
    """Registers both connectors. vLLM refuses a name that it has, so a second call does nothing."""
    with _optional(f"register {_KV_CONNECTOR}"):
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        KVConnectorFactory.register_connector(_KV_CONNECTOR, _CONNECTORS, _KV_CONNECTOR)
    with _optional(f"register {_EC_CONNECTOR}"):
        from vllm.distributed.ec_transfer.ec_connector.factory import ECConnectorFactory

        ECConnectorFactory.register_connector(_EC_CONNECTOR, _CONNECTORS, _EC_CONNECTOR)


def register_ascend_backend() -> None:
    with _optional("add its vllm-ascend backend"):
        add_ascend_backend()


@contextlib.contextmanager
def _optional(action: str, level: int = logging.DEBUG) -> Iterator[None]:
    """Logs a failure instead of raising it, since vLLM would not start if a plugin raised."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A module may even call sys.exit when it is imported.
        logging.getLogger("vllm").log(level, "kvpool did not %s: %r", action, error)
