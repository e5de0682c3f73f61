"""One rank's share of a cache: its schema, how fields map to columns, rollback and the commit.

Knows nothing of torch.
"""
