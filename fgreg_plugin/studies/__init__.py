"""Comparisons of several methods over several seeds: planning, execution and statistics."""
