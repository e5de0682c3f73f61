"""What `info --parts` says of each part."""

import datetime
from typing import Any

from spillcache._base import printing
from spillcache._store.files.store import Store
from spillcache._store.format.record import Commit
from spillcache._store.read import catalog
from spillcache._store.write import deleting

_HEADINGS = (
    "part",
    "state",
    "samples",
    "forgotten",
    "samples/s",
    "uncounted",
    "started",
    "last batch",
    "versions",
)


def facts(store: Store, commits: list[Commit]) -> list[dict[str, Any]]:
    def of(commit: Commit) -> dict[str, Any]:
        started, updated, seconds, versions = commit.activity
        stopped = "sealed" if commit.sealed else "paused" if commit.paused else "open"
        return {
            "part": commit.slot,
            "rank": commit.rank,
            "state": "closed" if commit.closed else stopped,
            "num_samples": commit.num_kept,
            "forgotten_samples": commit.num_samples - commit.num_kept,
            "samples_per_s": commit.num_samples / seconds if seconds else None,
            "uncounted_nbytes": sum(deleting.uncounted(store, commit).values()),
            "started": _time(started),
            "updated": _time(updated),
            "versions": versions or {},
        }

    return list(catalog.in_parallel(store, of, commits))


def text(parts: list[dict[str, Any]]) -> str:
    rows = [
        (
            part["part"][:12],
            part["state"],
            f"{part['num_samples']:,}",
            f"{part['forgotten_samples']:,}" * bool(part["forgotten_samples"]),
            "" if part["samples_per_s"] is None else f"{part['samples_per_s']:,.1f}",
            printing.size(part["uncounted_nbytes"]) * bool(part["uncounted_nbytes"]),
            part["started"] or "",
            part["updated"] or "",
            printing.printable(", ".join(map(" ".join, part["versions"].items()))),
        )
        for part in parts
    ]
    return "\n".join(printing.text_table([_HEADINGS, *rows], range(2, 6)))


def _time(seconds: float) -> str | None:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}" if seconds else None
