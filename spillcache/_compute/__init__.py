"""The lazy graph. Knows nothing of caches.

A lazy array is a `Source`: something that can give any box of its values. Stored fields are the leaves,
and operators and `map` are sources on top of them. Indexing, reductions and iteration all cut their work
into tiles that fit the budget, and ask the source for each.
"""
