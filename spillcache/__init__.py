"""Keep a model's outputs in RAM up to a budget, spill the rest to Zarr, and read them as one lazy array.

with spillcache.SpillCache("preds.zarr", budget_gb=2) as cache:
    for x, y in loader:
        cache.append({"logits": model(x), "label": y})

preds = spillcache.open("preds.zarr")
(preds["logits"].argmax(axis=1) == preds["label"]).mean()
"""

from spillcache._base.errors import (
    BudgetWarning,
    CacheExistsError,
    CacheLockedError,
    CacheNotFoundError,
    CorruptCacheError,
    IncompleteCacheError,
    SchemaError,
    SpillCacheError,
    StaleCacheError,
    WriteError,
)
from spillcache._batch.options import Field, Rows
from spillcache._cache.added import add_fields, drop_fields
from spillcache._cache.cache import SpillCache
from spillcache._cache.finishing import finish, remove
from spillcache._cache.merge import merge
from spillcache._cache.repair import repair
from spillcache._cache.verify import verify
from spillcache._lazy.array.arrays import LazyArray, RaggedArray
from spillcache._predict.model.capture import capture
from spillcache._predict.predict import predict
from spillcache._view.cache_view import CacheView
from spillcache._view.combine import concatenate, stack
from spillcache._view.compare import compare
from spillcache._view.open import open

__version__ = "0.3.0"
__all__ = [
    "BudgetWarning",
    "CacheExistsError",
    "CacheLockedError",
    "CacheNotFoundError",
    "CacheView",
    "CorruptCacheError",
    "Field",
    "IncompleteCacheError",
    "LazyArray",
    "RaggedArray",
    "Rows",
    "SchemaError",
    "SpillCache",
    "SpillCacheError",
    "StaleCacheError",
    "WriteError",
    "add_fields",
    "capture",
    "compare",
    "concatenate",
    "drop_fields",
    "finish",
    "merge",
    "open",
    "predict",
    "remove",
    "repair",
    "stack",
    "verify",
]
