"""A wheel, an install from git and one with no compiler each run the README's first example elsewhere.

The dependencies are this environment's, so nothing is downloaded.
"""

import os
import shutil
import subprocess
import sys

import pytest

from tests.project import pages
from tests.support import HAS_KERNEL, ROOT, run_python


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def snapshot(folder):
    """The files as they are now, committed or not. A build in the checkout would litter it."""
    shutil.copytree(
        ROOT / "spillcache", folder / "spillcache", ignore=shutil.ignore_patterns("*.so", "*.pyc")
    )
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(folder, env):
    """Built from the source distribution, so that one is checked too."""
    run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        folder,
        snapshot(folder / "tree"),
        env=env,
    )
    (file,) = folder.glob("*.whl")
    return file


def git_url(folder, env):
    snapshot(folder)
    # A git hook that runs the tests has variables set that would point git at the checkout.
    env = {name: value for name, value in env.items() if not name.startswith("GIT_")}
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *step, cwd=folder, env=env)
    return f"git+{folder.as_uri()}"


def sources(package):
    files = [file for file in package.rglob("*") if file.suffix in (".py", ".typed")]
    return {file.relative_to(package) for file in files}


@pytest.mark.parametrize(("make", "compiler"), [(wheel, True), (git_url, True), (git_url, False)])
def test_an_installed_copy_runs_the_first_example_and_the_command(make, compiler, tmp_path):
    building = os.environ | ({} if compiler else {"CC": str(tmp_path / "no-such-compiler")})
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    source = make(tmp_path / "source", building)
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, source, env=building)
    assert {entry.name.partition("-")[0] for entry in site.iterdir()} == {"bin", "spillcache"}
    assert sources(site / "spillcache") == sources(ROOT / "spillcache")
    assert (site / "spillcache" / "py.typed").exists()

    elsewhere.mkdir()
    env = {"PYTHONPATH": str(site), "SPILLCACHE_NO_KERNEL": "0"}
    _, example = pages.examples(pages.README)[0]
    printed = run_python(f"{example}\nimport spillcache\nprint(spillcache.__file__)", env=env, cwd=elsewhere)
    assert printed.splitlines()[-1] == str(site / "spillcache" / "__init__.py")
    version = run(site / "bin" / "spillcache", "--version", env=os.environ | env, cwd=elsewhere)
    assert ("(compiled kernel)" if compiler and HAS_KERNEL else "not built") in version
