"""The command: runs suites, prints their tables as Markdown, and saves them as JSON."""

import argparse
import os
import sys
import time
import traceback
from pathlib import Path

from benchmarks import adapters, analysis, data, loop, ragged, ranks, results, scaling, size, storage
from benchmarks.harness import Run

PARTS = {
    f"{suite.__name__.removeprefix('benchmarks.')}:{name}": part
    for suite in (storage, loop, size, scaling, ragged, analysis, ranks, adapters)
    for name, part in suite.PARTS.items()
}
GB, REPEATS = 2.0, 3
CHART = Path(__file__).parents[1] / "docs/benchmark.svg"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", epilog=f"parts: {', '.join(PARTS)}")
    option = parser.add_argument
    option("suites", nargs="*", metavar="suite", help="a suite, or a part such as loop:small (default: all)")
    option("--gb", type=float, default=GB, help="data per run; some parts use a multiple (default: 2)")
    option("--repeats", type=int, default=REPEATS, help="runs of each contender (default: 3)")
    option("--device", default="cpu", help="where the loop suite's models run, such as cuda")
    option("--only", action="append", default=[], metavar="GLOB", help="contenders to run; may be repeated")
    option("--dir", help="a folder on the disk to measure (default: the temporary folder)")
    option(
        "--json",
        type=Path,
        help="results to update, keeping the parts that are not run (default: benchmarks/results.json, "
        "which is left alone by a run that is smaller, uses --only or is not on the CPU)",
    )
    option("--report", action="store_true", help="run nothing: print the saved results as Markdown")
    option(
        "--chart",
        nargs="?",
        type=Path,
        const=CHART,
        metavar="FILE",
        help="run nothing: draw the saved results (default: docs/benchmark.svg)",
    )
    return parser


def _measure(names: list[str], run: Run, path: Path | None) -> list[str]:
    """Runs the parts, saving after each, and returns those that failed."""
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
            results.save(path, {name: saved[name] for name in PARTS if name in saved})
    print(results.summary(tables))
    print(f"Saved in {path}." if path else "Not saved: pass --json FILE to keep such a run.", file=sys.stderr)
    return failed


def _has_device(device: str) -> bool:
    import torch

    return device.startswith("cuda") and torch.cuda.is_available()


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    names = [name for name in PARTS if not args.suites or {name, name.split(":")[0]} & set(args.suites)]
    if unknown := set(args.suites) - {*names, *(name.split(":")[0] for name in names)}:
        parser.error(f"no suite named {min(unknown)}; the parts are {', '.join(PARTS)}")

    if args.report or args.chart:
        path = args.json or results.PUBLISHED
        saved = {name: entry for name, entry in results.load(path).items() if name in names}
        if not saved:
            parser.error(f"{path} has no such results: run the benchmarks first")
        if args.report:
            print(results.markdown(saved), end="")
        if args.chart:
            from benchmarks import chart

            if chart.PART not in saved:
                parser.error(f"{path} has nothing to draw: run {chart.PART} first")
            chart.save(saved[chart.PART], args.chart)
        return

    if not args.gb > 0 or args.repeats < 1:
        parser.error("--gb and --repeats must be positive")
    if args.device != "cpu" and not _has_device(args.device):
        parser.error(f"--device must be cpu, or a CUDA device that this machine has; got {args.device}")
    run = Run(args.gb, args.repeats, args.device, args.only, args.dir)
    full = run.gb >= GB and run.repeats >= REPEATS and run.device == "cpu" and not run.only
    if failed := _measure(names, run, args.json or (results.PUBLISHED if full else None)):
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
