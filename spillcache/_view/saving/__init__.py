"""Writing what a view shows: as a new cache, or as a part of one."""
