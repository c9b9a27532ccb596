"""The few calls of etcd's v3 gRPC API that an election needs.

Python's clients of etcd each lack TLS or the renewal of tokens, or need etcd's JSON gateway. The
messages are in proto/etcd. They have a descriptor pool of their own, so that they cannot clash with
such a client's copies.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from kvpool_client._common.errors import ConfigError
from kvpool_client._common.rpc.master_client import open_channel
from kvpool_server.master.leader.etcd_access import EtcdEndpoint, EtcdLogin

_TIMEOUT_S = 0.7
_LOGIN_TIMEOUT_S = 3.0  # etcd hashes a password slowly on purpose.
# How etcd says that a token is missing, has expired, or is older than a change of its users.
_NEEDS_TOKEN = re.compile("user name is empty|invalid auth token|revision of auth store is old")
# The keys are regular expressions for the details of a gRPC error. The first match is used.
_FIXES = {
    "user name is empty": "Give --etcd-user, with --etcd-password-file",
    "authentication failed": "Correct --etcd-user or its password",
    "permission denied": "Give the master's user a role that may read and write --etcd-key",
    "CERTIFICATE_VERIFY_FAILED": "Name the CA of etcd's certificate in --etcd-tls-ca",
    "hostname verification|not in peer certificate": "Use a name that etcd's certificate has",
    "WRONG_VERSION_NUMBER": "It has no TLS, so drop https:// and the --etcd-tls files",
    "handshake|socket closed|reset by peer|broken pipe|end of tcp stream": (
        "If it uses TLS, check --etcd-tls-ca, --etcd-tls-cert and --etcd-tls-key"
    ),
    "": "Check that etcd runs there, and has a quorum",
}

_DESCRIPTORS = descriptor_pool.DescriptorPool()
_COMPILED = Path(__file__).with_name("etcd.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_COMPILED).file:
    _DESCRIPTORS.AddSerializedFile(_file.SerializeToString())


class EtcdError(Exception):
    """An endpoint of etcd did not answer, or gave an error."""


class LoginRefused(EtcdError):
    """etcd does not accept the user's password, or the password cannot be read."""


class Etcd:
    """A client of an etcd cluster, for one thread. Every lease here is an etcd lease.

    Each call blocks, and asks one endpoint. After a failure, the next call asks another, on a new
    connection. That resolves the endpoint's name and reads the TLS files again.
    """

    def __init__(self, endpoints: Sequence[EtcdEndpoint], login: EtcdLogin | None = None) -> None:
        self._endpoints = list(endpoints)  # The current one is first.
        self._login = login
        self._token = ""
        self._channel: grpc.Channel | None = None

    def lease_of(self, key: str) -> int | None:
        """The id of the lease that the key is attached to, or None if the key does not exist."""
        found = self._call("KV.Range", key=key.encode()).kvs
        return int(found[0].lease) if found else None

    def create(self, key: str, value: str, lease_id: int) -> int | None:
        """Create a key under a lease. Returns its revision, or None if it exists already."""
        put = {"key": key.encode(), "value": value.encode(), "lease": lease_id}
        answer = self._call(
            "KV.Txn",
            compare=[{"key": key.encode(), "target": "CREATE", "create_revision": 0}],
            success=[{"request_put": put}],
        )
        return int(answer.header.revision) if answer.succeeded else None

    def grant(self, ttl_s: int) -> tuple[int, int]:
        """Get a new lease. Returns its id, and its time to live, which etcd may lengthen."""
        answer = self._call("Lease.LeaseGrant", ttl=ttl_s)
        return answer.id, answer.ttl

    def renew(self, key: str, lease_id: int) -> bool:
        """Renew the lease. Returns whether it is alive, with the key still attached to it."""
        is_alive = self._call("Lease.LeaseKeepAlive", id=lease_id).ttl > 0
        return is_alive and self.lease_of(key) == lease_id

    def revoke(self, lease_id: int) -> None:
        self._call("Lease.LeaseRevoke", id=lease_id)

    def close(self) -> None:
        """Close the connection. A later call opens another."""
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _call(self, method: str, **fields: Any) -> Any:
        """Make a call, and log in first if etcd asks for that."""
        try:
            try:
                return self._send(method, fields, _TIMEOUT_S)
            except grpc.RpcError as error:
                # Without a token, etcd takes the name in a client's certificate for its user.
                is_denied = error.code() == grpc.StatusCode.PERMISSION_DENIED and not self._token
                if not (self._login and (is_denied or _NEEDS_TOKEN.search(error.details() or ""))):
                    raise
            self._token = ""
            login = {"name": self._login.user, "password": self._login.read_password()}
            self._token = self._send("Auth.Authenticate", login, _LOGIN_TIMEOUT_S).token
            return self._send(method, fields, _TIMEOUT_S)
        except ConfigError as error:
            raise LoginRefused(str(error)) from None
        except grpc.RpcError as error:
            address = self._endpoints[0].address
            self._endpoints.append(self._endpoints.pop(0))
            self.close()
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                self._token = ""  # A rebuilt etcd never answers a call that has the old one's.
            details = error.details() or error.code().name
            fix = next(fix for text, fix in _FIXES.items() if re.search(text, details, re.I))
            kind = LoginRefused if "authentication failed" in details else EtcdError
            raise kind(f"etcd at {address} failed: {details}. {fix}.") from None

    def _send(self, name: str, fields: dict[str, Any], timeout_s: float) -> Any:
        """A stream of one message each way is a unary call on the wire, so all are sent as that."""
        method = _DESCRIPTORS.FindMethodByName(f"etcdserverpb.{name}")
        request = message_factory.GetMessageClass(method.input_type)(**fields)
        self._channel = self._channel or open_channel(*self._endpoints[0])
        call = self._channel.unary_unary(
            f"/{method.containing_service.full_name}/{method.name}",
            response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
        )
        metadata = [("token", self._token)] if self._token else []
        return call(request.SerializeToString(), timeout=timeout_s, metadata=metadata)
