"""The public writer, and what works on whole caches: adding fields, merging, finishing and repairing."""
