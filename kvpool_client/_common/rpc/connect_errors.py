"""Explains why a connection failed, when something other than a usable master answered."""

import re

import grpc

_OTHER_ADDRESS = "Give the address that a kvpool master prints as it starts"
# The keys are regular expressions for the details of a gRPC error. The first match is used.
_EXPLANATIONS = {
    "parsing HTTP/2|http1": (
        "not a kvpool master, but an HTTP server or the like, such as a metrics port. "
        + _OTHER_ADDRESS
    ),
    "hostname verification|not in peer certificate": (
        "a server whose TLS certificate does not name that host. Dial it by a name that its "
        "certificate has, or add this one to the certificate's subjectAltName"
    ),
    "certificate (has expired|is not yet valid)": (
        "a server whose TLS certificate is out of date. Renew it and restart the master, or "
        "correct this host's clock"
    ),
    "CERTIFICATE_VERIFY_FAILED": (
        "a server whose TLS certificate is not trusted here. Name the CA that signed it in tls_ca"
    ),
    "WRONG_VERSION_NUMBER": (
        "a server without TLS. Give the master --tls-cert and --tls-key, or drop the TLS settings "
        "here"
    ),
    "failed to connect.*(socket closed|reset by peer|broken pipe|end of tcp stream)": (
        "not a kvpool master, or else one that wants other TLS settings or is stopping: it takes "
        "the connection and hangs up, as Mooncake's master does. Correct the address, or tls_ca, "
        "tls_cert and tls_key"
    ),
    "on standby": "a master on standby. List every master, and if none leads, check etcd",
}


def explain_connect_error(error: grpc.RpcError) -> str | None:
    """Say what answered the first call on a connection, and how to fix that.

    The text completes the sentence "What listens there is ...". It is None if the error suggests
    nothing more than that no server answered. gRPC gives most of these errors the same code, so
    they are told apart by their wording. A wrong match affects only a message.
    """
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return f"not a kvpool master, but another gRPC or HTTP/2 service. {_OTHER_ADDRESS}"
    details = error.details() or ""
    for pattern, explanation in _EXPLANATIONS.items():
        if re.search(pattern, details, re.IGNORECASE):
            return explanation
    return None
