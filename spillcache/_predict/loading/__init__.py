"""Loaders and their batches: above all, which sample each row is. The adapters use this too."""
