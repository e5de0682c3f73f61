"""The form that results take: NumPy's, or tensors on a device."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from spillcache._base import dtypes
from spillcache._lazy import stored
from spillcache._lazy.graph.source import Source

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "torch.device | str | int | None"


@dataclass(frozen=True)
class Output:
    tensors: bool = False
    device: Device = None

    def __call__(self, value: object) -> Any:
        """One array or scalar. Strings and `None` stay as they are."""
        if not self.tensors or not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OUS":
            return value
        import torch

        array, name = np.asarray(value), value.dtype.name
        if name in dtypes.AS_BITS and not hasattr(torch, name):  # torch 2.4 lacks float8_e8m0fnu
            tensor = torch.from_numpy(array.astype(np.float32))
        elif name in dtypes.AS_BITS:
            tensor = torch.from_numpy(array.view(dtypes.stored(name))).view(getattr(torch, name))
        else:
            tensor = torch.from_numpy(array)
        return tensor if self.device is None else tensor.to(self.device)

    def source(self, source: Source) -> Source:
        """The source to read for results of this form."""
        return stored.for_tensors(source) if self.tensors else source

    def rows(self, block: np.ndarray) -> Any:
        """Several rows of a field: a list if they are ragged or strings."""
        return list(map(self, block)) if block.dtype == object else self(block)


NUMPY = Output()
