"""Running a model over a loader. Knows nothing of chunks or files."""
