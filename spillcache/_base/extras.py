"""Imports of optional packages."""

import importlib
from types import ModuleType

_NOTES = {"catalyst": '. Only an older pip accepts Catalyst: first run pip install "pip<24.1"'}


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, which could not be imported ({error}). "
            f"Install the '{extra}' extra: spillcache[{extra}]{_NOTES.get(extra, '')}",
            name=module,
        ) from error
