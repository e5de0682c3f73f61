"""A batch's `index=`: each sample's position in the data set."""

from typing import Any

import numpy as np

from spillcache._base.errors import SchemaError
from spillcache._batch import arrays
from spillcache._format.record_file import MAX_COUNT


def as_indices(value: Any, limit: int | None, what: str) -> np.ndarray:
    """A private int64 copy. `what` begins any error."""

    def refuse(expected: str, got: object, fix: str) -> SchemaError:
        return SchemaError(f"{what}: expected {expected}, got {got}. {fix}")

    position = "Pass each sample's position in the data set; store other ids as a field."
    try:
        if isinstance(value, range):
            array = np.arange(value.start, value.stop, value.step)
        else:
            array = np.atleast_1d(arrays.on_host(value))
    except arrays.UnsuitableError as error:
        raise refuse("one integer for each sample", error.args[1], position) from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise refuse("one integer for each sample", f"{array.dtype} of shape {array.shape}", position)
    if array.size and array.min() < 0:
        raise refuse("indices of 0 or more", array.min(), position)
    if array.size and array.max() >= (MAX_COUNT if limit is None else limit):
        expected = f"indices below {MAX_COUNT if limit is None else f'num_samples={limit}'}"
        raise refuse(
            expected, array.max(), position if limit is None else "Correct the index, or num_samples."
        )
    return array.astype(np.int64)
