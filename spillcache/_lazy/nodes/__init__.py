"""Sources that are made of others."""
