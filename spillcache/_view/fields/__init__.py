"""Stored fields as sources of the lazy graph, in the order that a view reads them, and tables of sources."""
