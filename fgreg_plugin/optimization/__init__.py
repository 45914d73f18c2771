"""Frozen and optimized copies of a model, and isolation of the RNG and precision state."""
