"""What the values of a view come to: `describe`, `compare` and metrics."""
