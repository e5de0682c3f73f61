"""The commands' arguments and help."""

import argparse
import json
import re
from typing import Any, NoReturn

import spillcache
from spillcache._base import kernel
from spillcache._base.budget import VIEW_GB
from spillcache._command import commands
from spillcache._store.format.codec import COMPRESSIONS

_EXIT_CODES = """exit status:
  0  all is well
  1  the cache is damaged
  2  a wrong argument, no cache at the path, or a failed read or write
  3  the cache is unfinished
  4  diff found a difference"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A stray argument may be a secret that lacked its -o, or came before the command."""
        super().error(
            re.sub(r"(unrecognized arguments|invalid choice): .*", r"\1 (see --help)", message, flags=re.S)
        )


def parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"epilog": _EXIT_CODES, "formatter_class": argparse.RawDescriptionHelpFormatter}
    top = _Parser(
        "spillcache", description="Inspect, check, repair, merge, compare and export caches.", **style
    )
    top.add_argument("--version", action="version", version=f"{spillcache.__version__} ({kernel.STATUS})")
    choices = top.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        added = choices.add_parser(name, help=summary, description=f"{summary.capitalize()}.", **style)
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

    def budget(command: argparse.ArgumentParser, default: float) -> None:
        meaning = f"the memory to use (default: {default:g})"
        command.add_argument("--budget-gb", type=float, default=default, metavar="GB", help=meaning)

    where = "a folder, or an s3://, gs:// or az:// URL"
    keys: dict[str, Any] = {
        "nargs": "+",
        "action": "extend",
        "metavar": "PATTERN",
        "help": "only these fields",
    }

    info = command("info", commands.info, "show a cache's fields, sizes and state")
    info.add_argument("path", help=where)
    info.add_argument("--stats", action="store_true", help="read the values, and describe them")
    info.add_argument("--parts", action="store_true", help="show each writer's part")

    for name, run, summary in [
        ("verify", commands.verify, "read every chunk, and list any damage"),
        ("repair", commands.repair, "forget the samples in damaged files, and delete what dead writers left"),
        ("finish", commands.finish, "say that what is stored is all there is"),
    ]:
        command(name, run, summary).add_argument("path", help=where)

    merge = command("merge", commands.merge, "stream caches into a new one, in reading order")
    merge.add_argument("sources", nargs="+", metavar="source", help=where)
    merge.add_argument("dest", help="a new folder, or an empty URL")
    merge.add_argument("--overwrite", action="store_true", help="replace a cache that is there")
    budget(merge, 1.0)
    merge.add_argument("--compression", choices=COMPRESSIONS, default="fast", help="(default: fast)")

    diff = command("diff", commands.diff, "show where two caches differ")
    diff.add_argument("a", help=where)
    diff.add_argument("b", help=where)
    diff.add_argument("--keys", **keys)
    diff.add_argument("--rtol", type=float, default=0, help="the tolerance relative to b (default: 0)")
    diff.add_argument("--atol", type=float, default=0, help="the absolute tolerance (default: 0)")
    budget(diff, VIEW_GB)

    export = command("export", commands.export, "stream a cache into a file, in reading order")
    export.add_argument("path", help=where)
    export.add_argument("out", help="a .parquet file, or a .npy file for one field")
    export.add_argument("--keys", **keys)
    export.add_argument("--index", metavar="NAME", help="add a column with each sample's index")
    export.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    budget(export, VIEW_GB)
    return top


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError("expected KEY=VALUE, got no key, or no '='")
    try:
        return key, json.loads(value) if value.startswith("{") else value
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"the value of {key} starts like JSON, but is not: {error}"
        ) from None
