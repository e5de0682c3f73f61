"""Batches for training: epochs, padding and the loader."""
