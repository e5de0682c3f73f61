"""The README and the manual, and the Python in them."""

import re
import textwrap

from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^( *)```(\w*).*\n((?:.*\n)*?)\1```$", re.MULTILINE)


def name(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    """Each fenced block, as its language, the number of lines before it, and its text."""
    text = page.read_text(encoding="utf-8")
    return [(m[2], text.count("\n", 0, m.start(3)), textwrap.dedent(m[3])) for m in _FENCE.finditer(text)]


def prose(page):
    return _FENCE.sub("", page.read_text(encoding="utf-8"))


def examples(page):
    return [(line, code) for language, line, code in blocks(page) if language in ("python", "py")]


def script(examples):
    """The examples as one program, with the line numbers that they have on their page."""
    program = ""
    for line, code in examples:
        program += "\n" * (line - program.count("\n")) + code
    return program
