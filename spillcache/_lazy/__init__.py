"""Lazy arrays, dense and ragged, that compute within a budget. They know no cache."""
