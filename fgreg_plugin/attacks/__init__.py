"""Attacks on torch modules that map images in [0, 1] to logits. Independent of MMPretrain.

ART takes seconds to import, so the modules that need it are imported on first use.
"""
