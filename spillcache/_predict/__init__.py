"""Running a model over a loader. Knows nothing of chunks or files.

`predict` makes a `Job` of the model and a `Feed` of the loader. If the cache has batches, the feed puts a few
to the `Check` and leaves out the rest. `running.fill` then stores what is left: here, or in Dask's `tasks`.
"""
