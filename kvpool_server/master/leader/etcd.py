"""The few calls of etcd's v3 API that an election needs, through its JSON gateway."""

import base64
import http.client
import json
import re
import ssl
from typing import Any

from kvpool_client._common.config.tls import Tls
from kvpool_client._common.errors import ConfigError
from kvpool_client._common.system.address import Address, parse_address

_TIMEOUT_S = 0.7


class EtcdError(Exception):
    """An endpoint of etcd did not answer, or gave an error."""


class Etcd:
    """A client of an etcd cluster. Every lease here is an etcd lease.

    Each call blocks, and asks one endpoint. After a failure, the next call asks another.
    """

    def __init__(self, endpoints: str, tls: Tls) -> None:
        self._endpoints: list[tuple[Address, ssl.SSLContext | None]] = []
        for text in endpoints.split(","):
            match = re.fullmatch(r"(?:(https?)://)?([^/]*)/?", text.strip())
            if not match:
                raise ConfigError(f"--etcd has {text!r}. Write HOST:PORT or https://HOST:PORT.")
            context = tls.ssl_context() if match[1] == "https" else None
            self._endpoints.append((parse_address("--etcd", match[2]), context))

    def lease_of(self, key: str) -> str | None:
        """The id of the lease that the key is attached to, or None if the key does not exist."""
        found = self._call("kv/range", key=_encode(key)).get("kvs")
        return str(found[0].get("lease", 0)) if found else None

    def create(self, key: str, value: str, lease_id: str) -> int | None:
        """Create a key under a lease. Returns its revision, or None if it exists already."""
        answer = self._call(
            "kv/txn",
            compare=[{"key": _encode(key), "target": "CREATE", "create_revision": 0}],
            success=[
                {"request_put": {"key": _encode(key), "value": _encode(value), "lease": lease_id}}
            ],
        )
        return int(answer["header"]["revision"]) if answer.get("succeeded") else None

    def grant(self, ttl_s: int) -> tuple[str, int]:
        """Get a new lease. Returns its id, and its time to live, which etcd may lengthen."""
        answer = self._call("lease/grant", TTL=ttl_s)
        return answer["ID"], int(answer["TTL"])

    def renew(self, key: str, lease_id: str) -> bool:
        """Renew the lease. Returns whether it is alive, with the key still attached to it."""
        answer = self._call("lease/keepalive", ID=lease_id)
        if not int(answer.get("result", {}).get("TTL", 0)):
            return False
        return self.lease_of(key) == lease_id

    def revoke(self, lease_id: str) -> None:
        self._call("kv/lease/revoke", ID=lease_id)

    def _call(self, path: str, **request: Any) -> dict[str, Any]:
        address, context = self._endpoints[0]
        if context:
            connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                *address, timeout=_TIMEOUT_S, context=context
            )
        else:
            connection = http.client.HTTPConnection(*address, timeout=_TIMEOUT_S)
        try:
            connection.request("POST", f"/v3/{path}", json.dumps(request))
            response = connection.getresponse()
            body = response.read(1 << 20)
            answer = json.loads(body) if response.status == 200 else None
            if not isinstance(answer, dict) or "header" not in answer.get("result", answer):
                raise ValueError(f"it answered {response.status} {body[:200]!r}")
            return answer
        except (OSError, ValueError, TypeError, http.client.HTTPException) as error:
            self._endpoints.append(self._endpoints.pop(0))
            raise EtcdError(f"etcd at {address} failed: {error}") from error
        finally:
            connection.close()


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
