"""The master: the daemon that keeps the index of blocks, and decides where each goes.

Its core does no I/O, so tests and `kvpool replay` run it without a network. Each of these layers
imports only those above it in the list:

    _table      the native index, allocator and eviction
    checks      validation of requests
    admin/      caps, pauses and purges
    cluster/    segments, their sessions and drains, and namespaces
    observe/    miss reasons, dump reports, scores, the change log and metrics
    core        all the state of one term, and the answers to clients' requests
    status      the status document
    leader/     the election, and the asyncio tasks that drive a core during a term
    api/        the gRPC and HTTP servers
    daemon      starts and stops all of it
"""
