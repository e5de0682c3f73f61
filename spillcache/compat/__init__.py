"""Stand-ins for c3dm's `cache_preds` and torchdrug's `Meter`. Neither project has to be installed."""

from spillcache.compat._cache_preds import cache_preds
from spillcache.compat._meter import Meter

__all__ = ["Meter", "cache_preds"]
