"""The ways in which a request can fail in the router."""


class RequestFailed(Exception):
    """The request is over. Its client gets this status, and the message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ClientDisconnected(Exception):
    """The client closed its connection before the response ended."""


class EngineFailed(Exception):
    """The fault is the engine's and not the request's, so another engine may succeed."""


class EngineUnreachable(EngineFailed):
    """No connection was made, so the engine never saw the request."""


class ConnectionLost(EngineFailed):
    """The connection broke while the engine had the request."""


class MalformedReply(EngineFailed):
    """The engine answered, but not in the form that the API requires."""


class TruncatedReply(ConnectionLost, MalformedReply):
    """The connection broke in the middle of the engine's answer."""
