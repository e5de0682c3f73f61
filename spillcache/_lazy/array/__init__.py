"""The public arrays, which wrap sources."""
