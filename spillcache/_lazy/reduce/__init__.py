"""Reductions, products and quantiles, as passes."""
