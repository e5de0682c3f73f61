"""The names and signatures that the reference documents, beside those that the code has."""

import ast
import builtins
import inspect
import re

from tests.support import ROOT

REFERENCE = ROOT / "docs" / "api.md"
TEXT = REFERENCE.read_text(encoding="utf-8")
_CALL = re.compile(r"(?<![\w.])(\w+)\(((?:[^()]|\([^()]*\))*)\)")
_TABLE = re.compile(r"^\| (?:member|function|error) \|.*\n\|[-|]+\n((?:\|.*\n)+)", re.MULTILINE)


def sections():
    """The text under each heading."""
    _, *parts = re.split(r"^#+ (.*)\n", TEXT, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def documented(section):
    """Each name in a section's blocks and tables of members, with its parameters if they are given."""
    for block in re.findall(r"^```text\n(.*?)^```", section, re.MULTILINE | re.DOTALL):
        yield from _CALL.findall(block)
    for row in "".join(_TABLE.findall(section)).splitlines():
        for code in re.findall(r"`([^`]+)`", row.split(" | ")[0]):
            if (call := _CALL.fullmatch(code)) and (
                call[1] == "open" or not hasattr(builtins, call[1]) or "=" in code
            ):
                yield call.groups()
            elif code.isidentifier() and code != "with":
                yield code, None


def differences(section, owners):
    """Where a section is wrong about the members of these modules or classes."""
    for name, parameters in documented(section):
        found = [getattr(owner, name) for owner in owners if hasattr(owner, name)]
        if not found:
            yield f"{name} is documented, and does not exist"
        elif parameters is not None and _normal(parameters) not in map(_parameters, found):
            yield f"{name}({_normal(parameters)}) is documented, and the code has ({_parameters(found[0])})"


def undocumented(names):
    return [name for name in names if name[0] != "_" and not re.search(rf"\b{name}\b", TEXT)]


def _normal(parameters):
    return ast.unparse(ast.parse(f"lambda {' '.join(parameters.split())}: 0", mode="eval").body.args)


def _parameters(function):
    given = inspect.signature(function).parameters.values()
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in given if p.name != "self"])
    return _normal(str(plain)[1:-1])
