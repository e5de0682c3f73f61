"""`python -m benchmarks gpu`, which runs from a clone on a machine that may be offline.

The kernel is built before spillcache is imported, since that decides whether it is used.
"""

import importlib.util
import shlex
import subprocess
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
KERNEL = ROOT / "spillcache" / "_base" / "kernel"
NEEDED = ["google_crc32c", "numcodecs", "numpy", "psutil", "pytest", "torch", "tqdm", "transformers"]


def main(arguments: list[str]) -> str | None:
    """Says what is missing or has failed, if anything."""
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        names, version = " ".join(missing), sysconfig.get_python_version()
        return (
            f"This needs {names}. If this machine is offline, bring the folder that this makes elsewhere:\n"
            f"  pip download -d wheels --only-binary :all: --python-version {version} {names}\n"
            f"and install from it:\n  pip install --no-index --find-links wheels {names}"
        )
    problem = _build_kernel()
    from benchmarks.gpu import timing

    return timing.main(arguments, problem)


def _build_kernel() -> str | None:
    """Build it unless it is up to date. Gives the compiler's complaint, if it fails."""
    built = KERNEL / "_native.abi3.so"
    if built.exists() and built.stat().st_mtime >= max(
        each.stat().st_mtime for each in KERNEL.glob("*.[ch]")
    ):
        return None
    flags = ["-O3", "-pthread", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    command = shlex.join(["cc", *flags, str(KERNEL / "module.c"), "-o", str(built)])
    status, output = subprocess.getstatusoutput(command)
    return output if status else None
