"""The training statistics that the ACAD paper plots, and the history of a run's scalars."""

from .hook import DiagnosticsHook

__all__ = ['DiagnosticsHook']
