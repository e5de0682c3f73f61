"""What a source says of itself, for `repr` and for HTML."""

from typing import NamedTuple

from spillcache._base.printing import size


class Facts(NamedTuple):
    """An axis that varies is `None`, as is a size that is not known yet."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    nbytes: int | None
    disk_nbytes: int = 0
    like_disk: bool = False  # the two sizes are of the same values
    notes: tuple[str, ...] = ()

    def cells(self) -> tuple[str, str, str, str, str, str]:
        """The dtype, the shape, the size, that on disk, their ratio, and the notes."""
        shape = ", ".join("?" if length is None else str(length) for length in self.shape)
        nbytes, disk = self.nbytes or 0, self.disk_nbytes
        # A small array is mostly the index of its file, which says nothing of how its data compresses.
        telling = disk and self.like_disk and nbytes >= 100_000
        return (
            self.dtype,
            f"({shape}{',' * (len(self.shape) == 1)})",
            "" if self.nbytes is None else size(nbytes),
            size(disk) if disk else "",
            f"{nbytes / disk:.2f}x" if telling else "",
            ", ".join(self.notes),
        )

    def phrases(self) -> list[str]:
        dtype, shape, total, disk, ratio, notes = self.cells()
        return list(filter(None, [f"{dtype} {shape}", total, ratio and f"{disk} on disk ({ratio})", notes]))
