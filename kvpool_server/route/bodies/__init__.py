"""Reads requests' bodies, so that a large or slow one does not hold up other clients.

uploads.py receives a body within a budget of memory. outline.py finds what the router needs to know
of it, and parser.py does that in another process if the body is large. body.py then builds what is
sent to an engine from the client's own bytes, so a prompt is never encoded again.
"""
