"""The forms in which other tools take a view."""
