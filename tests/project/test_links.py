"""Links between the project's pages and files lead somewhere."""

import re

import pytest

from tests.project import pages


def anchors(page):
    headings = re.findall(r"^#+ (.*)", pages.prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", pages.PAGES, ids=pages.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`]*`", "code", pages.prose(page))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
