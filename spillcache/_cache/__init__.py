"""The public writer, and what works on whole caches: `remove`, `merge` and `verify`."""
