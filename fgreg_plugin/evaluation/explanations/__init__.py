"""Explanations of trained checkpoints: on image files, and measured over a dataset."""
