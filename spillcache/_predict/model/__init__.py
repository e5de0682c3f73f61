"""Calling a model on one batch: its inputs, its device, its mode and its weights."""
