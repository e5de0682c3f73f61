"""The manual shows the benchmark results that are saved."""

from benchmarks import results
from tests.support import ROOT


def test_the_performance_page_ends_with_the_report():
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    assert page.partition("\n## Results\n\n")[2] == results.markdown(results.load(results.PUBLISHED))
