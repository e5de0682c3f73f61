"""Local files or an object store: write, publish, read a range. Knows nothing of arrays.

A name is a path relative to the cache's root, with `/` between its components.
"""
