"""The public names and signatures, as text. After a deliberate change: python -m tests.project.public"""

import dataclasses
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path

import spillcache

CORE = ["spillcache"]
INTEGRATIONS = ["spillcache.compat"]
INTEGRATIONS += [f"spillcache.integrations.{name}" for name in ("catalyst", "lightning", "transformers")]
# No caller depends on these, and Python adds some of them itself, differently in each release.
_UNPINNED = re.compile(r"__(init|post_init|repr|str|setattr|delattr|replace|annotate_func)__")
_MADE_BY_THE_LIBRARY = ("CacheView", "LazyArray", "RaggedArray", "Stats")


def pinned_file(module):
    return Path(__file__).with_name("pinned") / f"{module}.txt"


def describe(module_name):
    module = importlib.import_module(module_name)
    lines = []
    for name in sorted(module.__all__):
        value = getattr(module, name)
        if inspect.isclass(value):
            lines += _class(name, value)
        else:
            lines.append(name + (_signature(value) if callable(value) else ""))
    if module is spillcache:  # users meet this class, though they never name it
        lines += _class("Stats", typing.get_type_hints(spillcache.SpillCache.stats)["return"])
    return "\n".join(lines) + "\n"


def _class(name, cls):
    """Members that come from another library's base class are that library's to pin."""
    own = [base for base in cls.__mro__ if _is_own(base)]
    bases = ", ".join(_bases(cls))
    members = {key: value for base in reversed(own) for key, value in vars(base).items()}
    if dataclasses.is_dataclass(cls):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(cls))
    lines = [f"class {name}({bases})" if bases else f"class {name}"]
    if "__init__" in members and name not in _MADE_BY_THE_LIBRARY:
        lines.append(f"    __init__{_signature(members['__init__'])}")
    for key, value in sorted(members.items()):
        is_method = inspect.isroutine(value) and not isinstance(value, functools.cached_property)
        if not key.startswith("_"):
            lines.append(f"    {key}{_signature(getattr(cls, key)) if is_method else ''}")
        elif key.endswith("__") and is_method and not _UNPINNED.fullmatch(key):
            lines.append(f"    {key}")
    return lines


def _is_own(cls):
    return cls.__module__.partition(".")[0] == "spillcache"


def _bases(cls):
    """The nearest bases that a user can name."""
    for base in cls.__bases__:
        if _is_own(base) and base.__name__ not in spillcache.__all__:
            yield from _bases(base)
        elif base not in (object, typing.Generic):
            yield base.__name__


def _signature(function):
    """Without annotations, whose text differs between releases of Python and NumPy."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(plain)))


if __name__ == "__main__":
    for module in CORE + INTEGRATIONS:
        pinned_file(module).write_text(describe(module))
