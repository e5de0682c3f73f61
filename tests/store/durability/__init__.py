"""Faults, power cuts, kills and damage. `SPILLCACHE_SOAK=1` runs far more of each; `-s` shows how many."""

import os

SOAK = os.environ.get("SPILLCACHE_SOAK") == "1"
