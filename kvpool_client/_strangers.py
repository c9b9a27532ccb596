"""Tells a port where something else listens from one where nothing does."""

import re

import grpc

_CLOSED = re.compile(
    "failed to connect.*(socket closed|reset by peer|broken pipe|end of tcp stream)", re.I
)


def stranger_in(error: grpc.RpcError) -> str | None:
    """What answered the first call on a connection, if it was not a master.

    gRPC gives most of these one code, so its wording decides. That affects only a message.
    """
    details = error.details() or ""
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return "not a kvpool master, but another gRPC or HTTP/2 service"
    if re.search("parsing HTTP/2|http1", details):
        return "not a kvpool master, but an HTTP server or the like, such as a metrics port"
    if _CLOSED.search(details):
        return (
            "not a kvpool master, or else one that wants other TLS settings or is stopping: it "
            "takes the connection and hangs up, as Mooncake's master does"
        )
    return None
