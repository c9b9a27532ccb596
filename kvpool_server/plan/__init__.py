"""Predicts what pools of given sizes would do for a model and a trace. It needs no vLLM."""
