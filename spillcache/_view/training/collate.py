"""Samples stacked into a batch of tensors."""

from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from spillcache._base import checks, globs
from spillcache._lazy.array.output import Output
from spillcache._lazy.ragged.objects import shapes_of
from spillcache._store.format import tree
from spillcache._store.format.tree import Key, Keys, Tree
from spillcache._view.fields.table import Table
from spillcache._view.training import padding
from spillcache._view.training.padding import Column, Form

if TYPE_CHECKING:
    import torch


class Collate:
    """A `collate_fn` for `view.samples`. It holds the view's structure, and none of its data.

    It goes by the samples that it is given, so a key may be added to them, changed or removed.
    """

    def __init__(
        self,
        table: Table,
        device: "torch.device | str | int | None",
        pad: Mapping[str, complex] | None,
        masks: Mapping[str, str] | None,
    ) -> None:
        self._pad = _mapping("pad", pad, "{'input_ids': 50256}", int | float | complex | np.number) or {}
        self._masks = _mapping("masks", masks, "{'attention_mask': 'input_ids'}", str)
        self._tree, self._output = table.sample_tree, Output(True, device)
        self._forms = {
            path: padding.form_of(self._output.source(table.source(path))) for path in table.per_sample
        }

    def __call__(self, samples: Sequence[Any]) -> Any:
        if not len(samples):
            raise ValueError("collate needs at least one sample, got none")
        columns: dict[str, Column] = {}
        shown = self._split(samples, (), columns)
        forms, rows = {}, []
        for path, values in columns.items():
            forms[path], column = padding.fit(path, values, self._forms.get(path))
            rows.append(column)
        assembly = self._assembly(shown, forms)
        return assembly.build(assembly.arrays(rows))

    def for_view(self) -> "Assembly":
        """What makes a batch of the view's own fields, as they are read."""
        return self._assembly(self._tree, self._forms)

    def _assembly(self, shown: Tree, forms: Mapping[str, Form]) -> "Assembly":
        known = {*self._forms, *forms}  # the Trainer removes the fields that a model does not take
        for pattern in self._pad:
            if not any(globs.selects(pattern, path) for path in known):
                raise KeyError(f"pad has {pattern!r}, which matches none of {checks.listed(sorted(known))}")
        fills = {path: padding.fill(path, form, self._pad) for path, form in forms.items() if form.padded}
        masks: dict[str, str] = {}
        if self._masks is None:
            bare = isinstance(shown, str) and fills  # its mask needs a mapping to lie in
            shown = _with_masks({tree.BARE[0]: shown} if bare else shown, (), fills, masks)
        for name, path in (self._masks or {}).items():
            if path not in forms or forms[path].dtype.kind == "O":
                numbers = [path for path, form in forms.items() if form.dtype.kind != "O"]
                raise KeyError(f"the mask {name!r} needs one of {checks.listed(numbers)}, got {path!r}")
            if tree.overlap([name], forms):
                raise ValueError(f"the mask {name!r} has the name of a field. Choose another, or other keys.")
            shown, masks[name] = tree.grafted(shown, tuple(name.split("/"))), path
        return Assembly(shown, forms, fills, masks, self._output)

    def _split(self, nodes: Sequence[Any], keys: Keys, columns: dict[str, Column]) -> Tree:
        """The tree that the samples share. Each leaf's values go into `columns`."""
        path = tree.field_path(keys or tree.BARE)
        first = next((node for node in nodes if node is not None), None)
        if first is None and path not in self._forms:
            return None
        if not isinstance(first, Mapping | tuple) or (isinstance(first, tuple) and path in self._forms):
            columns[path] = nodes
            return path
        own = _keys_of(first)
        if odd := [at for at, node in enumerate(nodes) if set(_keys_of(node)) != set(own)]:
            raise ValueError(
                f"collate needs samples with the same keys{f' under {path!r}' if keys else ''}: expected "
                f"{checks.listed(own)}, and sample {odd[0]} has {checks.listed(_keys_of(nodes[odd[0]]))}. "
                "Use None for a missing value."
            )
        found = {key: self._split([node[key] for node in nodes], (*keys, key), columns) for key in own}
        return tuple(found.values()) if isinstance(first, tuple) else found


class Assembly:
    """Makes a batch from a column for each of the `forms`, in their order. `masks` gives each one's field."""

    def __init__(
        self,
        shown: Tree,
        forms: Mapping[str, Form],
        fills: Mapping[str, np.ndarray],
        masks: Mapping[str, str],
        output: Output,
    ) -> None:
        self._tree, self._forms, self._fills, self._output = shown, forms, fills, output
        self._masks_of: dict[str, list[str]] = {}
        for name, path in masks.items():
            self._masks_of.setdefault(path, []).append(name)

    def arrays(self, columns: list[np.ndarray]) -> dict[str, np.ndarray]:
        """The fields, padded, and their masks. It empties `columns`, so that rows go once they are padded."""
        found = {}
        for path, form in self._forms.items():
            found[path] = rows = columns.pop(0)
            masks = self._masks_of.get(path, ())
            if form.padded:
                shapes = shapes_of(rows, form.ndim)
                found |= {name: padding.mask(path, shapes, form) for name in masks}
                found[path] = padding.padded(path, rows, shapes, form, self._fills[path])
            else:
                found |= {name: np.ones(rows.shape[: 1 + form.mask_ndim], bool) for name in masks}
        return found

    def build(self, arrays: Mapping[str, np.ndarray]) -> Any:
        def value(path: str) -> Any:
            return list(arrays[path]) if arrays[path].dtype.kind == "O" else self._output(arrays[path])

        return tree.build(self._tree, value)


def _with_masks(node: Tree, keys: Keys, padded: Container[str], masks: dict[str, str]) -> Tree:
    """The tree with `<key>_mask` after each padded field. A tuple that has one becomes a dict."""
    if node is None or isinstance(node, str):
        return node
    found: dict[Key, Tree] = {}
    for key, child in tree.children(node):
        found[key] = _with_masks(child, (*keys, key), padded, masks)
        if isinstance(child, str) and child in padded:
            if tree.child(node, name := f"{key}_mask") is not None:
                raise ValueError(
                    f"the ragged field {child!r} gets the mask {name!r}, and another field has that name. "
                    "Name the masks that you want, as in masks={'attention_mask': 'input_ids'}, or masks={}."
                )
            found[name] = path = tree.field_path((*keys, name))
            masks[path] = child
    return tuple(found.values()) if isinstance(node, tuple) and len(found) == len(node) else found


def _keys_of(node: object) -> list[Key]:
    return (
        list(node) if isinstance(node, Mapping) else list(range(len(node))) if isinstance(node, tuple) else []
    )


def _mapping(name: str, given: Mapping[str, Any] | None, example: str, kind: Any) -> dict[str, Any] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(isinstance(value, kind) for value in given.values()):
        raise TypeError(f"{name} must be a dict such as {example}, got {given!r:.100}")
    return dict(zip(globs.patterns(name, list(given)), given.values(), strict=True))
