"""Writing what a view shows: as a new cache, or as more fields of an old one.

A part is filled one column after another. Its counts are true only at the end, so nothing commits before.
"""
