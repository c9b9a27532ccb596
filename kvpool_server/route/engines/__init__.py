"""The engines behind the router.

discovery.py finds their URLs, and roster.py keeps a client from client.py for each.
"""
