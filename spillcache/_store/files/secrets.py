"""`StorageOptions`, whose secrets reach the processes that work for this one, and no file or message."""

import hashlib
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

# Any other option may be a credential, or hold one.
_HARMLESS = (
    "account_name",
    "allow_http",
    "conditional_put",
    "connect_timeout",
    "endpoint",
    "endpoint_url",
    "region",
    "request_payer",
    "retry_config",
    "skip_signature",
    "timeout",
    "use_emulator",
    "virtual_hosted_style_request",
)
_NESTED = ("config", "client_options")
_PICKLERS = ("cloudpickle.", "joblib.externals.cloudpickle.", "pickle.", __name__)
# These pickle only to send to a worker. Whatever else pickles may be writing a checkpoint.
_CARRIERS = (
    "dask.",
    "distributed.",
    "joblib.externals.loky.",
    "multiprocessing.",
    "spillcache._base.cluster.",
    "spillcache._store.files.relay.",
)
_SALT = os.urandom(16)
_kept: dict[str, dict[str, Any]] = {}  # by token, so that a pickle is whole again in the process that made it


class StorageOptions:
    def __init__(self, values: Mapping[str, Any], withheld: str | None = None) -> None:
        """`withheld` is the token of the options that `values` are the harmless part of."""
        self.values = dict(_kept.get(withheld or "", values))
        self.withheld = None if withheld in _kept else withheld

    def __reduce__(self) -> tuple[object, ...]:
        harmless = _harmless(self.values)
        if harmless == self.values or _pickled_by().startswith(_CARRIERS):
            return StorageOptions, (self.values, self.withheld)
        token = hashlib.blake2b(repr(self.values).encode(), key=_SALT, digest_size=16).hexdigest()
        _kept[token] = self.values
        return StorageOptions, (harmless, token)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorageOptions) and vars(self) == vars(other)

    def hide(self, message: str) -> str:
        secrets = set(_strings(self.values)) - set(_strings(_harmless(self.values)))
        for secret in sorted(secrets, key=len, reverse=True):
            message = message.replace(secret, "***") if len(secret) > 4 else message
        return message


def _harmless(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _harmless(value) if key in _NESTED else value
        for key, value in values.items()
        if (key in _NESTED and isinstance(value, Mapping))
        or (key.lower().endswith(_HARMLESS) and not {"@", "?"} & set(str(value)))
    }


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for inner in value.values() if isinstance(value, Mapping) else ():
        yield from _strings(inner)


def _pickled_by() -> str:
    modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((module for module in modules if not module.startswith(_PICKLERS)), "")
