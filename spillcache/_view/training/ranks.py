"""Which share of a view a loader takes: by its arguments, or by its place in the process group."""

import sys
from typing import Literal, NamedTuple

from spillcache._base import checks


class Share(NamedTuple):
    rank: int
    world_size: int


class Ranks:
    """A loader's `rank` and `world_size`. The group is asked anew each time, since it may begin later."""

    def __init__(self, rank: int | Literal["auto"] | None, world_size: int | None) -> None:
        if isinstance(rank, str) and rank != "auto":
            raise ValueError(f"rank must be an integer or 'auto', got {rank!r}")
        self._auto = isinstance(rank, str)
        self._rank = None if rank is None or self._auto else checks.integer("rank", rank, least=0)
        self._size = None if world_size is None else checks.integer("world_size", world_size, least=1)
        if (self._rank or 0) >= (self._size or 1):
            raise ValueError(f"rank must be less than world_size={self._size or 1}, got {rank}")
        self._parents_group = Share(0, 1)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_parents_group": self.group}  # a spawned worker is in no group

    @property
    def group(self) -> Share:
        """This process's place in the default process group."""
        torch = sys.modules["torch"]
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return Share(torch.distributed.get_rank(), torch.distributed.get_world_size())
        return self._parents_group if torch.utils.data.get_worker_info() else Share(0, 1)

    @property
    def share(self) -> Share:
        group = self.group
        if self._auto:
            if self._size not in (None, group.world_size):
                raise ValueError(
                    f"rank='auto' finds {group.world_size} in the process group, and world_size is "
                    f"{self._size}. Leave world_size out, or give rank as a number."
                )
            return group
        if group.world_size > 1 and self._rank is None and self._size != 1:
            raise ValueError(
                f"this process is one of {group.world_size} in a group, and with no rank all would get the "
                "same batches. Pass rank='auto' for a share each. For the whole view, as Accelerate's "
                "prepare wants, pass world_size=1."
            )
        return Share(self._rank or 0, self._size or 1)
