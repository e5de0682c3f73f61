"""A wheel, and an install from git, are whole: each runs the README's first example away from the checkout.

The dependencies are this environment's, so nothing is downloaded.
"""

import os
import shutil
import subprocess
import sys

import pytest

from tests.project import pages
from tests.support import ROOT, run_python


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    """Built from the source distribution, so that one is checked too."""
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (file,) = folder.glob("*.whl")
    return file


def git_url(folder):
    """A repository of the files as they are now, committed or not."""
    shutil.copytree(ROOT / "spillcache", folder / "spillcache")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    # A git hook that runs the tests has variables set that would point git at the checkout.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run(*git, *step, cwd=folder, env=env)
    return f"git+{folder.as_uri()}"


def sources(package):
    files = [file for file in package.rglob("*") if file.suffix in (".py", ".typed")]
    return {file.relative_to(package) for file in files}


@pytest.mark.parametrize("make", [wheel, git_url])
def test_an_installed_copy_runs_the_first_example_and_the_command(make, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, make(tmp_path / "source"))
    assert {entry.name.partition("-")[0] for entry in site.iterdir()} == {"bin", "spillcache"}
    assert sources(site / "spillcache") == sources(ROOT / "spillcache")
    assert (site / "spillcache" / "py.typed").exists()

    elsewhere.mkdir()
    env = {"PYTHONPATH": str(site)}
    _, example = pages.examples(pages.README)[0]
    printed = run_python(f"{example}\nimport spillcache\nprint(spillcache.__file__)", env=env, cwd=elsewhere)
    assert printed.splitlines()[-1] == str(site / "spillcache" / "__init__.py")
    assert "verify" in run(site / "bin" / "spillcache", "--help", env=os.environ | env, cwd=elsewhere)
