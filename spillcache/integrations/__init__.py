"""Adapters for Catalyst, Lightning and Hugging Face. Each module imports its own framework alone."""
