"""The structure of a batch, without its data.

A tree is a dict or a tuple of trees, the path of a field, or `None`.
"""

import collections
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

Key = str | int
Keys = tuple[Key, ...]
Tree = dict[Key, "Tree"] | tuple["Tree", ...] | str | None
BARE: Keys = ("output",)

MAX_DEPTH = 32
MAX_FIELDS = 10_000
MAX_PATH_CHARS = 1024


class MismatchError(Exception):
    """Two trees have different kinds of node at one place. The arguments are its keys and the two nodes."""


def field_path(keys: Keys) -> str:
    return "/".join(map(str, keys))


def overlap(paths: Iterable[str], others: Iterable[str]) -> tuple[str, str] | None:
    """One of `paths`, and an earlier one or one of `others`, that are equal or lie one beneath the other."""
    fields: set[str] = set()
    beneath: dict[str, str] = {}
    for new, path in (*((False, path) for path in others), *((True, path) for path in paths)):
        lineage = list(itertools.accumulate(path.split("/"), "{}/{}".format))
        if new and (other := next((p for p in lineage if p in fields), beneath.get(path))) is not None:
            return path, other
        fields.add(path)
        beneath |= dict.fromkeys(lineage, path)
    return None


def children(tree: Tree) -> Iterator[tuple[Key, Tree]]:
    if isinstance(tree, dict):
        yield from tree.items()
    elif isinstance(tree, tuple):
        yield from enumerate(tree)


def child(tree: Tree, key: Key) -> Tree:
    if isinstance(tree, dict):
        return tree.get(key)
    return tree[key] if isinstance(tree, tuple) and isinstance(key, int) and 0 <= key < len(tree) else None


def leaves(tree: Tree, keys: Keys = ()) -> Iterator[tuple[Keys, str]]:
    if isinstance(tree, str):
        yield keys or BARE, tree
    for key, node in children(tree):
        yield from leaves(node, (*keys, key))


def build(tree: Tree, value: Callable[[str], Any]) -> Any:
    """The tree with each field's value in its place."""
    if isinstance(tree, dict):
        return {key: build(node, value) for key, node in tree.items()}
    if isinstance(tree, tuple):
        return tuple(build(node, value) for node in tree)
    return None if tree is None else value(tree)


def prune(tree: Tree, keep: Container[str], *, nones: bool = True) -> Tree:
    """The tree with only these fields. A tuple keeps its positions; a dict keeps its `None`s if asked."""
    if isinstance(tree, str):
        return tree if tree in keep else None
    pruned = {key: prune(node, keep, nones=nones) for key, node in children(tree)}
    if isinstance(tree, tuple):
        return tuple(pruned.values())
    if isinstance(tree, dict):
        return {
            key: node for key, node in pruned.items() if any(leaves(node)) or (nones and node == tree[key])
        }
    return None


def union(old: Tree, new: Tree, keys: Keys = ()) -> Tree:
    """A tree with the fields of both. `None` and an empty tuple give way to anything."""
    if new is None or old == new or (new == () and old is not None):
        return old
    if old is None or old == ():
        return new
    if isinstance(old, dict) and isinstance(new, dict):
        spelling = {str(key): key for key in old}  # 1 and "1" are one path
        new = {spelling.get(str(key), key): node for key, node in new.items()}
        return {key: union(old.get(key), new.get(key), (*keys, key)) for key in old | new}
    if isinstance(old, tuple) and isinstance(new, tuple):
        count = max(len(old), len(new))
        return tuple(union(child(old, at), child(new, at), (*keys, at)) for at in range(count))
    raise MismatchError(keys, old, new)


def grafted(tree: Tree, *fields: Keys) -> Tree:
    """The tree with a field at each of these keys in turn, in place of whatever is there."""
    root: Tree = {BARE[0]: tree} if isinstance(tree, str) and fields else tree
    return _grafted(root, fields, 0)


def _grafted(node: Tree, fields: Sequence[Keys], depth: int) -> Tree:
    if here := [at for at, keys in enumerate(fields) if len(keys) == depth]:
        node, fields = field_path(fields[here[-1]]), fields[here[-1] + 1 :]
    if not fields:
        return node
    if isinstance(node, str):
        path = field_path(fields[0])
        raise ValueError(f"{path!r} would lie beneath the field {node!r}. Choose another name.")
    found, below = dict(children(node)), collections.defaultdict(list)
    spelling = {str(key): key for key in found}  # 1 and "1" are one path
    for keys in fields:
        below[spelling.setdefault(str(keys[depth]), keys[depth])].append(keys)
    grown = found | {key: _grafted(found.get(key), own, depth + 1) for key, own in below.items()}
    return tuple(grown.values()) if isinstance(node, tuple) and len(grown) == len(found) else grown


def to_json(tree: Tree) -> Any:
    if isinstance(tree, dict):
        return {"map": [[key, to_json(node)] for key, node in tree.items()]}
    if isinstance(tree, tuple):
        return {"tuple": [to_json(node) for node in tree]}
    return None if tree is None else "field"


def from_json(data: Any, keys: Keys = ()) -> Tree:
    """Raises `ValueError` for anything that `to_json` could not have made."""
    if len(keys) <= MAX_DEPTH:
        match data:
            case None:
                return None
            case "field":
                return field_path(keys or BARE)
            case {"tuple": list(nodes)}:
                return tuple(from_json(node, (*keys, at)) for at, node in enumerate(nodes))
            case {"map": list(pairs)} if all(type(key) in (str, int) for key, _ in pairs):
                return {key: from_json(node, (*keys, key)) for key, node in pairs}
    raise ValueError(f"the tree is malformed or too deep at {field_path(keys)!r}")
