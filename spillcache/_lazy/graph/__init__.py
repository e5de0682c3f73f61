"""What a source is, and how a graph of them is evaluated."""
