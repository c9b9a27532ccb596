"""gRPC connections to the master."""
