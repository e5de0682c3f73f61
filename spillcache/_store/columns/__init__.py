"""Append-only typed columns over a pool of reused blocks. Knows nothing of trees or torch.

A block is a few consecutive chunks of one column, in RAM. It is open while it fills, then dirty until a
worker has written it, then clean until its memory is needed. The invariants:

1. Only the appending thread makes, fills and evicts blocks. Workers only turn dirty ones clean.
2. A block is evicted only when clean, so every accepted row is in RAM or in a shard file.
3. Accepted rows never change. A reader therefore needs no lock: it copies, then checks that the block
   was not evicted meanwhile.
4. A chunk keeps its offset in every later version of its shard's file.
5. Ctrl-C may stop the appending thread anywhere. `ColumnWriter.truncate` and `BlockPool.rebuild` then work
   all state out again from the accepted row counts and the blocks.
"""
