"""The datasets of the ACAD and SPS papers, read from the files as they are distributed."""

from . import aircraft, cars, in_memory, list_files

__all__ = ['aircraft', 'cars', 'in_memory', 'list_files']
