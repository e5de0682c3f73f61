"""The saved JSON: one entry for each part, with its samples, its verdicts and the machine it ran on."""

import dataclasses
import datetime
import json
import platform
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import CORES, Run
from benchmarks.tables import Table, Target, grid

Results = dict[str, dict[str, Any]]  # by part

PUBLISHED = Path(__file__).with_name("results.json")
PACKAGES = "torch numpy numcodecs zarr zarrs tensorstore h5py hdf5plugin blosc2 vortex-data pylance dask"


def machine(run: Run) -> dict[str, Any]:
    from spillcache._base import kernel

    with run.scratch() as folder:
        mounts = [mount for mount in psutil.disk_partitions(True) if folder.is_relative_to(mount.mountpoint)]
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    facts = {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": CORES,
        "ram_gb": round(psutil.virtual_memory().total / 1e9),
        "file_system": max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype,
        "system": f"{platform.system()} {platform.release().split('-')[0]}",
        "python": platform.python_version(),
        "codec": kernel.STATUS,
        "versions": {name: installed.get(name) for name in PACKAGES.split()},
    }
    if run.device != "cpu":
        import torch

        facts["gpu"] = torch.cuda.get_device_name(run.device)
    return facts


def entry(table: Table, run: Run, seconds: float, facts: dict[str, Any]) -> dict[str, Any]:
    """Parts may be run apart, so each keeps its own circumstances."""
    return dataclasses.asdict(table) | {
        "settings": {"gb": run.gb, "repeats": run.repeats, "device": run.device, "only": run.only},
        "date": datetime.date.today().isoformat(),
        "took_s": round(seconds),
        "machine": facts,
    }


def load(path: Path) -> Results:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def save(path: Path, results: Results) -> None:
    text = json.dumps(results, indent=1, ensure_ascii=False)
    text = re.sub(r"\[\n[-+\de.,\s]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)  # one line
    path.write_text(text + "\n", "utf-8")


def table(saved: dict[str, Any]) -> Table:
    targets = [Target(**target) for target in saved["targets"]]
    return Table(saved["title"], saved["note"], saved["samples"], targets)


def circumstances(facts: dict[str, Any], repeats: int) -> str:
    hardware = "{cpu}, {cores} cores, {ram_gb} GB of RAM, {file_system}, {system}, Python {python}, {codec}"
    versions = ", ".join(f"{name} {version}" for name, version in facts["versions"].items() if version)
    return (
        f"{hardware.format(**facts)}{', ' + facts['gpu'] if 'gpu' in facts else ''}. {versions}.\n"
        f"Figures are medians of {repeats} runs, unless stated. 1 GB is 10⁹ bytes, before compression.\n"
    )


def summary(tables: Iterable[Table]) -> str:
    """How many targets were met, and each that was not."""
    targets = [(table.title, target) for table in tables for target in table.targets]
    missed = [[title, *target.cells()] for title, target in targets if not target.met]
    text = f"### Summary\n\n{len(targets) - len(missed)} of {len(targets)} targets are met.\n"
    if missed:
        text += "\n" + grid(["table", "target", "measured", "needs", "verdict"], missed, labels=2) + "\n"
    return text


def markdown(results: Results) -> str:
    """Every table, with the circumstances stated again wherever they change."""
    sections, stated = [], None
    for saved in results.values():
        if (now := circumstances(saved["machine"], saved["settings"]["repeats"])) != stated:
            sections.append(stated := now)
        sections.append(table(saved).markdown())
    return "\n".join([*sections, summary(map(table, results.values()))])
