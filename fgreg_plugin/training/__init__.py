"""Builds the configs of training and test runs."""

from .experiment import Experiment

__all__ = ['Experiment']
