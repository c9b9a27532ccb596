"""The master's gRPC and HTTP servers."""
