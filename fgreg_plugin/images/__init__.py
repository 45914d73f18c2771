"""Finds and decodes image files, without importing torch or the MM libraries."""
