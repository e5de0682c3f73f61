"""Every Python block of the README and the manual runs, each page in a new process and an empty folder."""

import subprocess
import sys

import pytest

from tests.project import pages

# Any other warning is an error. These are the frameworks' own, and come without spillcache too.
FOREIGN_WARNINGS = [
    "distutils Version classes",
    "`isinstance(treespec",
    "The 'predict_dataloader' does not have many workers",
    "The 'val_dataloader' does not have many workers",
    "GPU available but not used",
]


@pytest.mark.parametrize("page", [page for page in pages.PAGES if pages.examples(page)], ids=pages.name)
def test_the_examples_run(page, tmp_path):
    script, folder = tmp_path / f"{page.name}.py", tmp_path / "empty"
    script.write_text(pages.script(pages.examples(page)), encoding="utf-8")
    folder.mkdir()
    command = [sys.executable, "-Werror", *(f"-Wignore:{text}" for text in FOREIGN_WARNINGS), script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
