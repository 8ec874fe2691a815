"""Sampling and verification on a GPU, with as few waits for it as can be. Start with `step.py`."""
