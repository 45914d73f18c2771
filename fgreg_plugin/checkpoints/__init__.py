"""Reads a checkpoint once, without running its code."""

from .checkpoint import Checkpoint, CheckpointSource

__all__ = ['Checkpoint', 'CheckpointSource']
