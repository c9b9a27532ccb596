"""`kvpool route`: a proxy for vLLM's HTTP APIs that sends a prompt where its KV is.

server.py accepts a request, `bodies` reads it, and `relay` takes it to an engine. selector.py
chooses that engine from those in `engines`, by the rule in policy.py and the pool's scores from
locality.py.

An engine that runs out of KV blocks can *give a request back*: it saves the request's blocks and
ends the response early. resumable.py continues such a response on another engine.
"""
