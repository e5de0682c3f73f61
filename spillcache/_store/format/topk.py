"""How the largest k of some logits are stored in 16 bits each, without their offset costing precision.

Each run of k values, largest first, becomes k + 1 elements: the two halves of the largest as a float32, and
the others less that largest. Stored rows can so be copied like any others.
"""

import numpy as np

from spillcache._base import dtypes

PARTS = ("values", "indices", "logsumexp")
DTYPES = ("float16", "bfloat16")


def unpacked(bits: np.ndarray, dtype: str) -> np.ndarray:
    """The float32 values of uint16 `bits`, whose last axis has whole runs."""
    largest = np.ascontiguousarray(bits[..., :2]).view(np.float32)
    values = bits[..., 1:].view(dtypes.as_read(dtype)).astype(np.float32)
    values[..., 0] = 0
    values += np.nan_to_num(largest, posinf=0, neginf=0)
    values[..., :1] = largest
    return values
