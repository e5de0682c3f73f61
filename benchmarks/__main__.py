"""The command: runs parts, prints their tables and verdicts, saves them, and puts them in the docs.

A suite is a module with `PARTS`, a dict from a name to a function that takes a `Run` and gives a `Table`.
To add one, list it in `SUITES`. `publish.py` says how a page shows a part.
"""

import argparse
import importlib
import os
import sys
import time
import traceback
from collections.abc import Container
from pathlib import Path

if sys.argv[1:2] == ["gpu"]:  # it runs where the packages that the other suites import are missing
    from benchmarks import gpu

    sys.exit(gpu.main(sys.argv[2:]))

from benchmarks import data, publish, results
from benchmarks.harness import Run

SUITES = [
    "store.storage",
    "batch.loop",
    "store.commits",
    "store.size",
    "store.scaling",
    "batch.ragged",
    "lazy.reading",
    "lazy.analysis",
    "lazy.functions",
    "store.ranks",
    "store.cluster",
    "cache.keeping",
    "cache.names",
    "view.looking",
    "view.reading",
    "view.training",
    "predict.adapters",
    "predict.predicting",
]
PARTS = {
    f"{suite.rpartition('.')[2]}:{name}": part
    for suite in SUITES
    for name, part in importlib.import_module(f"benchmarks.{suite}").PARTS.items()
}
GB, REPEATS = 2.0, 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", epilog=f"parts: {', '.join(PARTS)}. See also: gpu --help"
    )
    option = parser.add_argument
    option(
        "suites",
        nargs="*",
        metavar="suite",
        help="a suite, a part such as loop:small, or all (default: the parts that the docs show)",
    )
    option("--gb", type=float, default=GB, help="data per run; some parts use a multiple (default: 2)")
    option("--repeats", type=int, default=REPEATS, help="runs of each contender (default: 3)")
    option("--device", default="cpu", help="where the loop suite's models run, such as cuda")
    option("--only", action="append", default=[], metavar="GLOB", help="contenders to run; may be repeated")
    option("--dir", help="a folder on the disk to measure (default: the temporary folder)")
    option(
        "--json",
        type=Path,
        help="results to update, keeping the parts that are not run (default: benchmarks/results.json and "
        "the docs, which are left alone by a run that is smaller, uses --only or is not on the CPU)",
    )
    option("--report", action="store_true", help="run nothing: print the saved results and their verdicts")
    option("--publish", action="store_true", help="run nothing: put the saved results in the docs")
    return parser


def _measure(names: list[str], run: Run, path: Path | None, kept: Container[str]) -> list[str]:
    """Runs the parts, saving those that are `kept` after each, and returns those that failed."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    data.prepare()
    facts = results.machine(run)
    print(results.circumstances(facts, run.repeats), flush=True)
    saved, tables, failed = results.load(path) if path else {}, [], []
    for name in names:
        began = time.perf_counter()
        saved.pop(name, None)  # an older result must not stand in for one that fails
        try:
            table = PARTS[name](run)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        else:
            if table.samples:
                print(table.markdown(), flush=True)
                tables.append(table)
                saved[name] = results.entry(table, run, time.perf_counter() - began, facts)
        if path:
            results.save(path, {name: saved[name] for name in PARTS if name in saved and name in kept})
    print(results.summary(tables))
    print(f"Saved in {path}." if path else "Not saved: pass --json FILE to keep such a run.", file=sys.stderr)
    return failed


def _has_device(device: str) -> bool:
    import torch

    return device.startswith("cuda") and torch.cuda.is_available()


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    shown = publish.parts()
    names = [name for name in PARTS if {name, name.split(":")[0], "all"} & set(args.suites)]
    if unknown := set(args.suites) - {"all", *names, *(name.split(":")[0] for name in names)}:
        parser.error(f"no suite named {min(unknown)}; the parts are {', '.join(PARTS)}")

    if args.report or args.publish:
        saved = results.load(path := args.json or results.PUBLISHED)
        if not saved:
            parser.error(f"{path} has no results: run the benchmarks first")
        if args.report:
            print(results.markdown({name: saved[name] for name in names or saved if name in saved}), end="")
        if args.publish:
            publish.rewrite(results.load(results.PUBLISHED))
        return

    if not args.gb > 0 or args.repeats < 1:
        parser.error("--gb and --repeats must be positive")
    if args.device != "cpu" and not _has_device(args.device):
        parser.error(f"--device must be cpu, or a CUDA device that this machine has; got {args.device}")
    run = Run(args.gb, args.repeats, args.device, args.only, args.dir)
    full = run.gb >= GB and run.repeats >= REPEATS and run.device == "cpu" and not run.only
    publishing = full and not args.json
    names = names or [name for name in PARTS if name in shown]
    failed = _measure(
        names, run, results.PUBLISHED if publishing else args.json, shown if publishing else PARTS
    )
    if publishing:
        publish.rewrite(results.load(results.PUBLISHED))
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
