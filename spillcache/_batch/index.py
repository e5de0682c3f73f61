"""A batch's `index=`: each sample's position in the data set."""

import numpy as np

from spillcache._base.errors import SchemaError, UnsuitableError, index_refusal
from spillcache._base.selections import as_array
from spillcache._batch import arrays

_MAX_INDEX = (1 << 63) - 1


def as_indices(value: object, limit: int | None, what: str) -> np.ndarray:
    """A private int64 copy. `what` begins any error."""

    def refuse(expected: str, got: object, fix: str) -> SchemaError:
        return index_refusal(f"{what}: expected {expected}, got {got}. {fix}")

    position = "Pass each sample's position in the data set; store other ids as a field."
    try:
        array = as_array(value) if isinstance(value, range) else np.atleast_1d(arrays.on_host(value))
    except UnsuitableError as error:
        raise refuse("one integer for each sample", error.args[1], position) from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise refuse("one integer for each sample", f"{array.dtype} of shape {array.shape}", position)
    if array.size and array.min() < 0:
        raise refuse("indices of 0 or more", array.min(), position)
    largest = int(array.max(initial=0))
    if largest > _MAX_INDEX:
        raise refuse("indices that fit int64", largest, position)
    if limit is not None and array.size and largest >= limit:
        raise refuse(f"indices below num_samples={limit}", largest, "Correct the index, or num_samples.")
    return array.astype(np.int64)
