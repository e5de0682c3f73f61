"""Columns in files: the format, and how it is written and read. Knows no NumPy function, and no torch."""
