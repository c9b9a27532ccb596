"""Lets an engine that is configured for kvpool serve without the pool, on a vLLM that is untested.

vLLM asks for a class by its name, before it shows that class any setting. So on such a vLLM each
name gives a fallback class. Its constructor returns the real connector or scheduler if the user has
opted in and the real one can be imported. Otherwise it returns one that leaves the pool alone.

These modules use as few of vLLM's names as they can, since any name may have moved.
"""
