"""Lazy arrays, dense and ragged, that compute within a budget. They know no cache.

An `array` wraps a source, which is a node of a `graph`. `nodes` and `ragged` have the kinds of source, and
`operations` chooses among them. `passes` and `reduce` go over a source in pieces, and `numpy` makes NumPy's
functions of those.
"""
