"""The pool's members: segments, their sessions, and clients' namespaces."""
