"""The node: the daemon that lends a segment of memory to the pool, and one for each of its disks.

`storage` holds the segments, `serving` lets agents read and write them, and `session` talks to the
master. Each of the three imports only those before it, and `daemon` wires them together.
"""
