"""The engine behind `xarray.open_dataset(path, engine="spillcache")`."""

from collections.abc import Iterable
from typing import Any

import xarray

import spillcache
from spillcache._view.cache_view import table_of
from spillcache._view.exports.dataset import dataset

# xarray passes these to any engine. A cache has no encoded variables, so they change nothing.
_DECODERS = (
    "mask_and_scale",
    "decode_times",
    "decode_timedelta",
    "concat_characters",
    "use_cftime",
    "decode_coords",
)


class Engine(xarray.backends.BackendEntrypoint):
    description = "Open a spillcache cache: in data-set order, without repeats, over all ranks"
    open_dataset_parameters = ("filename_or_obj", "drop_variables")

    def open_dataset(
        self, filename_or_obj: Any, *, drop_variables: str | Iterable[str] | None = None, **options: Any
    ) -> xarray.Dataset:
        """`options` are those of `spillcache.open`."""
        options = {name: value for name, value in options.items() if name not in _DECODERS}
        dropped = [drop_variables] if isinstance(drop_variables, str) else list(drop_variables or ())
        return dataset(table_of(spillcache.open(filename_or_obj, **options)), dropped)
