"""Takes a request to an engine, and its answer back to the client.

generation.py does that for the APIs that are routed by prefix, and passthrough.py for all others.
Both move to another engine by the rules in failover.py, and answer through response_writer.py.
"""
