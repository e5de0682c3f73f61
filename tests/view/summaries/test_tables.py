"""Summaries and comparisons print as tables for people."""

import io
import sys
import unicodedata

import numpy as np
import pytest

import spillcache
from tests.lazy.caches import in_ram

HOSTILE = "<img src=x>\x1b[2J\n"


def columns(line):
    return sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line)


def test_a_summary():
    view = in_ram(
        {"label": np.array([0, 0, 0, 0, 1, 1, 3, 0]), "得点": np.full(8, np.nan), "text": ["ab"] * 8}
    )
    assert str(view.describe()).splitlines() == [
        "<Summary: 8 samples, 3 fields>",
        "  field  count  min   mean    std  max  nan  histogram",
        "  label      8    0  0.625  0.992    3       █▄ ▂",
        "  得点       8                            8",
        "  text       8    2      2      0    2       █",
        "  figures are of lengths for: text",
    ]


def test_a_comparison():
    a = in_ram({"x": np.eye(3), "id": np.arange(3), "extra": np.arange(3)})
    b = in_ram({"x": np.array([[1, 0, 0], [3.0, 1, 0]]), "id": np.arange(2)})
    assert str(spillcache.compare(a, b)).splitlines() == [
        "<Comparison: not equal, 2 samples compared, 1 of 2 fields differ>",
        "  field  differing  max abs diff  mean abs diff  argmax changed  worst",
        "  x              1             3            0.5               1  1",
        "  id             0             0              0",
        "  1 field only in a: extra",
        "  1 sample only in a: 2",
    ]


def test_names_stay_text_and_lines_stay_within_100_columns():
    wide = np.resize([-1.23e-100, -4.56e-101, np.nan, np.inf], (2, 300_000))
    data = dict.fromkeys((HOSTILE, "長" * 60, "long/" * 30 + "end"), wide) | {"s" * 150: ["a", "b"]}
    a = in_ram(data).assign({"gaps": [None, np.ones(2)]})
    b = in_ram(dict.fromkeys(data, -wide) | {HOSTILE * 9: wide})
    for report in (a.describe(), spillcache.compare(a, b)):
        lines = str(report).split("\n")
        assert max(map(columns, lines)) <= 100
        assert all(line.isprintable() for line in lines)
        assert "long/" * 30 + "end" in "".join(map(str.strip, lines))
        assert "<img" not in report._repr_html_()
        assert "&lt;img src=x&gt;" in report._repr_html_()
    assert a.describe()._repr_html_().count("<svg") == 5


def test_of_many_fields_those_that_differ_are_shown():
    a = in_ram({f"f{at}": np.ones(1) for at in range(70)})
    found = spillcache.compare(a, a.assign({"f69": np.zeros(1)}))
    assert ("f69" in repr(found), "f68" in repr(found), "f68" in str(found)) == (True, False, True)
    assert "10 more fields" in repr(found)


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_a_bar_shows_only_on_a_terminal(run, tmp_path, monkeypatch, terminal, progress):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", Stream())
    run.describe(["id"], progress=progress)
    spillcache.compare(run, run, keys=["id"], progress=progress)
    run.export(tmp_path / "id.npy", ["id"], progress=progress)
    seen = [word in sys.stderr.getvalue() for word in ("describing", "comparing", "exporting")]
    assert seen == [terminal and progress] * 3
