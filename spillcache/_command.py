"""The `spillcache` command."""

import argparse
import contextlib
import io
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import spillcache
from spillcache import _kernel
from spillcache._base import progress
from spillcache._cache.merge import merge_reporting
from spillcache._cache.verify import verify_reporting
from spillcache._format.codec import COMPRESSIONS
from spillcache._storage.store import is_url
from spillcache._views import display
from spillcache._views.cache_view import subset_of, table_of

_OK, _DAMAGED, _MISTAKE, _UNFINISHED, _INTERRUPTED = 0, 1, 2, 3, 130
_STATUS_OF: dict[type, int] = {
    spillcache.CorruptCacheError: _DAMAGED,
    spillcache.IncompleteCacheError: _UNFINISHED,
}
_EXIT_CODES = """exit status:
  0  all is well
  1  the cache is damaged
  2  a wrong argument, no cache at the path, or a failed read or write
  3  the cache is unfinished"""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a merge cleans up after itself
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows is not UTF-8
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status: int = arguments.run(arguments)
        try:
            print(printed.getvalue(), end="", flush=True)
        except BrokenPipeError:  # the reader, such as `head`, has had enough; the verdict stands
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (spillcache.SpillCacheError, OSError, ValueError, ImportError, MemoryError) as error:
        print(f"spillcache: {' '.join(str(error).split())}", file=sys.stderr)
        return _STATUS_OF.get(type(error), _MISTAKE)


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"epilog": _EXIT_CODES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("spillcache", description="Inspect, check and merge caches.", **style)
    parser.add_argument("--version", action="version", version=f"{spillcache.__version__} ({_kernel.STATUS})")
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", **style)
        added.set_defaults(run=run)
        added.add_argument("--json", action="store_true", help="print the result as JSON")
        added.add_argument(
            "-o",
            "--storage-option",
            action="append",
            default=[],
            type=_option,
            metavar="KEY=VALUE",
            help="an option for URLs, such as region=eu-west-1; may be repeated",
        )
        return added

    where = "a folder, or an s3://, gs:// or az:// URL"
    command("info", _info, "show a cache's fields, sizes and state").add_argument("path", help=where)
    command("verify", _verify, "read every chunk, and list any damage").add_argument("path", help=where)
    merge = command("merge", _merge, "stream caches into a new one, in reading order")
    merge.add_argument("sources", nargs="+", metavar="source", help=where)
    merge.add_argument("dest", help="a new folder, or an empty URL")
    merge.add_argument(
        "--budget-gb", type=float, default=1.0, metavar="GB", help="the memory to use (default: 1)"
    )
    merge.add_argument("--compression", choices=COMPRESSIONS, default="fast", help="(default: fast)")
    return parser


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return key, json.loads(value) if value.startswith("{") else value
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"the value of {key} starts like JSON, but is not: {error}"
        ) from None


def _info(arguments: argparse.Namespace) -> int:
    view = spillcache.open(arguments.path, partial=True, storage_options=dict(arguments.storage_option))
    _show(view, arguments.json)
    return _OK if view.complete else _UNFINISHED


def _verify(arguments: argparse.Namespace) -> int:
    options = dict(arguments.storage_option)
    with progress.bar("verifying") as report:
        problems = verify_reporting(arguments.path, options, report)
    shortfall = None
    if not problems:
        view = spillcache.open(arguments.path, partial=True, storage_options=options)
        shortfall = subset_of(view).snapshot.shortfall()
    if arguments.json:
        print(json.dumps({"path": arguments.path, "problems": problems, "unfinished": shortfall}, indent=2))
    elif problems:
        print(*problems, f"{len(problems):,} problem{'s' * (len(problems) > 1)}", sep="\n")
    else:
        print(f"{arguments.path} is intact" + (f", but unfinished: {shortfall}" if shortfall else ""))
    return _DAMAGED if problems else _UNFINISHED if shortfall else _OK


def _merge(arguments: argparse.Namespace) -> int:
    options = dict(arguments.storage_option)
    if options and not any(map(is_url, [*arguments.sources, arguments.dest])):
        raise ValueError("--storage-option is for URLs, and all the paths are local")
    with progress.bar("merging") as report:
        view = merge_reporting(
            arguments.sources, arguments.dest, arguments.budget_gb, arguments.compression, options, report
        )
    _show(view, arguments.json)
    return _OK


def _show(view: spillcache.CacheView, as_json: bool) -> None:
    snapshot, description = subset_of(view).snapshot, display.of_table(table_of(view))
    if not as_json:
        print(display.text(description, most=None))
        return
    shown = ("dtype", "shape", "per", "optional", "nbytes", "disk_nbytes")
    facts = {
        "path": snapshot.root,
        "complete": view.complete,
        "unfinished": snapshot.shortfall(),
        "num_samples": view.num_samples,
        "num_batches": view.num_batches,
        "indexed": snapshot.indexed,
        "ranks": [commit.rank for commit in snapshot.commits],
        "fingerprint": next((c.fingerprint for c in snapshot.commits if c.fingerprint is not None), None),
        "attrs": view.attrs,
        "fields": {field["path"]: {key: field[key] for key in shown} for field in description.fields},
    }
    print(json.dumps(facts, indent=2))
