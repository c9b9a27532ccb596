"""A simulation of a pool in one thread, on a clock and a network that a seed controls.

The master's core, the nodes' ledgers, sessions and copies, and the agents with their retries and
checksums are the real ones. Sockets, threads and files are not.
"""
