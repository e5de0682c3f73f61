"""The public readers. Knows nothing of codecs or file names.

A lazy array is a `Source`: something that can give any box of its values. Stored fields are the leaves,
and operators, `map`, `padded` and `joined` are sources on top of them. Indexing, reductions and passes
all cut their work into tiles that fit the budget, and ask the source for each.
"""
