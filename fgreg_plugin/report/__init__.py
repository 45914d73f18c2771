"""Renders results as terminal tables, CSV and JSON files, plots and HTML pages."""
