"""The gRPC clients of the master: channels, TLS, failover and `Exchange` streams."""
