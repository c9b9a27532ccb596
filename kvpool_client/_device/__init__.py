"""Moves blocks that lie in an accelerator's memory. Plain torch, so CPU tensors run it too."""
