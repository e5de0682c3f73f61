"""What `predict` does to one batch, and what it records of that."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from spillcache._base import checks
from spillcache._base.errors import SchemaError, UnsuitableError
from spillcache._base.tensors import is_tensor
from spillcache._batch import containers, structure
from spillcache._batch.options import Field, Rules
from spillcache._predict.loading import randomness
from spillcache._predict.loading.batches import Key, copied, pick
from spillcache._predict.model.devices import Device, device_of, to_device
from spillcache._predict.model.modules import Modules, Step
from spillcache._predict.model.weights import unwrapped, without_collectives
from spillcache._store.format import tree

_MODES = ("eval", "dropout", "keep")
_STORAGE_ONLY = ("chunks", "compression")  # options of a Field that do not change what is read


class Job:
    """A model with the arguments of `predict` that say how to call it, and which outputs to store."""

    def __init__(
        self,
        model: object,
        step: Step | None,
        inputs: Iterable[str] | None,
        keep: Iterable[str] | Mapping[str, Key],
        device: Device | None,
        model_mode: str,
        rules: Rules,
    ) -> None:
        self._mode = checks.one_of("model_mode", model_mode, _MODES)
        name, called = ("model", model) if step is None else ("step", step)
        if not callable(called):
            raise TypeError(f"{name} must be callable, got {called!r:.100}")
        self._inputs = None if inputs is None else _listed(inputs)
        self.kept = dict(keep) if isinstance(keep, Mapping) else {key: key for key in _listed(keep)}
        self._rules = rules
        self._model = without_collectives(model) if step is None else model
        self._step = step or _default_step(model, self._inputs)
        self._device = device_of(model) if device is None else device
        self._chosen_device = device
        self.draws: bool | None = None  # whether it takes random numbers, once its first call has shown that
        self.modules = Modules(self._model, model_mode)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"modules": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        """On a worker, where a device's name means that machine's device."""
        vars(self).update(state)
        self.modules = Modules(self._model, self._mode)
        if self._chosen_device is not None and self.modules.given is not None:
            self.modules.given.to(self._chosen_device)

    def __call__(self, batch: object) -> object:
        """The tree to store for a batch."""
        extras = {name: copied(pick(batch, key, "keep")) for name, key in self.kept.items()}
        before = randomness.state() if self.draws is None else None
        outputs = self.modules.call(self._step, self._model, to_device(batch, self._device))
        if before is not None:
            self.draws = before != randomness.state()
        return _with_kept(outputs, extras)

    def selection(self) -> dict[str, object]:
        """The options of a cache that choose and shape its fields."""
        rules = self._rules
        keys = None if rules.keys is None else [*rules.keys, *self.kept]
        return {"keys": keys, "exclude": rules.exclude, "fields": rules.fields}

    def options(self, index: object) -> dict[str, object]:
        """Those that change what is stored, as JSON."""
        rules, default = self._rules, vars(Field())
        fields = {
            path: changed
            for path, field in rules.fields.items()
            if (
                changed := {
                    k: v for k, v in vars(field).items() if k not in _STORAGE_ONLY and v != default[k]
                }
            )
        }
        keep = {str(name): key for name, key in self.kept.items()}
        options = {
            "inputs": self._inputs,
            "keep": keep,
            "index": index,
            "model_mode": self._mode,
            "fields": fields,
        }
        options |= {"keys": rules.keys and sorted(rules.keys), "exclude": sorted(rules.exclude)}
        given = {name: value for name, value in options.items() if value or value == 0}
        return dict(checks.plain_json("inputs, keep and index", given))


def _default_step(model: Any, inputs: Sequence[Key] | None) -> Step:
    inner = unwrapped(model)
    try:
        parameters = list(inspect.signature(getattr(inner, "forward", inner)).parameters.values())
    except ValueError:  # a built-in, or a traced module
        parameters = []
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if schema := getattr(getattr(inner, "forward", None), "schema", None):  # TorchScript's signature
        named |= {argument.name for argument in schema.arguments[1:]}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def step(model: Callable[..., object], batch: Any) -> object:
        if inputs is not None:
            chosen: dict[Any, object] = {key: pick(batch, key, "inputs") for key in inputs}
            return model(*chosen.values()) if structure.is_sequence(batch) else model(**chosen)
        if not isinstance(batch, Mapping):
            return model(batch[0] if structure.is_sequence(batch) else batch)
        chosen = {key: v for key, v in batch.items() if key in named or (takes_any and is_tensor(v))}
        if not chosen:
            raise ValueError(
                f"the model takes {checks.listed(sorted(named))}, and the batch has "
                f"{checks.listed(batch.keys())}. Name the keys with inputs=, or call the model yourself in "
                "step=."
            )
        return model(**chosen)

    return step


def _listed(keys: Key | Iterable[Key]) -> list[Key]:
    return [keys] if isinstance(keys, str | int) else list(keys)


def _with_kept(outputs: object, extras: dict[Key, object]) -> object:
    """The outputs, at the paths that they would have alone, and the extras beside them."""
    if not extras:
        return outputs
    try:
        members = containers.contents(outputs)
    except UnsuitableError:
        return outputs  # for `append` to refuse, with the fix
    if members is None and isinstance(outputs, tuple) and not structure.is_packed(outputs):
        members = {str(at): value for at, value in enumerate(outputs)}
    merged = {tree.BARE[0]: outputs} if members is None else dict(members.items())
    if shared := {str(key) for key in merged} & {str(name) for name in extras}:
        name = min(shared)
        raise SchemaError(
            f"field {name!r}: expected it in the outputs or in keep=, got it in both. "
            f"Rename the kept one: keep={{'input_{name}': ...}}."
        )
    both = _Outputs([*merged.items(), *extras.items()])
    vars(both).update(containers.attachments(outputs, merged) if members is not None else {})
    return both


class _Outputs(dict[object, object]):
    """A dict that can carry attributes."""
