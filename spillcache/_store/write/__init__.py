"""Writing one part: its schema, its fields as columns, rollback and the commit. Knows nothing of torch."""
