"""Simulated engines whose cache specs come from vLLM's own code for real models.

catalog.py lists the models. build.py constructs each in a process that stands in for an H100
(stand_in_h100.py), and blueprint.py brings the result back. engine.py runs vLLM's engine core on
it, over the rank in worker.py, whose layers are in layers.py. sizes.py adds the specs up.
"""
