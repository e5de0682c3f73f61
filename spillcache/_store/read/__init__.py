"""Finding the parts of a cache, and reading their fields as one, in stored order. Knows nothing of torch."""
